#pragma once

#include <map>
#include <string>

#include "text/grammar/schema.h"
#include "text/reply/style.h"

namespace skiff {

// Where tags hold a bare 5, only the schema tells a number from a string.
struct ArgumentTypes {
    std::map<std::string, grammar::Types, std::less<>> listed;
    grammar::Types others = grammar::any_type;
};

struct ReplySyntax {
    const ReplyStyle* style = nullptr;
    std::map<std::string, ArgumentTypes, std::less<>> tools;  // that may be called
    bool starts_in_reasoning = false;                         // the prompt has opened it
    bool may_open_reasoning = true;
    bool extract_reasoning = true;
    bool content_is_constrained = false;  // so markers in it are text
};

}  // namespace skiff
