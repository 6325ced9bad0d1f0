// Messages between two processes, in order: one streaming call of gRPC.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "remote/protocol.h"

namespace skiff::remote {

using Patience = std::optional<std::chrono::milliseconds>;

// For the first messages. Later a wait has no limit, as long as the other side answers gRPC's pings.
constexpr std::chrono::milliseconds greeting_patience(4000);

// One thread at a time. After an error it stays closed.
class Link {
public:
    virtual ~Link() = default;

    virtual Status send(std::span<const std::byte> message, Patience patience = {}) = 0;
    virtual Result<Bytes> receive(Patience patience = {}) = 0;
    // Fails if it is known to be closed. It does not wait.
    virtual Status status() = 0;
    virtual std::string peer() const = 0;
};

// It does not wait: the first message tells whether anyone is there. With `authority`, in PEM, the link uses TLS.
Result<std::unique_ptr<Link>> open_link(const std::string& address, const std::string& authority);

// In PEM. Both are empty without TLS.
struct TlsIdentity {
    std::string certificate, key;
};

// It must outlive its links.
class Listener {
public:
    virtual ~Listener() = default;

    virtual int port() const = 0;
    // Null if nobody came in that time.
    virtual std::unique_ptr<Link> accept(std::chrono::milliseconds patience) = 0;
    // Ends every link, whatever thread waits on it.
    virtual void close() = 0;
};

Result<std::unique_ptr<Listener>> open_listener(const std::string& address, const TlsIdentity& identity);

}  // namespace skiff::remote
