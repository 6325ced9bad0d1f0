#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

namespace skiff::grammar {

constexpr char32_t last_code_point = 0x10FFFF;

struct CharacterRange {
    char32_t first, last;
    auto operator<=>(const CharacterRange&) const = default;
};

// The characters whose UTF-8 has a byte from each range in turn.
using BytePattern = std::vector<CharacterRange>;

class CharacterSet {
public:
    CharacterSet() = default;
    CharacterSet(std::initializer_list<CharacterRange> ranges) : CharacterSet(std::vector(ranges)) {}
    explicit CharacterSet(std::vector<CharacterRange> ranges);

    static CharacterSet all() { return {{0, last_code_point}}; }
    static CharacterSet of(char32_t character) { return {{character, character}}; }

    const std::vector<CharacterRange>& ranges() const { return ranges_; }
    bool contains(char32_t character) const;
    CharacterSet complement() const;
    CharacterSet without(const CharacterSet& other) const;

    // Surrogates have no UTF-8, and are left out.
    std::vector<BytePattern> utf8() const;

    auto operator<=>(const CharacterSet&) const = default;

private:
    std::vector<CharacterRange> ranges_;  // in order, with gaps between them
};

}  // namespace skiff::grammar
