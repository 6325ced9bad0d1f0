#include "text/grammar/token_index.h"

#include <algorithm>

#include "base/utf8.h"

namespace skiff::grammar {
namespace {

using SpelledTokens = std::vector<std::pair<std::string_view, Token>>;

size_t plain_length(std::string_view bytes, const CharacterSet& plain) {
    size_t length = 0;
    for (; !bytes.empty(); ++length) {
        const Utf8Character character = first_character(bytes);
        if (!character.valid() || !plain.contains(character.code_point)) return SIZE_MAX;
        bytes.remove_prefix(character.size);
    }
    return length;
}

void fill_slice(TokenIndex::Slice& slice, SpelledTokens& tokens) {
    std::sort(tokens.begin(), tokens.end());
    std::vector<uint32_t> path;
    const auto leave_to = [&](size_t depth) {
        for (; path.size() > depth; path.pop_back()) slice.trie[path.back()].after = slice.trie.size();
    };
    std::string_view previous;
    for (const auto& [bytes, token] : tokens) {
        leave_to(std::ranges::mismatch(bytes, previous).in1 - bytes.begin());
        for (uint32_t depth = path.size(); depth < bytes.size(); ++depth) {
            path.push_back(slice.trie.size());
            slice.trie.push_back(
                {0, static_cast<uint32_t>(slice.tokens.size()), depth, static_cast<uint8_t>(bytes[depth])});
        }
        slice.tokens.push_back(token);
        allow(slice.mask, token);
        previous = bytes;
    }
    leave_to(0);
    slice.trie.push_back({.first_token = static_cast<uint32_t>(slice.tokens.size())});
}

}  // namespace

CharacterSet TokenIndex::plain_characters() {
    return CharacterSet{{0, 0x1F}, {'"', '"'}, {'<', '<'}, {'[', '\\'}, {'{', '{'}, {0x7F, 0x7F}}.complement();
}

TokenIndex::TokenIndex(Tokenizer vocabulary) : tokenizer(std::move(vocabulary)) {
    const MaskWords no_tokens((tokenizer.size() + 31) / 32);
    for (const size_t most : std::initializer_list<size_t>{2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16, longest_plain}) {
        const size_t least = slices.empty() ? 1 : slices.back().most_characters + 1;
        slices.push_back({.least_characters = least, .most_characters = most, .mask = no_tokens});
    }
    slices.push_back({.least_characters = 0, .most_characters = SIZE_MAX, .mask = no_tokens});
    const CharacterSet plain = plain_characters();
    std::vector<SpelledTokens> members(slices.size());
    for (Token token = 0; token < tokenizer.size(); ++token) {
        longest_token = std::max(longest_token, tokenizer.bytes(token, ControlTokens::shown).size());
        const std::string_view bytes = tokenizer.bytes(token);
        if (bytes.empty() || tokenizer.is_end_of_generation(token)) continue;
        const auto slice = std::ranges::lower_bound(slices, plain_length(bytes, plain), {}, &Slice::most_characters);
        members[slice - slices.begin()].emplace_back(bytes, token);
    }
    for (size_t i = 0; i < slices.size(); ++i) fill_slice(slices[i], members[i]);
}

}  // namespace skiff::grammar
