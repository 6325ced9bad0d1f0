#include "text/jinja/text.h"

#include <algorithm>

#include "base/numeric.h"

namespace skiff::jinja {

std::vector<Text::Range>::const_iterator Text::first_range_ending_after(size_t offset) const {
    return std::partition_point(trusted_.begin(), trusted_.end(), [&](Range range) { return range.end <= offset; });
}

bool Text::trusted_at(size_t offset) const {
    const auto range = first_range_ending_after(offset);
    return range != trusted_.end() && range->begin <= offset;
}

bool Text::all_trusted() const {
    return empty() || (!trusted_.empty() && trusted_[0].begin == 0 && trusted_[0].end == size());
}

void Text::add_bytes(std::string_view bytes) {
    Sandbox::check_string_size(size() + bytes.size());
    allocation_.grow(bytes.size());
    bytes_ += bytes;
}

void Text::trust(size_t begin, size_t end) {
    if (begin == end) return;
    if (!trusted_.empty() && trusted_.back().end == begin) {
        trusted_.back().end = end;
    } else {
        allocation_.grow(sizeof(Range));
        trusted_.push_back({begin, end});
    }
}

void Text::append(std::string_view bytes, bool trusted) {
    add_bytes(bytes);
    if (trusted) trust(size() - bytes.size(), size());
}

void Text::append(const Text& other, size_t begin, size_t end) {
    SKIFF_ASSERT(&other != this && begin <= end && end <= other.size());
    const size_t base = size();
    add_bytes(other.bytes().substr(begin, end - begin));
    auto range = other.first_range_ending_after(begin);
    for (; range != other.trusted_.end() && range->begin < end; ++range) {
        trust(base + std::max(range->begin, begin) - begin, base + std::min(range->end, end) - begin);
    }
}

Text Text::slice(size_t begin, size_t end) const {
    Text result;
    result.append(*this, begin, end);
    return result;
}

Text Text::repeated(int64_t count) const {
    Text result;
    if (empty() || count <= 0) return result;
    Sandbox::check_string_size(checked_multiply(static_cast<int64_t>(size()), count).value_or(INT64_MAX));
    for (int64_t i = 0; i < count; ++i) result.append(*this);
    return result;
}

Text Text::rewritten(const std::function<void(Character, std::string&)>& replace) const {
    Sandbox::spend(size());
    Text result;
    std::string replacement;
    size_t copied = 0;
    for (size_t offset = 0; offset < size();) {
        const Character character = character_at(bytes_, offset);
        offset = character.end;
        replacement.clear();
        replace(character, replacement);
        if (replacement.empty()) continue;
        result.append(*this, copied, character.begin);
        result.append(replacement, trusted_at(character.begin));
        copied = character.end;
    }
    result.append(*this, copied, size());
    return result;
}

std::vector<TextSegment> Text::segments() const {
    std::vector<TextSegment> result;
    size_t done = 0;
    const auto add_until = [&](size_t end, bool trusted) {
        if (end > done) result.push_back({bytes_.substr(done, end - done), trusted});
        done = end;
    };
    for (const Range range : trusted_) {
        add_until(range.begin, false);
        add_until(range.end, true);
    }
    add_until(size(), false);
    return result;
}

}  // namespace skiff::jinja
