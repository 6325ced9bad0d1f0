// The automaton's search for the tokens that a state allows.
#include <algorithm>

#include "text/grammar/automaton.h"

namespace skiff::grammar {

const MaskWords& Automaton::mask(State state) {
    if (states_[state].mask) return *states_[state].mask;
    const State merged = with_far_counts_merged(state);
    if (!states_[merged].mask) {
        MaskWords found = find_mask(merged);
        const size_t hash = std::hash<std::string_view>()(
            {reinterpret_cast<const char*>(found.data()), found.size() * sizeof(uint32_t)});
        auto [known, end] = masks_.equal_range(hash);
        while (known != end && known->second != found) ++known;
        states_[merged].mask = &(known != end ? known : masks_.emplace(hash, std::move(found)))->second;
    }
    return *(states_[state].mask = states_[merged].mask);
}

// No token can tell counts of repeats apart that are further from a bound than it is long. So a string of at most
// 65,536 characters needs one mask until near its end.
State Automaton::with_far_counts_merged(State state) {
    const auto change = [this](Frame frame) -> Frame {
        if (is_pair(frame))
            return {frame.rule, with_far_counts_merged(frame.progress), with_far_counts_merged(frame.second)};
        const Rules::Node& node = rules_[frame.rule];
        if (node.kind != Rules::Kind::repeat) return frame;
        const uint64_t reach = uint64_t{frame.progress} + index_.longest_token + 1;
        if (reach < node.value) return {frame.rule, far_below_least};
        const bool is_far = frame.progress >= node.value && reach < node.most && node.most != unbounded;
        return is_far ? Frame{frame.rule, far_below_most} : frame;
    };
    return state_of(store_.translate(store_, states_[state].stacks, change, merged_counts_));
}

Automaton::PlainReach Automaton::plain_reach(State state) {
    constexpr size_t most_states = 64;
    std::vector<State> frontier = {state}, reached, from, to;
    const auto add = [](std::vector<State>& states, State next) {
        if (std::ranges::find(states, next) == states.end()) states.push_back(next);
    };
    for (size_t length = 0; length < TokenIndex::longest_plain; ++length) {
        reached.clear();
        for (const auto& places : plain_patterns_) {
            from = frontier;
            for (const std::vector<uint8_t>& bytes : places) {
                to.clear();
                for (const State source : from) {
                    for (const uint8_t byte : bytes) add(to, after_byte(source, byte));
                }
                if (to.size() > most_states) return {length};
                from.swap(to);
            }
            for (const State next : from) add(reached, next);
        }
        if (std::ranges::find(reached, dead) != reached.end()) return {length, reached.size() == 1};
        if (reached == frontier) break;
        frontier.swap(reached);
    }
    return {TokenIndex::longest_plain};
}

void Automaton::allow_by_search(State state, const TokenIndex::Slice& slice, MaskWords& mask) {
    State* const path = search_path_.data();
    path[0] = state;
    const TokenIndex::Node* const trie = slice.trie.data();
    for (size_t i = 0, end = slice.trie.size() - 1; i < end;) {
        const TokenIndex::Node& node = trie[i];
        const State next = after_byte(path[node.depth], node.byte);
        if (next == dead) {
            i = node.after;
            continue;
        }
        path[node.depth + 1] = next;
        ++i;
        for (uint32_t place = node.first_token; place < trie[i].first_token; ++place) allow(mask, slice.tokens[place]);
    }
}

MaskWords Automaton::find_mask(State state) {
    const Tokenizer& tokenizer = index_.tokenizer;
    MaskWords mask(index_.slices[0].mask.size());
    const PlainReach plain = plain_reach(state);
    for (const TokenIndex::Slice& slice : index_.slices) {
        if (slice.most_characters <= plain.characters)
            std::ranges::transform(mask, slice.mask, mask.begin(), std::bit_or());
        else if (!plain.no_further || slice.least_characters <= plain.characters)
            allow_by_search(state, slice, mask);
    }

    const auto try_token = [&](Token token) {
        if (after_token(state, token) != dead) allow(mask, token);
    };
    for (const Token token : rules_.markers) try_token(token);
    for (const Token token : tokenizer.end_of_generation_tokens()) try_token(token);
    for (const Branch& branch : branches(state)) {
        const Rules::Node& node = rules_[branch.top.rule];
        const auto named = static_cast<Token>(node.value);
        if (node.kind == Rules::Kind::token) allow(mask, named);
        if (node.kind != Rules::Kind::other_token) continue;
        store_.spend(mask.size());
        for (Token token = 0; token < tokenizer.size(); ++token) {
            if (token != named && !tokenizer.is_end_of_generation(token)) allow(mask, token);
        }
    }
    return mask;
}

}  // namespace skiff::grammar
