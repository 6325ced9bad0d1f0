#include "text/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/strings.h"

namespace skiff {
namespace {

constexpr int deepest_json = 128;
constexpr int64_t most_json_values = 1 << 21;
// An object's keys are searched one by one. This allows one object of 16,384.
constexpr int64_t most_key_comparisons = 1 << 27;

bool nests_within(const nlohmann::ordered_json& json, int levels) {
    if (!json.is_structured()) return true;
    return levels > 0 &&
           std::all_of(json.begin(), json.end(), [&](const auto& part) { return nests_within(part, levels - 1); });
}

Error nested_too_deep(std::string_view what) { return fail("{} is nested more than {} deep", what, deepest_json); }

Status check_text_bounds(std::string_view text, std::string_view what) {
    std::vector<int64_t> keys;  // by depth
    int64_t values = 0, comparisons = 0;
    bool in_string = false;
    for (size_t i = 0; i < text.size(); ++i) {
        const char byte = text[i];
        if (byte == '"') in_string = !in_string;
        if (in_string) {
            i += byte == '\\';
            continue;
        }
        if (byte == '{' || byte == '[') keys.push_back(0);
        if ((byte == '}' || byte == ']') && !keys.empty()) keys.pop_back();
        if (byte == ':' && !keys.empty()) comparisons += keys.back()++;
        values += byte == ',' || byte == '{' || byte == '[';
        if (std::ssize(keys) > deepest_json) return nested_too_deep(what);
    }
    if (values > most_json_values) return fail("{} has more than {} values", what, most_json_values);
    if (comparisons > most_key_comparisons) return fail("{} has objects with too many keys", what);
    return {};
}

}  // namespace

Result<nlohmann::ordered_json> parse_bounded_json(std::string_view text, std::string_view what) {
    SKIFF_TRY(check_text_bounds(text, what));
    try {
        return nlohmann::ordered_json::parse(text);
    } catch (const nlohmann::ordered_json::exception& error) {
        const std::string_view cause = error.what();
        return fail("{} is not JSON: {}", what, printable(cause.substr(cause.find(' ') + 1), 200));
    }
}

Status check_json_depth(const nlohmann::ordered_json& json, std::string_view what) {
    return nests_within(json, deepest_json) ? Status() : nested_too_deep(what);
}

const nlohmann::ordered_json* json_member(const nlohmann::ordered_json& json, std::string_view key) {
    if (!json.is_object()) return nullptr;
    for (const auto& [name, value] : json.get_ref<const nlohmann::ordered_json::object_t&>()) {
        if (name == key) return &value;
    }
    return nullptr;
}

std::string compact_json(const nlohmann::ordered_json& json) {
    return json.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

std::string json_escaped(std::string_view text) {
    const std::string quoted = compact_json(text);
    return quoted.substr(1, quoted.size() - 2);
}

}  // namespace skiff
