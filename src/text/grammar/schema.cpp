#include "text/grammar/schema.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "text/json.h"

namespace skiff::grammar {
namespace {

constexpr int deepest_combination = 64;
constexpr int deepest_comparison = 4;
constexpr size_t most_schema_work = 2'000'000;

// Any other keyword either is enforced, or asserts nothing.
constexpr std::string_view unsupported_keywords[] = {"not",
                                                     "if",
                                                     "contains",
                                                     "uniqueItems",
                                                     "patternProperties",
                                                     "dependencies",
                                                     "$dynamicRef",
                                                     "dependentRequired",
                                                     "dependentSchemas",
                                                     "unevaluatedProperties",
                                                     "$recursiveRef",
                                                     "unevaluatedItems"};

bool is_always_true(const nlohmann::ordered_json& schema) {
    return schema == true || (schema.is_object() && schema.empty());
}

void check_keywords(const Subschema& schema) {
    for (const std::string_view name : unsupported_keywords) {
        const std::optional<Subschema> keyword = schema.find(name);
        if (!keyword) continue;
        const bool is_void = name == "uniqueItems" || name == "not" ? *keyword->json == false
                             : name == "if"                         ? !schema.find("then") && !schema.find("else")
                                            : name != "contains" && is_always_true(*keyword->json);
        if (!is_void) keyword->complain(fmt::format("the keyword '{}' is not supported", name));
    }
}

size_t cost_of_value(const nlohmann::ordered_json& value) {
    if (value.is_string()) return 1 + value.get_ref<const std::string&>().size() / 64;
    size_t cost = 1;
    if (value.is_structured()) {
        for (const auto& part : value) cost += cost_of_value(part);
    }
    return cost;
}

// The keywords that are read whole wherever the schema is used, even if they lead to few rules.
size_t cost_of_keywords(const nlohmann::ordered_json& schema) {
    size_t cost = schema.size();
    for (const char* name : {"enum", "const", "type", "required", "pattern"}) {
        if (const nlohmann::ordered_json* value = json_member(schema, name)) cost += cost_of_value(*value) - 1;
    }
    for (const char* name : {"items", "prefixItems"}) {
        const nlohmann::ordered_json* tuple = json_member(schema, name);
        if (tuple && tuple->is_array()) cost += tuple->size();
    }
    return cost;
}

// One step of a JSON Pointer in a URI's fragment.
std::string unescaped_step(std::string_view step) {
    std::string key;
    for (size_t i = 0; i < step.size(); ++i) {
        uint8_t byte = step[i];
        const char* digits = step.data() + i + 1;
        if (byte == '%' && i + 2 < step.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2)
            i += 2;
        else if (byte == '~' && i + 1 < step.size())
            byte = step[++i] == '1' ? '/' : '~';
        key += static_cast<char>(byte);
    }
    return key;
}

}  // namespace

void SchemaReader::spend(size_t work) {
    spent_ += work;
    if (spent_ > most_schema_work) root_.complain(fmt::format("it takes more than {} steps to read", most_schema_work));
}

std::vector<Shape> SchemaReader::shapes(const Subschemas& schemas, int depth) {
    std::vector<Shape> found(1);
    for (const Subschema& schema : schemas) narrow(found, schema, depth);
    return found;
}

void SchemaReader::narrow(std::vector<Shape>& shapes, const Subschema& schema, int depth) {
    if (depth > deepest_combination) {
        schema.complain(
            fmt::format("$ref, allOf, anyOf and oneOf loop, or nest more than {} deep", deepest_combination));
    }
    if (!schema.json->is_object() && !schema.json->is_boolean())
        schema.complain("a schema must be an object or a boolean");
    const nlohmann::ordered_json* negated = json_member(*schema.json, "not");
    if (*schema.json == false || (negated && is_always_true(*negated))) return shapes.clear();
    spend((1 + shapes.size()) * (4 + cost_of_keywords(*schema.json)));
    check_keywords(schema);
    for (Shape& shape : shapes) {
        if (std::ranges::find(shape.parts, schema.json, &Subschema::json) == shape.parts.end())
            shape.parts.push_back(schema);
    }

    if (const std::optional<Subschema> reference = schema.find("$ref")) narrow(shapes, follow(*reference), depth + 1);
    if (const std::optional<Subschema> list = schema.find("allOf")) {
        for (const Subschema& part : list->elements()) narrow(shapes, part, depth + 1);
    }
    if (const std::optional<Subschema> list = schema.find("anyOf")) branch(shapes, *list, false, depth + 1);
    if (const std::optional<Subschema> list = schema.find("oneOf")) branch(shapes, *list, true, depth + 1);
}

// oneOf is anyOf where nothing that is written for one alternative can satisfy another.
void SchemaReader::branch(std::vector<Shape>& shapes, const Subschema& list, bool exactly_one, int depth) {
    std::vector<Shape> all;
    const Subschemas alternatives = list.elements();
    for (const Shape& shape : shapes) {
        const size_t first = all.size();
        for (const Subschema& alternative : alternatives) {
            spend(4 * shape.parts.size());
            std::vector<Shape> narrowed = {shape};
            narrow(narrowed, alternative, depth);
            // Within a comparison the union of the alternatives is all that matters.
            for (size_t i = first; exactly_one && comparisons_open_ == 0 && i < all.size(); ++i) {
                for (const Shape& added : narrowed) {
                    if (excludes(added, all[i], 0) && excludes(all[i], added, 0)) continue;
                    list.complain("the keyword 'oneOf' is not supported where alternatives may overlap: use anyOf");
                }
            }
            all.insert(all.end(), narrowed.begin(), narrowed.end());
        }
    }
    shapes = std::move(all);
}

bool SchemaReader::excludes(const Shape& written, const Shape& other, int depth) {
    spend(written.parts.size() + other.parts.size());
    const auto values = written.values(), other_values = other.values();
    if (values && other_values) {
        spend(values->size() * other_values->size());
        const auto same = [](const auto* a, const auto* b) {
            return *a == *b || (a->is_structured() && b->is_structured());
        };
        return std::ranges::find_first_of(*values, *other_values, same) == values->end();
    }
    Types common = written.written_types() & other.allowed_types();
    if (other_values) common &= other.written_types();
    if (common != object_type || values || depth == deepest_comparison) return common == 0;

    const std::vector<std::string> names = written.property_names();
    std::vector<std::string> present = other.required();
    spend((1 + names.size()) * (1 + present.size()));
    for (const std::string& name : present) {
        if (!written.writes_other_properties() && std::ranges::find(names, name) == names.end()) return true;
    }
    for (std::string& name : written.required()) present.push_back(std::move(name));
    return std::ranges::any_of(present, [&](const std::string& name) {
        ++comparisons_open_;
        const std::vector<Shape> ours = shapes(written.property(name)), theirs = shapes(other.property(name));
        --comparisons_open_;
        return std::ranges::all_of(ours, [&](const Shape& a) {
            return std::ranges::all_of(theirs, [&](const Shape& b) { return excludes(a, b, depth + 1); });
        });
    });
}

Subschema SchemaReader::follow(const Subschema& reference) {
    const std::string& target = reference.text();
    if (target != "#" && !target.starts_with("#/"))
        reference.complain("only references within the schema, such as #/$defs/name, are supported");
    Subschema found = root_;
    for (size_t slash = 1; slash < target.size();) {
        const size_t end = std::min(target.find('/', slash + 1), target.size());
        const std::string key = unescaped_step(std::string_view(target).substr(slash + 1, end - slash - 1));
        spend(1 + (key.size() + found.json->size()) / 16);
        std::optional<Subschema> next = found.find(key);
        size_t index = 0;
        if (found.json->is_array() && std::from_chars(key.data(), key.data() + key.size(), index).ec == std::errc() &&
            index < found.json->size()) {
            next = {&(*found.json)[index], fmt::format("{}/{}", found.path, index)};
        }
        if (!next) reference.complain(fmt::format("'{}' leads nowhere", printable(target)));
        found = *std::move(next);
        slash = end;
    }
    return found;
}

}  // namespace skiff::grammar
