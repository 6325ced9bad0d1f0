// Each gives any bytes to one of our parsers, and uses what it accepts. A crash, a hang or an exception is a fault.
#pragma once

#include <span>
#include <string_view>

#include "base/result.h"

namespace skiff::test {

struct FuzzedParser {
    std::string_view name;  // and that of its folder in inputs/
    Status (*read)(std::string_view input);
};

std::span<const FuzzedParser> fuzzed_parsers();

}  // namespace skiff::test
