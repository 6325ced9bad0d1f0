// A grammar's deterministic automaton, built as far as texts and tokens lead into it. A state is a set of stacks whose
// tops await a byte or a token.
#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "text/grammar/stacks.h"
#include "text/grammar/token_index.h"

namespace skiff::grammar {

using State = uint32_t;

// For one thread at a time. The rules and the index must outlive it. Its functions refuse when past their bounds.
class Automaton {
public:
    static constexpr State dead = 0;

    Automaton(const Rules& rules, const TokenIndex& index);

    State start() { return start_of(rules_.root()); }
    State after_token(State state, Token token);
    // It lasts as long as the automaton.
    const MaskWords& mask(State state);
    // The same state as one of another automaton of these rules.
    State adopt(const Automaton& other, State state);

    void renew_budget() { store_.renew_budget(); }
    size_t bytes_held() const;

private:
    class Expansion;

    struct StateData {
        Stacks stacks;
        const MaskWords* mask = nullptr;
    };

    struct PlainReach {
        size_t characters;        // every plain text of up to so many may follow
        bool no_further = false;  // and no longer one
    };

    static constexpr State unknown = UINT32_MAX;
    // Counts of repeats that stay as they are. They occur only in states that stand for others' masks.
    static constexpr uint32_t far_below_least = UINT32_MAX - 1, far_below_most = UINT32_MAX;

    bool accepts(State state) const { return store_.has_empty(states_[state].stacks); }
    std::span<const Branch> branches(State state) const { return store_.branches(states_[state].stacks); }
    State after_byte(State state, uint8_t byte) {
        const State next = transitions_[size_t{state} * class_count_ + classes_[byte]];
        return next != unknown ? next : find_transition(state, byte);
    }
    State after_bytes(State state, std::string_view bytes);
    State find_transition(State state, uint8_t byte);
    State start_of(Rule rule);
    State expand(Stacks stacks);
    State state_of(Stacks expanded);
    bool is_pair(Frame frame) const;

    State with_far_counts_merged(State state);
    PlainReach plain_reach(State state);
    void allow_by_search(State state, const TokenIndex::Slice& slice, MaskWords& mask);
    MaskWords find_mask(State state);

    const Rules& rules_;
    const TokenIndex& index_;
    std::array<uint8_t, 256> classes_ = {};  // no rule tells the bytes of a class apart
    size_t class_count_ = 1;
    std::vector<std::vector<std::vector<uint8_t>>> plain_patterns_;  // for each place, a byte of each class

    StackStore store_;
    std::vector<StateData> states_;
    std::vector<State> transitions_;
    std::unordered_map<Stacks, State> expansions_;
    StackStore::Translations merged_counts_;
    std::unordered_multimap<size_t, MaskWords> masks_;  // by hash
    std::vector<State> search_path_;
};

}  // namespace skiff::grammar
