#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/vocabulary.h"

namespace skiff {

struct ByteRange {
    size_t begin = 0;
    size_t end = 0;
};

// Finds the tokens that are matched whole, before any merging: control, unknown and user-defined ones.
class SpecialTokens {
public:
    struct Match {
        ByteRange range;  // with the white space that the token swallows
        Token token = 0;
    };

    // `vocabulary` has a type for each piece.
    explicit SpecialTokens(const Vocabulary& vocabulary);

    // Leftmost first, and then longest. Only a user-defined token may lie outside `trusted`, which is in order.
    std::vector<Match> find_all(std::string_view text, std::span<const ByteRange> trusted) const;

private:
    struct Node {
        std::optional<Token> token;
        bool needs_trust = false;
        bool strips_left = false;
        bool strips_right = false;
    };

    static uint64_t edge(size_t node, char byte) { return (node << 8) | static_cast<uint8_t>(byte); }
    Node& insert(std::string_view piece);
    std::pair<const Node*, size_t> longest_match(std::string_view text, size_t trusted_length) const;

    // A trie, with node 0 as its root.
    std::vector<Node> nodes_;
    std::unordered_map<uint64_t, size_t> children_;
    std::bitset<256> first_bytes_;
};

// Gives the control type to the markers that files often mistype, and returns the tokens that end generation,
// in order.
std::vector<Token> settle_end_tokens(Vocabulary& vocabulary);

}  // namespace skiff
