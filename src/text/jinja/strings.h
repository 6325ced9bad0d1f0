// Python's string algorithms, keeping each byte's trust.
#pragma once

#include "text/jinja/value.h"

namespace skiff::jinja {

enum class Side { left, right, both };

// The offsets of up to `limit` matches (all when negative) that do not overlap, in rising order. They are taken
// starting from `side`, in linear time.
std::vector<size_t> find_matches(std::string_view text, std::string_view part, int64_t limit, Side side = Side::left);

// `characters` is a string, or none for white space.
Text strip(const Text& text, const Value& characters, Side side);

// `separator` is a string, or none for runs of white space.
Items split(const Text& text, const Value& separator, int64_t limit, Side side);
Items split_lines(const Text& text, bool keep_ends);
Text join(const Items& strings, const Text& separator);
Text replace(const Text& text, std::string_view old_part, const Text& new_part, int64_t limit);

// `side` is where the fill goes.
Text pad(const Text& text, int64_t width, const Text& fill, Side side);

Text change_case(const Text& text, LetterCase letter_case);
// Lower case, but `initial_case` for the first character and for each one after a character that `ends_word`.
Text capitalize_words(const Text& text, LetterCase initial_case, bool (*ends_word)(char32_t));
Text capitalize(const Text& text);
bool is_in_case(std::string_view text, LetterCase letter_case);

Text escape_html(const Text& text);

}  // namespace skiff::jinja
