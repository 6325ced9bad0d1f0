// Blocking TCP.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "base/result.h"

namespace skiff::ggml_rpc {

class Socket {
public:
    // Whether every address of the host is one that only this machine reaches.
    static Result<bool> is_loopback(const std::string& host);
    static Result<std::unique_ptr<Socket>> listen(const std::string& host, int port);
    Socket(const Socket&) = delete;
    Socket& operator=(const Socket&) = delete;
    ~Socket();

    // "HOST:PORT": a listener's own, and a connection's peer.
    const std::string& address() const { return address_; }
    // Null if nobody comes in this time.
    std::unique_ptr<Socket> accept(std::chrono::milliseconds time) const;

    // False if the peer closes the connection before the first byte.
    Result<bool> receive_or_end(std::span<std::byte> bytes) const;
    Status receive(std::span<std::byte> bytes) const;
    Status send(std::span<const std::byte> head, std::span<const std::byte> body) const;
    // For receiving; zero waits for ever.
    void set_patience(std::chrono::seconds time) const;
    // Ends the calls that wait, from any thread.
    void interrupt() const;

private:
    explicit Socket(int descriptor) : descriptor_(descriptor) {}

    int descriptor_;
    std::string address_;
};

}  // namespace skiff::ggml_rpc
