// BERT's tokenizer.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "text/pieces.h"
#include "text/vocabulary.h"

namespace skiff {

// Normalizes text, cuts it at white space and around punctuation, and spells each word with the longest pieces first.
class WordPieceEncoder {
public:
    static Result<WordPieceEncoder> create(const Vocabulary& vocabulary);

    // Appends to `tokens`. `pieces` are those of the same vocabulary.
    Status encode(std::string_view text, const Pieces& pieces, std::vector<Token>& tokens) const;

private:
    class Words;

    WordPieceEncoder(const WordPieceRules& rules, Token unknown, size_t longest_piece)
        : rules_(rules), unknown_(unknown), longest_piece_(longest_piece) {}

    WordPieceRules rules_;
    Token unknown_;
    size_t longest_piece_;  // in bytes
};

}  // namespace skiff
