#include "text/reply/cursor.h"

namespace skiff {

std::string_view ReplyCursor::take(size_t size) {
    const std::string_view taken = rest.substr(0, size);
    rest.remove_prefix(taken.size());
    return taken;
}

std::string_view ReplyCursor::take_white_space() { return take(rest.find_first_not_of(white_space_bytes)); }

Found ReplyCursor::take_exactly(std::string_view text) {
    if (!rest.starts_with(text)) return text.starts_with(rest) ? at_end() : Found::no;
    take(text.size());
    return Found::yes;
}

Found ReplyCursor::take_glue(Glue glue) {
    ReplyCursor ahead = *this;
    for (const char byte : glue) {
        if (byte == glue_space || white_space_bytes.find(byte) != std::string_view::npos) continue;
        ahead.take_white_space();
        if (byte == glue_id) {
            ahead.take(ahead.rest.find_first_not_of(call_id_bytes));
        } else if (const Found found = ahead.take_exactly({&byte, 1}); found != Found::yes) {
            return found;
        }
    }
    if (glue.ends_with('\n') && ahead.take_exactly("\n") == Found::wait) return Found::wait;
    *this = ahead;
    return Found::yes;
}

Found ReplyCursor::take_any_glue(std::span<const Glue> glues) {
    for (const Glue glue : glues) {
        if (const Found found = take_glue(glue); found != Found::no) return found;
    }
    return Found::no;
}

Found ReplyCursor::take_word(std::string_view stops, std::string_view& word) {
    const size_t size = rest.find_first_of(stops);
    if (size == std::string_view::npos) return at_end();
    word = take(size);
    return Found::yes;
}

ReplyCursor::Search ReplyCursor::take_until(std::span<const std::string_view> markers) {
    for (size_t offset = 0; offset < rest.size(); ++offset) {
        for (size_t i = 0; i < markers.size(); ++i) {
            const Found found = ReplyCursor{rest.substr(offset), is_whole}.take_exactly(markers[i]);
            if (found != Found::no) return {take(offset), found == Found::yes ? std::optional(i) : std::nullopt};
        }
    }
    return {take(rest.size())};
}

}  // namespace skiff
