#include "text/jinja/from_json.h"

#include <nlohmann/json.hpp>

namespace skiff::jinja {
namespace {

using Json = nlohmann::ordered_json;

Value convert(const Json& json, int depth) {
    if (depth > max_value_depth) reject("data is nested deeper than {} levels", max_value_depth);
    if (json.is_string()) return Text(json.get_ref<const std::string&>(), false);
    if (json.is_boolean()) return Value::boolean(json.get<bool>());
    if (json.is_number_unsigned()) return Value::unsigned_integer(json.get<uint64_t>());
    if (json.is_number_integer()) return Value::integer(json.get<int64_t>());
    if (json.is_number_float()) return Value::floating(json.get<double>());
    if (json.is_array()) {
        Items items;
        for (const Json& item : json) items.push_back(convert(item, depth + 1).with_trust(false));
        return Value::list(std::move(items));
    }
    if (json.is_object()) {
        Entries entries;
        for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
            entries.emplace_back(Text(key, false), convert(value, depth + 1).with_trust(false));
        }
        return Value::dict(std::move(entries));
    }
    if (!json.is_null()) reject("a {} value is not JSON", json.type_name());
    return Value::none();
}

}  // namespace

Value from_json(const Json& json) { return convert(json, 0).with_trust(false); }

}  // namespace skiff::jinja
