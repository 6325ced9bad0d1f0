#include "text/text_stream.h"

#include <algorithm>
#include <utility>

#include "base/utf8.h"

namespace skiff {

TextStream::StopMatcher::StopMatcher(std::string stop) : text(std::move(stop)), fallback(text.size() + 1) {
    for (size_t length = 2; length <= text.size(); ++length) {
        advance(text[length - 1]);
        fallback[length] = matched;
    }
    matched = 0;
}

void TextStream::StopMatcher::advance(char byte) {
    while (matched > 0 && text[matched] != byte) matched = fallback[matched];
    if (text[matched] == byte) ++matched;
}

TextStream::TextStream(const std::vector<std::string>& stop_strings) {
    for (const std::string& stop : stop_strings) {
        // Valid text matches valid text only at whole characters, so no cut can split one.
        if (!stop.empty()) matchers_.emplace_back(replace_invalid_utf8(stop));
    }
    // Of stop strings that end together, the longest starts first.
    std::ranges::sort(matchers_, [](const auto& a, const auto& b) { return a.text.size() > b.text.size(); });
}

std::string TextStream::push(std::string_view bytes) {
    if (stopped()) return {};
    partial_character_ += bytes;
    std::string text;
    std::string_view rest = partial_character_;
    while (!rest.empty()) {
        const Utf8Character character = first_character(rest);
        if (character.state == Utf8Character::State::cut_short) break;
        append_utf8(text, character.code_point);
        rest.remove_prefix(character.size);
    }
    partial_character_.erase(0, partial_character_.size() - rest.size());
    return release(text);
}

std::string TextStream::finish() {
    if (stopped()) return {};
    const std::string text = release(replace_invalid_utf8(std::exchange(partial_character_, {})));
    for (StopMatcher& matcher : matchers_) matcher.matched = 0;
    return text + std::exchange(held_, {});
}

std::string TextStream::release(std::string_view text) {
    for (const char byte : text) {
        held_ += byte;
        for (StopMatcher& matcher : matchers_) {
            matcher.advance(byte);
            if (matcher.matched < matcher.text.size()) continue;
            stop_string_ = matcher.text;
            held_.resize(held_.size() - matcher.matched);
            return std::exchange(held_, {});
        }
    }
    size_t uncertain = 0;
    for (const StopMatcher& matcher : matchers_) uncertain = std::max(uncertain, matcher.matched);
    std::string certain = held_.substr(0, held_.size() - uncertain);
    held_.erase(0, certain.size());
    return certain;
}

}  // namespace skiff
