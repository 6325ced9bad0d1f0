// The rules for a JSON Schema's strings, between JSON's quotes or a model's markers.
#pragma once

#include <map>

#include "text/grammar/schema.h"

namespace skiff::grammar {

struct Quoting {
    Rule open = Rules::empty, close = Rules::empty;
    // Without escapes, it matches any content and the close. With them it is `nothing`.
    Rule raw = Rules::nothing;
};

class StringWriter {
public:
    explicit StringWriter(Rules& rules) : rules_(rules) {}

    Quoting json_quotes() { return {rules_.text("\""), rules_.text("\"")}; }
    // `padding` stands between the content and the closing marker.
    Quoting markers(std::string_view open, std::string_view padding, std::string_view close);

    Rule literal(const std::string& text, const Quoting& quoting);
    // Keys have one spelling for each character, so that a listed one cannot come again in disguise.
    Rule of_shape(const Shape& shape, const Quoting& quoting, bool is_key);

private:
    Rule escaped(const CharacterSet& set);
    Rule any_escaped();

    Rules& rules_;
    std::map<CharacterSet, Rule> escaped_;
    Rule any_escaped_ = Rules::nothing;
};

}  // namespace skiff::grammar
