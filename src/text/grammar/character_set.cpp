#include "text/grammar/character_set.h"

#include <algorithm>
#include <string>

#include "base/utf8.h"

namespace skiff::grammar {
namespace {

// Cuts the range until each byte of its UTF-8 runs over a range of its own.
void add_byte_patterns(CharacterRange range, std::vector<BytePattern>& patterns) {
    const auto cut_after = [&](char32_t middle) {
        add_byte_patterns({range.first, middle}, patterns);
        add_byte_patterns({middle + 1, range.last}, patterns);
    };
    for (const char32_t longest : {0x7FU, 0x7FFU, 0xFFFFU}) {
        if (range.first <= longest && longest < range.last) return cut_after(longest);
    }
    std::string first, last;
    append_utf8(first, range.first);
    append_utf8(last, range.last);
    for (size_t tail = 1; tail < first.size(); ++tail) {
        const char32_t low_bits = (1U << (6 * tail)) - 1;
        if ((range.first & ~low_bits) == (range.last & ~low_bits)) break;
        if ((range.first & low_bits) != 0) return cut_after(range.first | low_bits);
        if ((range.last & low_bits) != low_bits) return cut_after((range.last & ~low_bits) - 1);
    }
    BytePattern& pattern = patterns.emplace_back();
    for (size_t i = 0; i < first.size(); ++i)
        pattern.push_back({static_cast<uint8_t>(first[i]), static_cast<uint8_t>(last[i])});
}

}  // namespace

CharacterSet::CharacterSet(std::vector<CharacterRange> ranges) {
    std::sort(ranges.begin(), ranges.end());
    for (const CharacterRange& range : ranges) {
        if (ranges_.empty() || range.first > ranges_.back().last + 1)
            ranges_.push_back(range);
        else
            ranges_.back().last = std::max(ranges_.back().last, range.last);
    }
}

bool CharacterSet::contains(char32_t character) const {
    const auto range = std::ranges::lower_bound(ranges_, character, {}, &CharacterRange::last);
    return range != ranges_.end() && range->first <= character;
}

CharacterSet CharacterSet::complement() const {
    CharacterSet result;
    char32_t next = 0;
    for (const CharacterRange& range : ranges_) {
        if (range.first > next) result.ranges_.push_back({next, range.first - 1});
        next = range.last + 1;
    }
    if (next <= last_code_point) result.ranges_.push_back({next, last_code_point});
    return result;
}

CharacterSet CharacterSet::without(const CharacterSet& other) const {
    std::vector<CharacterRange> outside = complement().ranges_;
    outside.insert(outside.end(), other.ranges_.begin(), other.ranges_.end());
    return CharacterSet(std::move(outside)).complement();
}

std::vector<BytePattern> CharacterSet::utf8() const {
    std::vector<BytePattern> patterns;
    const CharacterSet encodable = without({{0xD800, 0xDFFF}});
    for (const CharacterRange& range : encodable.ranges_) add_byte_patterns(range, patterns);
    return patterns;
}

}  // namespace skiff::grammar
