#pragma once

#include "ggml_rpc/options.h"
#include "ggml_rpc/socket.h"

namespace skiff::ggml_rpc {

// Answers one client until it leaves. The protocol has no reply for an error, so the first one ends the session.
Status serve_client(const Socket& socket, const SessionOptions& options);

}  // namespace skiff::ggml_rpc
