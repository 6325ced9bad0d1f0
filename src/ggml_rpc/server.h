// Lends this machine's devices to llama.cpp and other clients of ggml's RPC protocol.
#pragma once

#include "ggml_rpc/options.h"
#include "ggml_rpc/socket.h"
#include "remote/visits.h"

namespace skiff::ggml_rpc {

// Each client has a thread, buffers and device handles of its own. Whoever can connect is a client.
class Server {
public:
    static Result<std::unique_ptr<Server>> start(const std::string& host, int port, SessionOptions options);

    const std::string& address() const { return listener_->address(); }
    // Takes a client that comes within this time.
    void attend(std::chrono::milliseconds time);

private:
    Server(std::unique_ptr<Socket> listener, SessionOptions options)
        : listener_(std::move(listener)), options_(std::move(options)) {}

    std::unique_ptr<Socket> listener_;
    SessionOptions options_;
    remote::Visits visits_;  // last, so that sessions end before what they use
};

}  // namespace skiff::ggml_rpc
