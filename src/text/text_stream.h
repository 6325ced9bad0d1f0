#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace skiff {

// Turns the bytes of generated tokens into text to show. Every part returned is valid UTF-8 (bad bytes become
// U+FFFD), and the whole is the same wherever the tokens split it.
class TextStream {
public:
    // The text ends before the first stop string to be completed. Empty ones are ignored.
    explicit TextStream(const std::vector<std::string>& stop_strings = {});

    // The text that is now certain. Half a character, or what may begin a stop string, is held back.
    std::string push(std::string_view bytes);

    // What was held back, once generation has ended.
    std::string finish();

    // The stop string that ended the text. After it push() and finish() return nothing.
    const std::optional<std::string>& stop_string() const { return stop_string_; }
    bool stopped() const { return stop_string_.has_value(); }

private:
    // Knuth-Morris-Pratt search, so that a long stop string costs no more for each byte than a short one.
    struct StopMatcher {
        explicit StopMatcher(std::string stop);
        void advance(char byte);

        std::string text;
        std::vector<size_t> fallback;  // by matched length: its longest proper suffix that is also a prefix
        size_t matched = 0;
    };

    std::string release(std::string_view text);

    std::vector<StopMatcher> matchers_;
    std::string partial_character_;
    std::string held_;
    std::optional<std::string> stop_string_;
};

}  // namespace skiff
