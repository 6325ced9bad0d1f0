#pragma once

#include <cstdint>
#include <span>

#include "text/vocabulary.h"

namespace skiff {

// The tokens that may come next, a bit each. Those past its end may not.
struct TokenMask {
    static constexpr Token word_tokens = 32;

    std::span<const uint32_t> words;

    uint32_t word_of(Token token) const {
        const size_t index = static_cast<size_t>(token) / word_tokens;
        return index < words.size() ? words[index] : 0;
    }
    bool allows(Token token) const { return (word_of(token) >> (static_cast<size_t>(token) % word_tokens) & 1) != 0; }
};

}  // namespace skiff
