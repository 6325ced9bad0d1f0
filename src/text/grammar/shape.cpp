// The plain keywords of a JSON Schema.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>
#include <unordered_set>

#include "base/strings.h"
#include "text/grammar/schema.h"
#include "text/json.h"

namespace skiff::grammar {
namespace {

Types types_named(const Subschema& name) {
    constexpr std::pair<std::string_view, Types> names[] = {
        {"null", null_type},       {"boolean", boolean_type},
        {"integer", integer_type}, {"number", integer_type | fraction_type},
        {"string", string_type},   {"array", array_type},
        {"object", object_type}};
    // Ollama's client writes a union as "string, null".
    Types named = 0;
    for (const auto part : std::views::split(name.text(), std::string_view(", "))) {
        const auto* found =
            std::ranges::find_if(names, [&](const auto& entry) { return std::ranges::equal(entry.first, part); });
        if (found == std::end(names)) name.complain(fmt::format("\"{}\" is not a type", printable(name.text())));
        named |= found->second;
    }
    return named;
}

uint32_t count_in(const Subschema& keyword) {
    const double count = keyword.json->is_number() ? keyword.json->get<double>() : -1;
    if (count < 0 || count != std::floor(count)) keyword.complain("it must be a whole number from 0");
    return static_cast<uint32_t>(std::min<double>(count, unbounded));
}

Decimal decimal_in(const Subschema& keyword) {
    if (!keyword.json->is_number()) keyword.complain("it must be a number");
    return Decimal::parse(compact_json(*keyword.json));
}

NumberRange::Step step_in(const Subschema& keyword) {
    const Decimal step = decimal_in(keyword);
    if (step.negative || step.is_zero()) keyword.complain("it must be above 0");
    const double units = std::strtod((step.whole + step.fraction).c_str(), nullptr);
    if (units > NumberRange::most_step_units) {
        keyword.complain(fmt::format("digits that make more than {} are not supported", NumberRange::most_step_units));
    }
    return {static_cast<uint32_t>(units), step.fraction.size()};
}

bool lies_in(const NumberRange& range, const Decimal& value) {
    const auto& [low, high, step] = range;
    if (low && (value < low->value || (low->exclusive && value == low->value))) return false;
    return !high || value < high->value || (!high->exclusive && value == high->value);
}

// Drafts before 2020 give a tuple as `items`, and what follows it as `additionalItems`.
std::pair<std::optional<Subschema>, std::optional<Subschema>> tuple_and_rest(const Subschema& part) {
    const std::optional<Subschema> items = part.find("items");
    if (items && items->json->is_array()) return {items, part.find("additionalItems")};
    return {part.find("prefixItems"), items};
}

}  // namespace

std::optional<Subschema> Subschema::find(std::string_view key) const {
    const nlohmann::ordered_json* member = json_member(*json, key);
    // Some clients write the keywords that they leave out as null.
    if (!member || (member->is_null() && key != "const")) return std::nullopt;
    // Paths are only for errors, which cut them short.
    constexpr size_t longest_path = 400;
    Subschema found = {member, path};
    if (path.size() < longest_path) found.path += '/';
    for (const char byte : key) {
        if (found.path.size() >= longest_path) break;
        found.path += byte == '~' ? "~0" : byte == '/' ? "~1" : std::string(1, byte);
    }
    return found;
}

std::vector<Subschema> Subschema::elements() const {
    if (!json->is_array()) complain("it must be an array");
    std::vector<Subschema> found;
    for (const auto& element : *json) found.push_back({&element, fmt::format("{}/{}", path, found.size())});
    return found;
}

const std::string& Subschema::text() const {
    if (!json->is_string()) complain("it must be a string");
    return json->get_ref<const std::string&>();
}

std::string Subschema::where() const { return "JSON Schema: " + printable(path, 300); }

void Subschema::complain(std::string_view cause) const { refuse("{}: {}", where(), cause); }

Type type_of(const nlohmann::ordered_json& value) {
    if (value.is_number()) return value.get<double>() == std::floor(value.get<double>()) ? integer_type : fraction_type;
    if (value.is_string()) return string_type;
    if (value.is_structured()) return value.is_array() ? array_type : object_type;
    return value.is_boolean() ? boolean_type : null_type;
}

Subschemas Shape::keyword(std::string_view name) const {
    Subschemas found;
    for (const Subschema& part : parts) {
        if (std::optional<Subschema> keyword = part.find(name)) found.push_back(*std::move(keyword));
    }
    return found;
}

uint32_t Shape::least(std::string_view name) const {
    uint32_t count = 0;
    for (const Subschema& bound : keyword(name)) count = std::max(count, count_in(bound));
    return count;
}

uint32_t Shape::most(std::string_view name) const {
    uint32_t count = unbounded;
    for (const Subschema& bound : keyword(name)) count = std::min(count, count_in(bound));
    return count;
}

Types Shape::allowed_types() const {
    Types allowed = any_type;
    for (const Subschema& type : keyword("type")) {
        Types named = 0;
        for (const Subschema& name : type.json->is_array() ? type.elements() : Subschemas{type})
            named |= types_named(name);
        allowed &= named;
    }
    return allowed;
}

Types Shape::written_types() const {
    Types types = 0;
    if (const auto listed = values()) {
        for (const nlohmann::ordered_json* value : *listed) types |= type_of(*value);
        return types;
    }
    if (has("type")) return allowed_types();
    if (has("properties") || has("required") || has("additionalProperties")) types |= object_type;
    if (has("items") || has("prefixItems")) types |= array_type;
    if (has("pattern") || has("minLength") || has("maxLength")) types |= string_type;
    return types != 0 ? types : any_type;
}

std::optional<std::vector<const nlohmann::ordered_json*>> Shape::values() const {
    std::optional<std::vector<const nlohmann::ordered_json*>> common;
    const auto keep_only = [&](const Subschemas& listed) {
        if (!common) {
            common.emplace();
            for (const Subschema& value : listed) common->push_back(value.json);
            return;
        }
        std::unordered_set<std::string> texts;
        for (const Subschema& value : listed) texts.insert(compact_json(*value.json));
        std::erase_if(*common, [&](const auto* value) { return !texts.contains(compact_json(*value)); });
    };
    for (const Subschema& value : keyword("const")) keep_only({value});
    for (const Subschema& list : keyword("enum")) keep_only(list.elements());
    if (!common) return common;

    const Types types = allowed_types();
    const NumberRange range = number_range();
    const uint32_t shortest = least("minLength"), longest = most("maxLength");
    std::erase_if(*common, [&](const nlohmann::ordered_json* value) {
        if ((type_of(*value) & types) == 0) return true;
        if (value->is_number()) return !lies_in(range, Decimal::parse(compact_json(*value)));
        if (!value->is_string()) return false;
        const auto length = std::ranges::count_if(value->get_ref<const std::string&>(),
                                                  [](char byte) { return (byte & 0xC0) != 0x80; });
        return std::cmp_less(length, shortest) || std::cmp_greater(length, longest);
    });
    return common;
}

NumberRange Shape::number_range() const {
    NumberRange range;
    for (const Subschema& part : parts) {
        for (const bool upper : {false, true}) {
            const auto add = [&](const NumberRange::Bound& bound) {
                upper ? range.lower_maximum(bound) : range.raise_minimum(bound);
            };
            // In draft 4 this is a switch on the other keyword.
            const std::optional<Subschema> strict = part.find(upper ? "exclusiveMaximum" : "exclusiveMinimum");
            const bool is_switch = strict && strict->json->is_boolean();
            if (strict && !is_switch) add({decimal_in(*strict), true});
            if (const std::optional<Subschema> bound = part.find(upper ? "maximum" : "minimum"))
                add({decimal_in(*bound), is_switch && strict->json->get<bool>()});
        }
    }
    for (const Subschema& step : keyword("multipleOf")) {
        if (range.step) step.complain("a second multipleOf for one value is not supported");
        range.step = step_in(step);
    }
    return range;
}

size_t Shape::prefix_length() const {
    size_t length = 0;
    for (const Subschema& part : parts) {
        if (const std::optional<Subschema> tuple = tuple_and_rest(part).first)
            length = std::max(length, tuple->elements().size());
    }
    return length;
}

Subschemas Shape::item(size_t index) const {
    Subschemas found;
    for (const Subschema& part : parts) {
        const auto [tuple, rest] = tuple_and_rest(part);
        if (tuple && index < tuple->json->size())
            found.push_back({&(*tuple->json)[index], fmt::format("{}/{}", tuple->path, index)});
        else if (rest)
            found.push_back(*rest);
    }
    return found;
}

std::vector<std::string> Shape::required() const {
    std::vector<std::string> names;
    for (const Subschema& list : keyword("required")) {
        for (const Subschema& name : list.elements()) names.push_back(name.text());
    }
    return names;
}

std::vector<std::string> Shape::property_names() const {
    std::vector<std::string> names;
    std::unordered_set<std::string> seen;
    const auto add = [&](const std::string& name) {
        if (seen.insert(name).second) names.push_back(name);
    };
    for (const Subschema& properties : keyword("properties")) {
        if (!properties.json->is_object()) properties.complain("it must be an object");
        for (const auto& property : properties.json->items()) add(property.key());
    }
    for (const std::string& name : required()) add(name);
    return names;
}

Subschemas Shape::property(const std::optional<std::string>& name) const {
    Subschemas found;
    for (const Subschema& part : parts) {
        const std::optional<Subschema> properties = part.find("properties");
        std::optional<Subschema> schema = name && properties ? properties->find(*name) : std::nullopt;
        if (!schema) schema = part.find("additionalProperties");
        if (schema) found.push_back(*std::move(schema));
    }
    return found;
}

bool Shape::writes_other_properties() const {
    const Subschemas others = keyword("additionalProperties");
    if (others.empty()) return !has("properties");
    return std::ranges::none_of(others, [](const Subschema& schema) { return *schema.json == false; });
}

}  // namespace skiff::grammar
