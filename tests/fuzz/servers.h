// The fuzzed parsers that lie behind a socket. Each has a listener of its own on the loopback interface.
#pragma once

#include <string_view>

#include "base/result.h"

namespace skiff::test {

// A path on the first line, and then a body. A status from 500 up, but for 501, is a fault.
Status server_request(std::string_view input);
// All that a client sends.
Status ggml_session(std::string_view input);

}  // namespace skiff::test
