// JSON from outside. The library copies and prints by recursion, so nesting is bounded first.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "base/result.h"

namespace skiff {

// `what` names the text in errors, as in "the JSON Schema".
Result<nlohmann::ordered_json> parse_bounded_json(std::string_view text, std::string_view what);
Status check_json_depth(const nlohmann::ordered_json& json, std::string_view what);

// Null unless `json` is an object with that key.
const nlohmann::ordered_json* json_member(const nlohmann::ordered_json& json, std::string_view key);

std::string compact_json(const nlohmann::ordered_json& json);
// What stands between the quotes of a JSON string.
std::string json_escaped(std::string_view text);

}  // namespace skiff
