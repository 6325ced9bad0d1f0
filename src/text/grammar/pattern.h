#pragma once

#include <functional>

#include "text/grammar/rules.h"

namespace skiff::grammar {

// How a character of the set is written, such as with JSON's escapes.
using Spelling = std::function<Rule(const CharacterSet&)>;

// The texts in which an ECMAScript regular expression finds a match. Errors begin with `where`.
Rule pattern_rule(Rules& rules, std::string_view pattern, const Spelling& spell, const std::string& where);

}  // namespace skiff::grammar
