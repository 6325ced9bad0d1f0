// Reads a JSON Schema: follows its references, and multiplies out its allOf, anyOf and oneOf.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "text/grammar/numbers.h"

namespace skiff::grammar {

// A place in the document.
struct Subschema {
    const nlohmann::ordered_json* json;
    std::string path;  // such as #/properties/name

    std::optional<Subschema> find(std::string_view key) const;
    // These two refuse a value of another type.
    std::vector<Subschema> elements() const;
    const std::string& text() const;
    // "JSON Schema: #/properties/name"
    std::string where() const;
    [[noreturn]] void complain(std::string_view cause) const;
};

// A value must satisfy all of them.
using Subschemas = std::vector<Subschema>;

using Types = unsigned;
enum Type : Types {
    null_type = 1,
    boolean_type = 2,
    integer_type = 4,
    fraction_type = 8,
    string_type = 16,
    array_type = 32,
    object_type = 64,
    any_type = 127,
};
Type type_of(const nlohmann::ordered_json& value);

// One way to satisfy a schema: the plain keywords of all its parts hold. Functions refuse malformed keywords.
struct Shape {
    Subschemas parts;

    Subschemas keyword(std::string_view name) const;
    bool has(std::string_view name) const { return !keyword(name).empty(); }
    // The tightest of such keywords as minItems, or as maxItems.
    uint32_t least(std::string_view name) const;
    uint32_t most(std::string_view name) const;

    Types allowed_types() const;
    // Without a `type`, keywords such as `properties` tell which is meant.
    Types written_types() const;
    // Those of enum and const that have an allowed type, length and size.
    std::optional<std::vector<const nlohmann::ordered_json*>> values() const;
    NumberRange number_range() const;

    size_t prefix_length() const;
    Subschemas item(size_t index) const;

    std::vector<std::string> required() const;
    // The listed and the required ones, in the schema's order.
    std::vector<std::string> property_names() const;
    // Without a name, of a property that is not listed.
    Subschemas property(const std::optional<std::string>& name) const;
    // Those that are not listed are written only if additionalProperties asks for them, or nothing is listed.
    bool writes_other_properties() const;
};

class SchemaReader {
public:
    // Schemas that are read for one request share the count of their steps.
    SchemaReader(const nlohmann::ordered_json& document, size_t& steps) : root_{&document, "#"}, spent_(steps) {}

    const Subschema& root() const { return root_; }
    // None, if no value satisfies them. It refuses keywords that are not supported.
    std::vector<Shape> shapes(const Subschemas& schemas) { return shapes(schemas, 0); }
    // Counts towards the bound on a schema's work.
    void spend(size_t work);

private:
    std::vector<Shape> shapes(const Subschemas& schemas, int depth);
    void narrow(std::vector<Shape>& shapes, const Subschema& schema, int depth);
    void branch(std::vector<Shape>& shapes, const Subschema& list, bool exactly_one, int depth);
    bool excludes(const Shape& written, const Shape& other, int depth);
    Subschema follow(const Subschema& reference);

    Subschema root_;
    size_t& spent_;
    int comparisons_open_ = 0;
};

}  // namespace skiff::grammar
