// Cases from files of expected results. docs/checking.md describes their layout.
#pragma once

#include "check/case.h"

namespace skiff::checks {

// Reads an op file or a storage-type file. A malformed one is an error; what Skiff lacks gives unsupported cases.
// Names start with the file's: "rope/yarn_neox".
Result<std::vector<Case>> read_cases(const std::string& path);

}  // namespace skiff::checks
