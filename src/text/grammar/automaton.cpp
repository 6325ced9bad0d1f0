#include "text/grammar/automaton.h"

#include <algorithm>
#include <map>
#include <unordered_set>

namespace skiff::grammar {

// Opens the tops of stacks until each awaits input. Rules are opened in the order of their ranks, so each is opened
// once, above all the stacks that lead to it.
class Automaton::Expansion {
public:
    explicit Expansion(Automaton& automaton)
        : automaton_(automaton), rules_(automaton.rules_), store_(automaton.store_) {}

    Stacks run(Stacks stacks) {
        bool complete = false;
        std::unordered_set<Stacks> seen = {stacks};
        for (std::vector<Stacks> exposed = {stacks}; !exposed.empty();) {
            const Stacks set = exposed.back();
            exposed.pop_back();
            complete |= store_.has_empty(set);
            for (const auto& [top, below] : store_.branches(set)) {
                open(top, below);
                if (may_end(top) && seen.insert(below).second) exposed.push_back(below);
            }
        }
        while (!pending_.empty()) {
            auto next = pending_.extract(std::prev(pending_.end()));
            open({next.key().second}, store_.unite(std::move(next.mapped())));
        }
        return store_.make(std::move(awaiting_), complete);
    }

private:
    using Kind = Rules::Kind;

    bool may_end(Frame frame) {
        const Rules::Node& node = rules_[frame.rule];
        if (frame.progress == 0) return node.nullable;
        switch (node.kind) {
            case Kind::sequence:
                return std::all_of(node.parts.begin() + frame.progress, node.parts.end(),
                                   [&](Rule part) { return rules_[part].nullable; });
            case Kind::repeat:
                return node.nullable || (frame.progress >= node.value && frame.progress != far_below_least);
            case Kind::shuffle: return (node.value & ~frame.progress) == 0;
            default:
                return automaton_.accepts(frame.progress) &&
                       automaton_.accepts(frame.second) == (node.kind == Kind::both);
        }
    }

    void begin(Rule rule, Stacks below) {
        store_.spend(4);
        if (rules_[rule].productive) pending_[{rules_[rule].rank, rule}].push_back(below);
    }

    // Follows the ways in which the frame can take some input. A frame with nothing left is not pushed, so recursion
    // at the end of a rule takes no depth.
    void open(Frame frame, Stacks below) {
        const Rules::Node& node = rules_[frame.rule];
        const auto with_progress = [&](uint32_t progress) { return store_.push({frame.rule, progress}, below); };
        switch (node.kind) {
            case Kind::sequence:
                for (uint32_t i = frame.progress; i < node.parts.size(); ++i) {
                    begin(node.parts[i], i + 1 == node.parts.size() ? below : with_progress(i + 1));
                    if (!rules_[node.parts[i]].nullable) break;
                }
                break;
            case Kind::choice:
                for (const Rule part : node.parts) begin(part, below);
                break;
            case Kind::repeat: {
                if (frame.progress >= far_below_least) return begin(node.parts[0], with_progress(frame.progress));
                const uint32_t count = std::min(frame.progress + 1, node.most == unbounded ? node.value : node.most);
                begin(node.parts[0], count == node.most ? below : with_progress(count));
                break;
            }
            case Kind::shuffle:
                for (uint32_t i = 0; i < node.parts.size() / 2; ++i) {
                    if ((frame.progress >> i & 1) != 0) continue;
                    begin(node.parts[2 * i + (frame.progress != 0)], with_progress(frame.progress | 1U << i));
                }
                break;
            case Kind::both:
            case Kind::except: open_pair(frame, below); break;
            default: awaiting_.push_back({frame, below});
        }
    }

    void open_pair(Frame frame, Stacks below) {
        const Rules::Node& node = rules_[frame.rule];
        if (frame.progress == 0)
            frame = {frame.rule, automaton_.start_of(node.parts[0]), automaton_.start_of(node.parts[1])};
        const auto goes_on = [&](State state) { return !automaton_.branches(state).empty(); };
        if (goes_on(frame.progress) && (node.kind == Kind::except || goes_on(frame.second)))
            awaiting_.push_back({frame, below});
    }

    Automaton& automaton_;
    const Rules& rules_;
    StackStore& store_;
    std::map<std::pair<uint32_t, Rule>, std::vector<Stacks>> pending_;  // by rank
    std::vector<Branch> awaiting_;
};

Automaton::Automaton(const Rules& rules, const TokenIndex& index)
    : rules_(rules), index_(index), search_path_(index.longest_token + 1) {
    for (const ByteSet& set : rules.byte_sets()) {
        std::array<uint16_t, 512> refined = {};
        class_count_ = 0;
        for (size_t byte = 0; byte < 256; ++byte) {
            uint16_t& number = refined[2 * classes_[byte] + set[byte]];
            if (number == 0) number = ++class_count_;
            classes_[byte] = number - 1;
        }
    }
    for (const BytePattern& pattern : TokenIndex::plain_characters().utf8()) {
        auto& places = plain_patterns_.emplace_back();
        for (const CharacterRange range : pattern) {
            std::vector<uint8_t>& samples = places.emplace_back();
            ByteSet sampled;
            for (char32_t byte = range.first; byte <= range.last; ++byte) {
                if (!sampled[classes_[byte]]) samples.push_back(byte);
                sampled.set(classes_[byte]);
            }
        }
    }
    state_of(StackStore::none);
}

size_t Automaton::bytes_held() const {
    constexpr size_t map_entry = 32;
    return store_.bytes_held() + transitions_.size() * sizeof(State) +
           (expansions_.size() + merged_counts_.size()) * map_entry +
           masks_.size() * index_.slices[0].mask.size() * sizeof(uint32_t);
}

State Automaton::state_of(Stacks expanded) {
    const auto [known, is_new] = expansions_.try_emplace(expanded, states_.size());
    if (is_new) {
        states_.push_back({expanded});
        transitions_.resize(transitions_.size() + class_count_, unknown);
    }
    return known->second;
}

State Automaton::expand(Stacks stacks) {
    if (const auto known = expansions_.find(stacks); known != expansions_.end()) return known->second;
    store_.spend(class_count_ / 4);
    const State state = state_of(Expansion(*this).run(stacks));
    return expansions_[stacks] = state;
}

State Automaton::start_of(Rule rule) {
    return rules_[rule].productive ? expand(store_.push({rule}, StackStore::done)) : dead;
}

bool Automaton::is_pair(Frame frame) const {
    return rules_[frame.rule].kind == Rules::Kind::both || rules_[frame.rule].kind == Rules::Kind::except;
}

State Automaton::find_transition(State state, uint8_t byte) {
    std::vector<Stacks> left;
    store_.spend(1 + branches(state).size() / 4);
    for (const auto& [top, below] : branches(state)) {
        const Rules::Node& node = rules_[top.rule];
        if (node.kind == Rules::Kind::bytes && rules_.byte_sets()[node.value][byte]) left.push_back(below);
        if (!is_pair(top)) continue;
        if (const State first = after_byte(top.progress, byte); first != dead)
            left.push_back(store_.push({top.rule, first, after_byte(top.second, byte)}, below));
    }
    const State next = left.empty() ? dead : expand(store_.unite(std::move(left)));
    return transitions_[size_t{state} * class_count_ + classes_[byte]] = next;
}

State Automaton::after_bytes(State state, std::string_view bytes) {
    if (bytes.empty()) return dead;
    for (const char byte : bytes) state = after_byte(state, byte);
    return state;
}

State Automaton::after_token(State state, Token token) {
    const Tokenizer& tokenizer = index_.tokenizer;
    if (token < 0 || token >= tokenizer.size()) return dead;
    const bool ends = tokenizer.is_end_of_generation(token);
    if (ends && accepts(state)) return state;
    const bool is_marker = std::ranges::find(rules_.markers, token) != rules_.markers.end();
    const State by_bytes =
        ends ? dead
             : after_bytes(state, tokenizer.bytes(token, is_marker ? ControlTokens::shown : ControlTokens::hidden));
    std::vector<Stacks> left;
    for (const auto& [top, below] : branches(state)) {
        const Rules::Node& node = rules_[top.rule];
        const bool named = node.value == static_cast<uint32_t>(token);
        if ((node.kind == Rules::Kind::token && named) || (node.kind == Rules::Kind::other_token && !named && !ends))
            left.push_back(below);
    }
    if (left.empty()) return by_bytes;
    left.push_back(states_[by_bytes].stacks);
    return expand(store_.unite(std::move(left)));
}

State Automaton::adopt(const Automaton& other, State state) {
    const auto change = [&](Frame frame) {
        return is_pair(frame) ? Frame{frame.rule, adopt(other, frame.progress), adopt(other, frame.second)} : frame;
    };
    StackStore::Translations known;
    return state_of(store_.translate(other.store_, other.states_[state].stacks, change, known));
}

}  // namespace skiff::grammar
