#pragma once

#include "capi/boundary.h"

namespace skiff::capi {

// The path of a file or a folder: the one given, or that of a download from Hugging Face.
Result<std::string> locate_source(const std::string& source, bool offline, StopCheck& should_stop);

}  // namespace skiff::capi
