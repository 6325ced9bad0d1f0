#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace skiff::jinja {

enum class TokenKind {
    text,
    output_begin,
    output_end,
    tag_begin,
    tag_end,
    name,
    string,
    integer,
    floating,
    symbol,
    end
};

struct Token {
    TokenKind kind;
    std::string text;  // a string's escapes are decoded, and a number has no underscores
    int line;
};

// Drops comments and applies all of the white space rules. The last token is `end`.
std::vector<Token> tokenize(std::string_view source);

}  // namespace skiff::jinja
