// The rules for the values that satisfy a JSON Schema.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "text/grammar/rules.h"

namespace skiff::grammar {

// Arguments that stand one by one between tags: key_open, the key, an infix, the value, padding, close, after.
// A string is written as it is, and any other value as JSON.
struct ArgumentTags {
    Rule key_open, string_infix, value_infix;
    std::string_view padding, close;
    Rule after;
};

// How a model writes a tool's arguments, where that is not JSON.
struct ArgumentNotation {
    std::string_view quote;  // around strings, which then have no escapes, while keys have no quotes
    std::optional<ArgumentTags> tags;
};

// Properties come in the schema's order.
Rule json_rule(Rules& rules, const nlohmann::ordered_json& schema);

// An object, whose properties come in any order.
Rule arguments_rule(Rules& rules, const nlohmann::ordered_json& schema, const ArgumentNotation& notation);

}  // namespace skiff::grammar
