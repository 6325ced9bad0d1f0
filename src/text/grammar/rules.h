// A context-free grammar over bytes. GBNF, JSON Schemas and the styles of tool calls are all written as these rules.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/result.h"
#include "text/grammar/character_set.h"
#include "text/vocabulary.h"

namespace skiff::grammar {

// Unwinds the recursion of this folder. Its public functions catch it and return the error.
struct Refusal {
    Error error;
};

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
    throw Refusal{fail(format, std::forward<Args>(args)...)};
}

template <class Work>
auto catching_refusals(const Work& work) -> decltype(work()) {
    try {
        return work();
    } catch (const Refusal& refusal) {
        return refusal.error;
    }
}

using Rule = uint32_t;
using ByteSet = std::bitset<256>;

constexpr uint32_t unbounded = UINT32_MAX;

class Rules {
public:
    enum class Kind : uint8_t { bytes, token, other_token, sequence, choice, repeat, shuffle, both, except };

    struct Node {
        Kind kind;
        bool nullable = false;    // it matches the empty text; set by finish(), like the next two
        bool productive = false;  // it matches some text
        uint32_t rank = 0;        // above that of each rule that it may begin with
        uint32_t value = 0;       // the byte set, the token, the least repeats, or a bit for each required member
        uint32_t most = 0;        // repeats
        std::vector<Rule> parts;  // a shuffle has each member, and then that member behind the separator
    };

    static constexpr Rule empty = 0, nothing = 1;
    static constexpr size_t most_shuffled = 32;

    Rules();

    Rule bytes(const ByteSet& set);
    Rule one_of(std::string_view bytes);
    Rule text(std::string_view bytes);
    Rule characters(const CharacterSet& set);
    Rule token(Token token, bool negated);
    Rule sequence(std::vector<Rule> parts);
    Rule choice(std::vector<Rule> parts);
    Rule repeat(Rule part, uint32_t least = 0, uint32_t most = unbounded);
    Rule optional(Rule part) { return choice({empty, part}); }
    // One or more members in any order, none twice. No member matches the empty text.
    Rule shuffle(const std::vector<Rule>& members, uint32_t required, Rule separator);
    // What `first`, which does not match the empty text, matches and `second` does or does not. The two are followed
    // side by side, so a text that has begun may turn out to have no end.
    Rule both(Rule first, Rule second) { return add({.kind = Kind::both, .parts = {first, second}}); }
    Rule except(Rule first, Rule second) { return add({.kind = Kind::except, .parts = {first, second}}); }

    // For recursion: a rule that can be used before define() gives it a body. Errors call it by the name.
    Rule declare(std::string name = {});
    void define(Rule declared, Rule body) { nodes_[declared].parts = {body}; }

    // Control tokens that count as their spelling. Others match only token().
    std::vector<Token> markers;
    size_t schema_steps = 0;  // for the readers of all schemas that become these rules

    // Refuses left recursion, and a root that matches no text.
    void finish(Rule root);

    Rule root() const { return root_; }
    const Node& operator[](Rule rule) const { return nodes_[rule]; }
    const std::vector<ByteSet>& byte_sets() const { return byte_sets_; }

private:
    Rule add(Node node);
    void propagate(bool Node::* property);
    void rank_rules();

    std::vector<Node> nodes_;
    size_t size_ = 0;  // nodes and their parts
    std::vector<ByteSet> byte_sets_;
    std::unordered_map<ByteSet, Rule> byte_rules_;
    std::array<Rule, 256> single_bytes_ = {};
    std::map<CharacterSet, Rule> character_rules_;
    std::unordered_map<Rule, std::string> names_;
    Rule root_ = nothing;
};

// Where free text gives way to a rule.
struct Exit {
    std::string_view marker;
    Rule then = Rules::empty;
    bool only_at_start = false;  // after white space at most
};

// Any bytes through the first marker, and then its rule. If `may_end`, also any text without a marker.
Rule free_text(Rules& rules, const std::vector<Exit>& exits, bool may_end);

}  // namespace skiff::grammar
