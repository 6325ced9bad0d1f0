// Lends this machine's devices to llama.cpp and other clients of ggml's RPC protocol.
#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "ggml_rpc/options.h"
#include "ggml_rpc/socket.h"

namespace skiff::ggml_rpc {

// Each client has a thread, buffers and device handles of its own. Whoever can connect is a client.
class Server {
public:
    static Result<std::unique_ptr<Server>> start(const std::string& host, int port, SessionOptions options);
    // Ends every client's session.
    ~Server();

    const std::string& address() const { return listener_->address(); }
    // Takes a client that comes within this time.
    void attend(std::chrono::milliseconds time);

private:
    struct Visit {
        std::unique_ptr<Socket> socket;
        std::atomic<bool> is_over = false;
        std::jthread thread;
    };

    Server(std::unique_ptr<Socket> listener, SessionOptions options)
        : listener_(std::move(listener)), options_(std::move(options)) {}
    void host(Visit& visit) const;

    std::unique_ptr<Socket> listener_;
    SessionOptions options_;
    std::list<Visit> visits_;
};

}  // namespace skiff::ggml_rpc
