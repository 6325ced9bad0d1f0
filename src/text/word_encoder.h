#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "text/pieces.h"
#include "text/vocabulary.h"

namespace skiff {

// Turns one word into tokens by joining neighbours, best pair first, in O(n log n).
class WordEncoder {
    // Symbols keep their places as they merge, so a list through `previous` and `next` links those that are left.
    struct Symbol {
        Token token;      // no_token for a character that is not a piece
        uint32_t offset;  // in the word
        int32_t previous;
        int32_t next;  // absorbed, once the symbol is part of the one before it
    };

    struct Merge {
        uint32_t rank = 0;  // the lowest applies first
        Token token = 0;
    };

    struct Candidate {
        Merge merge;
        int32_t left;
        int32_t after;  // the symbol after the pair; if that has changed, the candidate is stale
    };

public:
    // The tokens of one text so far, and buffers that its words share.
    struct Output {
        std::vector<Token> tokens;
        std::optional<std::string> left_out;  // the first character that the vocabulary cannot spell

        std::vector<Symbol> symbols;
        std::vector<Candidate> heap;
        std::string spelling;
    };

    static Result<WordEncoder> create(const Vocabulary& vocabulary);

    const Pieces& pieces() const { return pieces_; }

    // Except in byte-level BPE, `word` has its spaces spelled as U+2581.
    Status encode(std::string_view word, Output& output) const;

private:
    static constexpr Token no_token = -1;
    static constexpr int32_t absorbed = -1;
    static constexpr uint64_t no_pair = ~uint64_t{0};

    struct MergeSlot {
        uint64_t pair = no_pair;
        Merge merge;
    };

    explicit WordEncoder(const Vocabulary& vocabulary);
    Status index_merges(const Vocabulary& vocabulary);
    size_t slot_for(uint64_t pair) const;
    std::optional<Merge> find_merge(std::string_view word, const std::vector<Symbol>& symbols, int32_t left) const;

    Status encode_part(std::string_view word, Output& output) const;
    Status make_symbols(std::string_view word, Output& output) const;
    void merge_symbols(std::string_view word, Output& output) const;
    template <class Emit>
    Status spell_with_bytes(std::string_view character, Token previous, Output& output, Emit emit) const;

    Pieces pieces_;
    VocabularyKind kind_;
    bool ignore_merges_;
    bool fuse_unknown_;
    std::optional<Token> unknown_;
    bool spaces_start_pieces_ = false;  // no piece has a space after another character
    std::array<Token, 256> byte_tokens_{};
    std::vector<uint32_t> score_ranks_;  // by token
    std::vector<MergeSlot> merges_;      // open addressing, at most two thirds full
};

}  // namespace skiff
