// Values as text: Python's str, repr and json.dumps.
#pragma once

#include "text/jinja/value.h"

namespace skiff::jinja {

void print(const Value& value, Text& out);
Value to_string(const Value& value);
Text repr(const Value& value);

struct JsonStyle {
    bool ensure_ascii = false;
    bool sort_keys = false;
    std::optional<Text> indent;
    std::string item_separator = ", ";
    std::string key_separator = ": ";
    bool trusted = true;  // whether the separators are
};

Text to_json(const Value& value, const JsonStyle& style);

}  // namespace skiff::jinja
