// Stands in for the rest of this folder in a build without gRPC's headers.
#include "remote/link.h"

namespace skiff::remote {
namespace {

Error no_grpc() { return fail("built without gRPC: install version 1.46 or later (libgrpc-dev), and build again"); }

}  // namespace

Result<std::unique_ptr<Link>> open_link(const std::string& /*address*/, const std::string& /*authority*/) {
    return no_grpc();
}

Result<std::unique_ptr<Listener>> open_listener(const std::string& /*address*/, const TlsIdentity& /*identity*/) {
    return no_grpc();
}

}  // namespace skiff::remote
