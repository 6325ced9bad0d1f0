#pragma once

#include <string>

namespace skiff {

// A part of a prompt. Only trusted text, such as a chat template's own, may spell control tokens.
struct TextSegment {
    std::string text;
    bool trusted = false;

    bool operator==(const TextSegment&) const = default;
};

}  // namespace skiff
