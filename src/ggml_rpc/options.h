#pragma once

#include <string>
#include <vector>

#include "ggml_rpc/protocol.h"

namespace skiff::ggml_rpc {

struct SessionOptions {
    Version version;
    std::vector<std::string> devices;  // as open_device() takes them
    int threads = 0;
    // On each device: of a client's buffers, and again of what the device holds for it.
    int64_t memory_limit = INT64_MAX;
};

}  // namespace skiff::ggml_rpc
