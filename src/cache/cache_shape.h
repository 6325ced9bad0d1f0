// The sizes of a cache, and the arithmetic of its groups.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/numeric.h"

namespace skiff {

struct GroupShape {
    int64_t window = 0;  // 0: it holds all entries
    int64_t tokens_per_entry = 1;
    int64_t entries_per_page = 1;
    int64_t pages = 0;

    int64_t entries(int64_t length) const { return length / tokens_per_entry; }
    // A sequence needs the pages from the first to before the end, to go on from `length`.
    int64_t first_page(int64_t length) const {
        return window == 0 ? 0 : entries(std::max<int64_t>(0, length - window + 1)) / entries_per_page;
    }
    int64_t end_page(int64_t length) const { return ceil_div(entries(length), entries_per_page); }
    // The most pages that a run of tokens can touch.
    int64_t pages_spanning(int64_t tokens) const { return ceil_div(tokens, tokens_per_entry * entries_per_page) + 1; }
};

struct CacheShape {
    std::vector<GroupShape> groups;  // the first has an entry for every token, and no window
    int64_t slots = 0;               // 0 without recurrent state
    int64_t snapshots = 0;
    int64_t step_tokens = 1;  // the most of one sequence in a step
    int64_t margin = 0;       // the tokens that windows keep beyond their need, so that a short rollback always works

    // Of a windowed group: the most pages that a sequence holds between steps, and the most that a reservation adds.
    int64_t held_pages(const GroupShape& group) const { return group.pages_spanning(group.window + margin); }
    int64_t ring_pages(const GroupShape& group) const {
        return group.pages_spanning(group.window + std::max(margin, step_tokens));
    }
};

// Slots below this belong to no sequence. They carry the state between the steps of one long reservation.
constexpr int32_t carry_slots = 2;

}  // namespace skiff
