// Sets of a pushdown parser's stacks. Equal sets have equal numbers, and stacks with the same top share it, so an
// ambiguous grammar does not multiply them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "text/grammar/rules.h"

namespace skiff::grammar {

using Stacks = uint32_t;

// What is left to match of a rule.
struct Frame {
    Rule rule = 0;
    uint32_t progress = 0;  // parts or repeats done, a bit for each shuffled member done, or the first side's state
    uint32_t second = 0;    // the second side's state
    auto operator<=>(const Frame&) const = default;
};

struct Branch {
    Frame top;
    Stacks below = 0;
    auto operator<=>(const Branch&) const = default;
};

class StackStore {
public:
    static constexpr Stacks none = 0, done = 1;  // no stack, and only the empty one

    StackStore();

    // The span stays valid as the store grows.
    std::span<const Branch> branches(Stacks stacks) const { return sets_[stacks].branches; }
    bool has_empty(Stacks stacks) const { return sets_[stacks].has_empty; }

    Stacks make(std::vector<Branch> branches, bool has_empty);
    Stacks push(Frame top, Stacks below) { return make({{top, below}}, false); }
    Stacks unite(std::vector<Stacks> sets);

    // Stacks of `source`, which may be this store, with each frame changed. `known` remembers results between calls.
    using Translations = std::unordered_map<Stacks, Stacks>;
    Stacks translate(const StackStore& source, Stacks stacks, const std::function<Frame(Frame)>& change,
                     Translations& known);

    // Refuses once too much has been spent since the last renew_budget().
    void spend(size_t work);
    void renew_budget() { spent_ = 0; }
    size_t bytes_held() const { return bytes_held_; }

private:
    struct Set {
        std::vector<Branch> branches;  // in order, each top once
        bool has_empty = false;
        uint32_t depth = 0;
    };

    std::vector<Set> sets_;
    std::unordered_multimap<size_t, Stacks> by_hash_;
    std::map<std::vector<Stacks>, Stacks> unions_;
    size_t spent_ = 0;
    size_t bytes_held_ = 0;
};

}  // namespace skiff::grammar
