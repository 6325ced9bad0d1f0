// Looks into a text whose end may be yet to come. Each answer is one that no later text can change, or else "wait".
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "text/reply/style.h"

namespace skiff {

enum class Found { yes, no, wait };

// What does not give `yes` takes nothing.
struct ReplyCursor {
    std::string_view rest;
    bool is_whole = false;

    std::string_view take(size_t size);
    std::string_view take_white_space();

    Found take_exactly(std::string_view text);
    // White space is free, except that a line break at the glue's end is taken only once.
    Found take_glue(Glue glue);
    Found take_any_glue(std::span<const Glue> glues);
    Found take_word(std::string_view stops, std::string_view& word);

    struct Search {
        std::string_view text;         // taken: all that is surely before any marker
        std::optional<size_t> marker;  // which one comes next; it is not taken
    };
    Search take_until(std::span<const std::string_view> markers);

private:
    Found at_end() const { return is_whole ? Found::no : Found::wait; }
};

}  // namespace skiff
