#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/characters.h"
#include "text/jinja/sandbox.h"
#include "text/segments.h"

namespace skiff::jinja {

// A string that knows which of its bytes are trusted. No way to add bytes leaves their origin unsaid.
class Text {
public:
    Text() = default;
    Text(std::string_view bytes, bool trusted) { append(bytes, trusted); }

    std::string_view bytes() const { return bytes_; }
    size_t size() const { return bytes_.size(); }
    bool empty() const { return bytes_.empty(); }
    bool trusted_at(size_t offset) const;
    bool all_trusted() const;

    void append(std::string_view bytes, bool trusted);
    void append(const Text& other, size_t begin, size_t end);
    void append(const Text& other) { append(other, 0, other.size()); }

    Text slice(size_t begin, size_t end) const;
    Text repeated(int64_t count) const;

    // Calls `replace` for each character. What it writes takes the character's place and its trust; a character
    // for which it writes nothing stays.
    Text rewritten(const std::function<void(Character, std::string&)>& replace) const;

    std::vector<TextSegment> segments() const;

private:
    struct Range {
        size_t begin;
        size_t end;
    };

    void add_bytes(std::string_view bytes);
    void trust(size_t begin, size_t end);
    std::vector<Range>::const_iterator first_range_ending_after(size_t offset) const;

    Allocation allocation_;
    std::string bytes_;
    std::vector<Range> trusted_;  // in order, neither empty nor touching
};

}  // namespace skiff::jinja
