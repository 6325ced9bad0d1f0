// Moves a session's messages from gRPC to UCX, which has shared memory and RDMA.
#pragma once

#include "remote/link.h"

namespace skiff::remote {

// One end of a connection through UCX. It cannot always tell that the other is gone, so its waits also ask `session`.
class FastEnd {
public:
    virtual ~FastEnd() = default;

    // For the other end's connect().
    virtual Bytes invitation() const = 0;
    virtual Status connect(std::span<const std::byte> invitation) = 0;
    // After an error, only the destructor may be called.
    virtual Status send(std::span<const std::byte> message, Link& session, Patience patience) = 0;
    virtual Result<Bytes> receive(Link& session, Patience patience) = 0;
};

// It opens shared memory for a peer on this machine, and RDMA for any other, unless UCX_TLS names transports.
Result<std::unique_ptr<FastEnd>> open_ucx(bool is_local);

// Both sides call it at the same point. They get the link back as it was unless UCX works for both.
Result<std::unique_ptr<Link>> take_fast_path(std::unique_ptr<Link> link, bool is_encrypted);

}  // namespace skiff::remote
