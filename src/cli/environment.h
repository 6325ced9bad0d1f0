#pragma once

#include "cli/flags.h"

namespace skiff::cli {

// Sets flags from llama-server's variables: LLAMA_ARG_CTX_SIZE for --ctx-size. Call it before the arguments are parsed,
// so that they win.
Status read_environment(const Flags& flags);

}  // namespace skiff::cli
