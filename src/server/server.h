// The server of `skiff serve`. docs/server.md describes it.
#pragma once

#include <memory>

#include "engine/embedder.h"
#include "server/guard.h"
#include "server/served_model.h"

namespace skiff::server {

struct ServerOptions {
    HttpOptions http;
    Guard guard;
    int64_t queue = 256;  // requests that may wait for a slot
    bool chat_page = true;
};

class Server {
public:
    // Until serve(), it answers that the model is loading.
    static Result<std::unique_ptr<Server>> start(const ServerOptions& options);
    // Takes no more requests, and waits for the answers to those that have begun.
    virtual ~Server() = default;

    virtual const HttpServer& http() const = 0;
    // One of these, once. The engine must outlive the server, and no other thread may use it meanwhile.
    virtual void serve(ServedModel model, Engine& engine) = 0;
    virtual void serve(ServedModel model, Embedder embedder) = 0;
};

}  // namespace skiff::server
