// A vocabulary arranged for finding all the tokens that a grammar allows.
#pragma once

#include <cstdint>
#include <vector>

#include "text/grammar/character_set.h"
#include "text/tokenizer.h"

namespace skiff::grammar {

using MaskWords = std::vector<uint32_t>;

inline void allow(MaskWords& mask, Token token) { mask[token / 32] |= 1U << (token % 32); }

// Most tokens are plain: whole characters that mean nothing in a JSON string and begin no marker. Where any plain text
// of some length may follow, the slices of such tokens are allowed at once, and only the rest is searched.
struct TokenIndex {
    // A trie in preorder, which ends in a node that holds only `first_token`.
    struct Node {
        uint32_t after;        // the next node that is not below this one
        uint32_t first_token;  // its tokens reach to the next node's first
        uint32_t depth;        // of its parent
        uint8_t byte;
    };

    struct Slice {
        size_t least_characters, most_characters;  // 0 and SIZE_MAX for the tokens that are not plain, or very long
        std::vector<Node> trie;
        std::vector<Token> tokens;
        MaskWords mask;
    };

    static constexpr size_t longest_plain = 32;
    static CharacterSet plain_characters();

    explicit TokenIndex(Tokenizer vocabulary);

    Tokenizer tokenizer;
    std::vector<Slice> slices;  // without control tokens and those that end generation
    size_t longest_token = 0;   // in bytes
};

}  // namespace skiff::grammar
