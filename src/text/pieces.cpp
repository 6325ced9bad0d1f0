#include "text/pieces.h"

#include <array>
#include <bit>
#include <charconv>

#include "base/utf8.h"

namespace skiff {
namespace {

// Visible Latin-1 bytes stand for themselves. The other 68 take the characters from U+0100 on, in order.
struct ByteAlphabet {
    constexpr ByteAlphabet() {
        byte_of.fill(-1);
        char32_t spare = 0x100;
        for (int16_t byte = 0; byte < 256; ++byte) {
            const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
            character_of[byte] = visible ? static_cast<char32_t>(byte) : spare++;
            byte_of[character_of[byte]] = byte;
        }
    }

    std::array<char32_t, 256> character_of{};
    std::array<int16_t, 256 + 68> byte_of{};
};
constexpr ByteAlphabet alphabet;

void append_byte_level_piece(std::string& bytes, std::string_view piece) {
    const size_t start = bytes.size();
    for (std::string_view rest = piece; !rest.empty();) {
        const Utf8Character character = first_character(rest);
        if (character.code_point >= alphabet.byte_of.size() || alphabet.byte_of[character.code_point] < 0) {
            // Not in the alphabet, so this is an added token in plain text that the file calls normal.
            bytes.resize(start);
            bytes += piece;
            return;
        }
        bytes += static_cast<char>(alphabet.byte_of[character.code_point]);
        rest.remove_prefix(character.size);
    }
}

void append_with_spaces(std::string& bytes, std::string_view piece) {
    for (size_t mark = piece.find(space_mark); mark != std::string_view::npos; mark = piece.find(space_mark)) {
        bytes.append(piece, 0, mark) += ' ';
        piece.remove_prefix(mark + space_mark.size());
    }
    bytes += piece;
}

void append_bytes(std::string& bytes, std::string_view piece, TokenType type, VocabularyKind kind) {
    const bool byte_level = kind == VocabularyKind::byte_level_bpe;
    switch (type) {
        case TokenType::normal:
            return byte_level ? append_byte_level_piece(bytes, piece) : append_with_spaces(bytes, piece);
        case TokenType::user_defined: return byte_level ? void(bytes += piece) : append_with_spaces(bytes, piece);
        case TokenType::byte: bytes += static_cast<char>(*byte_of_piece(piece)); return;
        case TokenType::unused: return;
        case TokenType::unknown:
        case TokenType::control: bytes += piece; return;
    }
}

}  // namespace

void append_byte_spelling(std::string& spelling, std::string_view bytes) {
    for (const char byte : bytes) append_utf8(spelling, alphabet.character_of[static_cast<uint8_t>(byte)]);
}

std::optional<uint8_t> byte_of_piece(std::string_view piece) {
    if (piece.size() != 6 || !piece.starts_with("<0x") || piece.back() != '>') return std::nullopt;
    uint8_t byte = 0;
    if (std::from_chars(&piece[3], &piece[5], byte, 16).ptr != &piece[5]) return std::nullopt;
    return byte;
}

Result<PiecePair> parse_merge(std::string_view text) {
    const size_t space = text.find(' ', 1);
    if (space == std::string_view::npos)
        return fail("the merge '{:.60}' is not two pieces", replace_invalid_utf8(text));
    return PiecePair(text.substr(0, space), text.substr(space + 1));
}

Pieces::Pieces(const Vocabulary& vocabulary)
    : types_(vocabulary.types), slots_(std::bit_ceil(2 * types_.size()), empty_slot) {
    for (Token token = 0; token < size(); ++token) {
        const std::string& piece = vocabulary.pieces[token];
        spellings_.text += piece;
        spellings_.end_string();
        append_bytes(bytes_.text, piece, type(token), vocabulary.kind);
        bytes_.end_string();

        // Of tokens that are spelled alike, the first that text can reach is the one found.
        Token& slot = slots_[slot_for(piece)];
        if (slot == empty_slot || !is_text(slot)) slot = token;
    }
}

size_t Pieces::slot_for(std::string_view spelling) const {
    const size_t mask = slots_.size() - 1;
    size_t slot = std::hash<std::string_view>{}(spelling)&mask;
    while (slots_[slot] != empty_slot && spellings_[slots_[slot]] != spelling) slot = (slot + 1) & mask;
    return slot;
}

std::optional<Token> Pieces::find(std::string_view spelling) const {
    const Token token = slots_[slot_for(spelling)];
    if (token == empty_slot) return std::nullopt;
    return token;
}

std::optional<Token> Pieces::find_text(std::string_view spelling) const {
    const std::optional<Token> token = find(spelling);
    return token && is_text(*token) ? token : std::nullopt;
}

}  // namespace skiff
