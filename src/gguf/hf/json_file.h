#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>

#include "base/result.h"

namespace skiff::hf {

Result<nlohmann::json> parse_json_object(std::span<const std::byte> text);
Result<nlohmann::json> read_json_object(const std::string& path);
Result<nlohmann::json> read_json_list(const std::string& path);

}  // namespace skiff::hf
