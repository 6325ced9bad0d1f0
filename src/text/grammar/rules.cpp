#include "text/grammar/rules.h"

#include <algorithm>
#include <bit>

#include "base/strings.h"

namespace skiff::grammar {
namespace {

constexpr size_t largest_grammar = 2'000'000;
constexpr uint32_t never = UINT32_MAX;

// How many of the parts that count must match the empty text, or else any text, for the node to.
uint32_t parts_needed(const Rules::Node& node, bool for_empty_text) {
    using enum Rules::Kind;
    if (node.kind == sequence) return node.parts.size();
    if (node.kind == choice) return 1;
    if (node.kind == repeat) return node.value > 0 ? 1 : 0;
    if (for_empty_text) return never;
    if (node.kind == shuffle) return std::max(1, std::popcount(node.value));
    return node.kind == except ? 1 : node.parts.size();
}

bool part_counts(const Rules::Node& node, size_t index) {
    if (node.kind == Rules::Kind::except) return index == 0;
    if (node.kind != Rules::Kind::shuffle) return true;
    return index % 2 == 0 && (node.value == 0 || (node.value >> (index / 2) & 1) != 0);
}

}  // namespace

Rules::Rules() : nodes_{{.kind = Kind::sequence}, {.kind = Kind::choice}} {}

Rule Rules::add(Node node) {
    size_ += 1 + node.parts.size();
    if (size_ > largest_grammar) refuse("the grammar has more than {} parts", largest_grammar);
    nodes_.push_back(std::move(node));
    return nodes_.size() - 1;
}

Rule Rules::bytes(const ByteSet& set) {
    if (set.none()) return nothing;
    const auto [known, is_new] = byte_rules_.try_emplace(set);
    if (is_new) {
        known->second = add({.kind = Kind::bytes, .value = static_cast<uint32_t>(byte_sets_.size())});
        byte_sets_.push_back(set);
    }
    return known->second;
}

Rule Rules::one_of(std::string_view bytes) {
    ByteSet set;
    for (const char byte : bytes) set.set(static_cast<uint8_t>(byte));
    return this->bytes(set);
}

Rule Rules::text(std::string_view bytes) {
    std::vector<Rule> parts;
    for (const char& byte : bytes) {
        Rule& rule = single_bytes_[static_cast<uint8_t>(byte)];
        if (rule == empty) rule = one_of({&byte, 1});
        parts.push_back(rule);
    }
    return sequence(std::move(parts));
}

Rule Rules::characters(const CharacterSet& set) {
    if (const auto known = character_rules_.find(set); known != character_rules_.end()) return known->second;
    const auto set_of = [](CharacterRange range) {
        return ~ByteSet() >> (255 - range.last + range.first) << range.first;
    };
    ByteSet ascii;
    std::vector<Rule> spellings;
    for (const BytePattern& pattern : set.utf8()) {
        if (pattern.size() == 1) {
            ascii |= set_of(pattern[0]);
            continue;
        }
        std::vector<Rule> parts;
        for (const CharacterRange range : pattern) parts.push_back(bytes(set_of(range)));
        spellings.push_back(sequence(std::move(parts)));
    }
    spellings.push_back(bytes(ascii));
    return character_rules_[set] = choice(std::move(spellings));
}

Rule Rules::token(Token token, bool negated) {
    return add({.kind = negated ? Kind::other_token : Kind::token, .value = static_cast<uint32_t>(token)});
}

Rule Rules::sequence(std::vector<Rule> parts) {
    std::erase(parts, empty);
    if (parts.size() <= 1) return parts.empty() ? empty : parts[0];
    return add({.kind = Kind::sequence, .parts = std::move(parts)});
}

Rule Rules::choice(std::vector<Rule> parts) {
    std::erase(parts, nothing);
    if (parts.size() <= 1) return parts.empty() ? nothing : parts[0];
    return add({.kind = Kind::choice, .parts = std::move(parts)});
}

Rule Rules::repeat(Rule part, uint32_t least, uint32_t most) {
    if (least > most) return nothing;
    if (most == 0) return empty;
    return add({.kind = Kind::repeat, .value = least, .most = most, .parts = {part}});
}

Rule Rules::shuffle(const std::vector<Rule>& members, uint32_t required, Rule separator) {
    SKIFF_ASSERT(members.size() <= most_shuffled);
    std::vector<Rule> parts;
    for (const Rule member : members) parts.insert(parts.end(), {member, sequence({separator, member})});
    return add({.kind = Kind::shuffle, .value = required, .parts = std::move(parts)});
}

Rule Rules::declare(std::string name) {
    const Rule rule = add({.kind = Kind::choice});
    if (!name.empty()) names_[rule] = std::move(name);
    return rule;
}

void Rules::propagate(bool Node::* property) {
    std::vector<std::vector<Rule>> users(nodes_.size());
    std::vector<uint32_t> missing(nodes_.size());
    std::vector<Rule> found;
    for (Rule rule = 0; rule < nodes_.size(); ++rule) {
        const Node& node = nodes_[rule];
        missing[rule] = parts_needed(node, property == &Node::nullable);
        if (missing[rule] == 0) found.push_back(rule);
        for (size_t i = 0; i < node.parts.size(); ++i) {
            if (part_counts(node, i)) users[node.parts[i]].push_back(rule);
        }
    }
    while (!found.empty()) {
        const Rule rule = found.back();
        found.pop_back();
        nodes_[rule].*property = true;
        for (const Rule user : users[rule]) {
            if (missing[user] == 0) continue;
            if (--missing[user] == 0) found.push_back(user);
        }
    }
}

// Depth first along the parts that a rule may begin with.
void Rules::rank_rules() {
    constexpr uint32_t open = UINT32_MAX;
    uint32_t ranked = 0;
    std::vector<std::pair<Rule, size_t>> path;
    const auto enter = [&](Rule rule) {
        if (nodes_[rule].rank == open) {
            auto step = std::ranges::find(path, rule, &std::pair<Rule, size_t>::first);
            while (!names_.contains(step->first) && step + 1 != path.end()) ++step;
            refuse("the rule '{}' is left-recursive: it can begin with itself", printable(names_[step->first]));
        }
        if (nodes_[rule].rank != 0) return;
        nodes_[rule].rank = open;
        path.emplace_back(rule, 0);
    };
    for (Rule first = 0; first < nodes_.size(); ++first) {
        for (enter(first); !path.empty();) {
            Node& node = nodes_[path.back().first];
            const size_t next = path.back().second++;
            const bool hidden = node.kind == Kind::sequence && next > 0 && !nodes_[node.parts[next - 1]].nullable;
            if (next < node.parts.size() && !hidden) {
                enter(node.parts[next]);
            } else {
                node.rank = ++ranked;
                path.pop_back();
            }
        }
    }
}

void Rules::finish(Rule root) {
    root_ = root;
    propagate(&Node::nullable);
    propagate(&Node::productive);
    rank_rules();
    if (!nodes_[root].productive) refuse("no text can match the grammar or schema");
    byte_rules_ = {};
    character_rules_ = {};
    names_ = {};
}

// A rule for each state of Aho and Corasick's search: the longest end of the text that begins a marker.
Rule free_text(Rules& rules, const std::vector<Exit>& exits, bool may_end) {
    constexpr char16_t text_start = 256;
    std::vector<std::u16string> markers;
    std::map<std::u16string, Rule> states = {{u"", rules.declare()}};
    ByteSet notable;
    for (const Exit& exit : exits) {
        std::u16string& marker = markers.emplace_back(exit.only_at_start ? 1 : 0, text_start);
        for (const char byte : exit.marker) {
            if (!states.contains(marker)) states[marker] = rules.declare();
            marker += static_cast<uint8_t>(byte);
            notable.set(marker.back());
        }
    }
    const std::u16string start(1, text_start);
    const auto rule_after = [&](std::u16string seen, char16_t byte) {
        if (seen == start && std::u16string_view(u" \t\r\n").find(byte) != seen.npos) return states[start];
        seen += byte;
        for (size_t i = 0; i < markers.size(); ++i) {
            if (seen.ends_with(markers[i])) return exits[i].then;
        }
        while (!states.contains(seen)) seen.erase(0, 1);
        return states[seen];
    };
    for (const auto& [seen, rule] : states) {
        std::map<Rule, ByteSet> targets;
        for (char16_t byte = 0; byte < 256; ++byte)
            targets[notable[byte] || seen == start ? rule_after(seen, byte) : states[u""]].set(byte);
        std::vector<Rule> ways = {may_end ? Rules::empty : Rules::nothing};
        for (const auto& [target, bytes] : targets) ways.push_back(rules.sequence({rules.bytes(bytes), target}));
        rules.define(rule, rules.choice(std::move(ways)));
    }
    return states.contains(start) ? states[start] : states[u""];
}

}  // namespace skiff::grammar
