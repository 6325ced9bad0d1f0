#include "text/word_encoder.h"

#include <algorithm>
#include <bit>

#include "base/utf8.h"

namespace skiff {
namespace {

uint64_t pack(uint32_t high, uint32_t low) { return (uint64_t{high} << 32) | low; }

// An integer that falls as the score rises.
uint32_t rank_of_score(float score) {
    const auto bits = std::bit_cast<uint32_t>(score == 0 ? 0.0F : score);
    return bits >> 31 ? bits : 0x7FFFFFFFU - bits;
}

// The offset of the first space that follows another character, or npos.
size_t find_inner_space(std::string_view text) {
    size_t offset = 0;
    while (text.substr(offset).starts_with(space_mark)) offset += space_mark.size();
    return text.find(space_mark, offset);
}

}  // namespace

WordEncoder::WordEncoder(const Vocabulary& vocabulary)
    : pieces_(vocabulary),
      kind_(vocabulary.kind),
      ignore_merges_(vocabulary.pre_tokenizer.ignore_merges),
      fuse_unknown_(vocabulary.fuse_unknown),
      unknown_(vocabulary.unknown) {
    byte_tokens_.fill(no_token);
    if (kind_ == VocabularyKind::byte_level_bpe) {
        for (size_t value = 0; value < byte_tokens_.size(); ++value) {
            const std::string byte(1, static_cast<char>(value));
            std::string spelling;
            append_byte_spelling(spelling, byte);
            const std::optional<Token> token = pieces_.find_text(spelling);
            if (token && pieces_.bytes(*token) == byte) byte_tokens_[value] = *token;
        }
        return;
    }
    spaces_start_pieces_ = pieces_.find_text(space_mark).has_value();
    for (Token token = 0; token < pieces_.size(); ++token) {
        const std::string_view piece = pieces_.spelling(token);
        if (pieces_.type(token) == TokenType::byte) byte_tokens_[*byte_of_piece(piece)] = token;
        if (pieces_.is_text(token) && find_inner_space(piece) != std::string_view::npos) spaces_start_pieces_ = false;
    }
}

Result<WordEncoder> WordEncoder::create(const Vocabulary& vocabulary) {
    WordEncoder encoder(vocabulary);
    if (vocabulary.kind == VocabularyKind::sentencepiece) {
        for (const float score : vocabulary.scores) encoder.score_ranks_.push_back(rank_of_score(score));
        encoder.score_ranks_.resize(vocabulary.pieces.size());
    } else {
        SKIFF_TRY(encoder.index_merges(vocabulary));
    }
    return encoder;
}

Status WordEncoder::index_merges(const Vocabulary& vocabulary) {
    merges_.resize(std::bit_ceil(vocabulary.merges.size() * 3 / 2 + 1));
    std::string joined;
    for (size_t rank = 0; rank < vocabulary.merges.size(); ++rank) {
        const auto& [left_piece, right_piece] = vocabulary.merges[rank];
        joined.assign(left_piece) += right_piece;
        const std::optional<Token> left = pieces_.find(left_piece);
        const std::optional<Token> right = pieces_.find(right_piece);
        const std::optional<Token> result = pieces_.find(joined);
        if (!left || !right || !result) {
            const std::string& missing = !left ? left_piece : !right ? right_piece : joined;
            return fail("merge {} needs the piece '{:.60}', which the vocabulary lacks", rank,
                        replace_invalid_utf8(missing));
        }
        if (!pieces_.is_text(*result)) continue;
        const uint64_t pair = pack(*left, *right);
        MergeSlot& slot = merges_[slot_for(pair)];
        if (slot.pair == no_pair) slot = {pair, {static_cast<uint32_t>(rank), *result}};
    }
    return {};
}

size_t WordEncoder::slot_for(uint64_t pair) const {
    constexpr uint64_t golden_ratio = 0x9E3779B97F4A7C15;
    const size_t mask = merges_.size() - 1;
    size_t slot = ((pair * golden_ratio) >> 32) & mask;
    while (merges_[slot].pair != no_pair && merges_[slot].pair != pair) slot = (slot + 1) & mask;
    return slot;
}

std::optional<WordEncoder::Merge> WordEncoder::find_merge(std::string_view word, const std::vector<Symbol>& symbols,
                                                          int32_t left) const {
    const Symbol& first = symbols[left];
    const Symbol& second = symbols[first.next];
    if (kind_ == VocabularyKind::sentencepiece) {
        const auto token = pieces_.find_text(word.substr(first.offset, symbols[second.next].offset - first.offset));
        if (!token) return std::nullopt;
        return Merge{score_ranks_[*token], *token};
    }
    const MergeSlot& slot = merges_[slot_for(pack(first.token, second.token))];
    if (slot.pair == no_pair) return std::nullopt;
    return slot.merge;
}

Status WordEncoder::encode(std::string_view word, Output& output) const {
    if (ignore_merges_) {
        std::string_view spelling = word;
        if (kind_ == VocabularyKind::byte_level_bpe) {
            output.spelling.clear();
            append_byte_spelling(output.spelling, word);
            spelling = output.spelling;
        }
        if (const auto token = pieces_.find(spelling); token && pieces_.type(*token) == TokenType::normal) {
            output.tokens.push_back(*token);
            return {};
        }
    }
    // SentencePiece has no words. Cutting where no piece can cross changes nothing, and keeps the heap in cache.
    while (!word.empty()) {
        const std::string_view part = spaces_start_pieces_ ? word.substr(0, find_inner_space(word)) : word;
        SKIFF_TRY(encode_part(part, output));
        word.remove_prefix(part.size());
    }
    return {};
}

// What stands in for a character that is no piece: its bytes, or else the unknown token.
template <class Emit>
Status WordEncoder::spell_with_bytes(std::string_view character, Token previous, Output& output, Emit emit) const {
    const auto token_of = [&](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)]; };
    if (std::ranges::none_of(character, [&](char byte) { return token_of(byte) == no_token; })) {
        for (const char byte : character) emit(token_of(byte));
        return {};
    }
    if (!first_character(character).valid()) {
        return fail("the text is not valid UTF-8, and the vocabulary has no tokens for its bytes (0x{:02X})",
                    static_cast<uint8_t>(character[0]));
    }
    // Byte-level BPE gives up byte by byte, the others on the whole character.
    const bool by_byte = kind_ == VocabularyKind::byte_level_bpe;
    for (const char byte : by_byte ? character : character.substr(0, 1)) {
        if (by_byte && token_of(byte) != no_token) {
            emit(previous = token_of(byte));
        } else if (!unknown_) {
            if (!output.left_out) output.left_out = character;
        } else if (!fuse_unknown_ || previous != *unknown_) {
            emit(previous = *unknown_);
        }
    }
    return {};
}

Status WordEncoder::make_symbols(std::string_view word, Output& output) const {
    std::vector<Symbol>& symbols = output.symbols;
    symbols.clear();
    uint32_t offset = 0;
    const auto add = [&](Token token) {
        const auto index = static_cast<int32_t>(symbols.size());
        symbols.push_back({token, offset, index - 1, index + 1});
    };
    while (offset < word.size()) {
        const std::string_view character = word.substr(offset, first_character(word.substr(offset)).size);
        const auto piece = kind_ == VocabularyKind::byte_level_bpe ? std::nullopt : pieces_.find_text(character);
        if (piece || kind_ == VocabularyKind::sentencepiece) {
            // In SentencePiece a character that is no piece may still be part of one.
            add(piece.value_or(no_token));
        } else {
            SKIFF_TRY(spell_with_bytes(character, symbols.empty() ? no_token : symbols.back().token, output, add));
        }
        offset += character.size();
    }
    add(no_token);  // marks the end
    return {};
}

void WordEncoder::merge_symbols(std::string_view word, Output& output) const {
    std::vector<Symbol>& symbols = output.symbols;
    std::vector<Candidate>& heap = output.heap;
    const auto end = static_cast<int32_t>(symbols.size()) - 1;
    const auto applies_later = [](const Candidate& a, const Candidate& b) {
        return pack(a.merge.rank, a.left) > pack(b.merge.rank, b.left);
    };
    const auto consider = [&](int32_t left) {
        if (left < 0 || symbols[left].next == end) return;
        if (const std::optional<Merge> merge = find_merge(word, symbols, left)) {
            heap.push_back({*merge, left, symbols[symbols[left].next].next});
            std::push_heap(heap.begin(), heap.end(), applies_later);
        }
    };

    for (int32_t left = 0; left < end; ++left) consider(left);
    while (!heap.empty()) {
        std::pop_heap(heap.begin(), heap.end(), applies_later);
        const Candidate best = heap.back();
        heap.pop_back();
        Symbol& left = symbols[best.left];
        if (left.next == absorbed || symbols[left.next].next != best.after) continue;

        symbols[left.next].next = absorbed;
        symbols[best.after].previous = best.left;
        left.next = best.after;
        left.token = best.merge.token;
        consider(left.previous);
        consider(best.left);
    }
}

Status WordEncoder::encode_part(std::string_view word, Output& output) const {
    SKIFF_TRY(make_symbols(word, output));
    merge_symbols(word, output);

    const std::vector<Symbol>& symbols = output.symbols;
    Token previous = no_token;
    const auto emit = [&](Token token) { output.tokens.push_back(previous = token); };
    for (size_t index = 0; index + 1 < symbols.size(); index = symbols[index].next) {
        const Symbol& symbol = symbols[index];
        if (symbol.token != no_token) {
            emit(symbol.token);
        } else {
            const std::string_view character = word.substr(symbol.offset, symbols[symbol.next].offset - symbol.offset);
            SKIFF_TRY(spell_with_bytes(character, previous, output, emit));
        }
    }
    return {};
}

}  // namespace skiff
