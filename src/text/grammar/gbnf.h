#pragma once

#include "text/grammar/rules.h"
#include "text/tokenizer.h"

namespace skiff::grammar {

// Adds the rules of a grammar in llama.cpp's notation, and gives the one called root.
Rule read_gbnf(Rules& rules, std::string_view source, const Tokenizer& tokenizer);

}  // namespace skiff::grammar
