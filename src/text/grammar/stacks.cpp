#include "text/grammar/stacks.h"

#include <algorithm>

namespace skiff::grammar {
namespace {

constexpr uint32_t deepest_stack = 1024;
constexpr size_t most_work = 4'000'000;
constexpr size_t entry_overhead = 96;  // about what the containers take for each set or union

}  // namespace

StackStore::StackStore() : sets_{{}, {.has_empty = true}} {}

void StackStore::spend(size_t work) {
    spent_ += work;
    if (spent_ > most_work) refuse("the grammar is too ambiguous: one token takes more than {} steps", most_work);
}

Stacks StackStore::make(std::vector<Branch> branches, bool has_empty) {
    if (branches.empty()) return has_empty ? done : none;
    spend(8 + branches.size());
    std::sort(branches.begin(), branches.end());
    Set set = {.has_empty = has_empty};
    for (auto branch = branches.begin(); branch != branches.end();) {
        const Frame top = branch->top;
        std::vector<Stacks> below;
        for (; branch != branches.end() && branch->top == top; ++branch) below.push_back(branch->below);
        set.branches.push_back({top, unite(std::move(below))});
        set.depth = std::max(set.depth, sets_[set.branches.back().below].depth + 1);
    }
    if (set.depth > deepest_stack) refuse("the text is nested more than {} rules deep in its grammar", deepest_stack);

    const std::string_view bytes(reinterpret_cast<const char*>(set.branches.data()),
                                 set.branches.size() * sizeof(Branch));
    const size_t hash = std::hash<std::string_view>()(bytes);
    for (auto [known, end] = by_hash_.equal_range(hash); known != end; ++known) {
        const Set& other = sets_[known->second];
        if (other.has_empty == has_empty && other.branches == set.branches) return known->second;
    }
    bytes_held_ += entry_overhead + bytes.size();
    sets_.push_back(std::move(set));
    return by_hash_.emplace(hash, sets_.size() - 1)->second;
}

Stacks StackStore::unite(std::vector<Stacks> sets) {
    std::sort(sets.begin(), sets.end());
    sets.erase(std::unique(sets.begin(), sets.end()), sets.end());
    if (sets.size() <= 1) return sets.empty() ? none : sets[0];
    if (const auto known = unions_.find(sets); known != unions_.end()) return known->second;
    std::vector<Branch> all;
    bool any_empty = false;
    for (const Stacks stacks : sets) {
        spend(branches(stacks).size());
        all.insert(all.end(), branches(stacks).begin(), branches(stacks).end());
        any_empty |= has_empty(stacks);
    }
    const Stacks united = make(std::move(all), any_empty);
    bytes_held_ += entry_overhead + sets.size() * sizeof(Stacks);
    return unions_[std::move(sets)] = united;
}

Stacks StackStore::translate(const StackStore& source, Stacks stacks, const std::function<Frame(Frame)>& change,
                             Translations& known) {
    if (const auto found = known.find(stacks); found != known.end()) return found->second;
    std::vector<Branch> changed;
    for (const Branch& branch : source.branches(stacks))
        changed.push_back({change(branch.top), translate(source, branch.below, change, known)});
    const Stacks result = make(std::move(changed), source.has_empty(stacks));
    return known[stacks] = result;
}

}  // namespace skiff::grammar
