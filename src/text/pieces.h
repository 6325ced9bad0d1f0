#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/vocabulary.h"

namespace skiff {

// How SentencePiece spells a space.
inline constexpr std::string_view space_mark = "\xE2\x96\x81";

// Appends bytes as byte-level BPE spells them, one printable character each.
void append_byte_spelling(std::string& spelling, std::string_view bytes);

// The byte that a piece such as "<0x0A>" stands for.
std::optional<uint8_t> byte_of_piece(std::string_view piece);

// A vocabulary's pieces, packed, and indexed by their spelling.
class Pieces {
public:
    // `vocabulary` has a type for each piece.
    explicit Pieces(const Vocabulary& vocabulary);

    int32_t size() const { return static_cast<int32_t>(types_.size()); }
    TokenType type(Token token) const { return types_[token]; }
    std::string_view spelling(Token token) const { return spellings_[token]; }
    std::string_view bytes(Token token) const { return bytes_[token]; }

    // Whether merging plain text may arrive at the token. A control token must stay out of its reach.
    bool is_text(Token token) const {
        return type(token) == TokenType::normal || type(token) == TokenType::user_defined;
    }

    std::optional<Token> find(std::string_view spelling) const;
    std::optional<Token> find_text(std::string_view spelling) const;

private:
    struct PackedStrings {
        std::string_view operator[](size_t index) const {
            return {text.data() + offsets[index], offsets[index + 1] - offsets[index]};
        }
        void end_string() { offsets.push_back(text.size()); }

        std::string text;
        std::vector<size_t> offsets = {0};
    };

    static constexpr Token empty_slot = -1;
    size_t slot_for(std::string_view spelling) const;

    std::vector<TokenType> types_;
    PackedStrings spellings_;
    PackedStrings bytes_;
    std::vector<Token> slots_;  // open addressing, at most half full
};

}  // namespace skiff
