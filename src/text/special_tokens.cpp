#include "text/special_tokens.h"

#include <algorithm>
#include <array>

#include "text/unicode.h"

namespace skiff {
namespace {

// A chat model's file often declares only the end of a document, though its answers end with one of these.
constexpr auto turn_endings = std::to_array<std::string_view>({"<|im_end|>",
                                                               "<|eot_id|>",
                                                               "<|eom_id|>",
                                                               "<|eot|>",
                                                               "<|eom|>",
                                                               "<|end|>",
                                                               "<|return|>",
                                                               "<|call|>",
                                                               "<|endoftext|>",
                                                               "<|end_of_text|>",
                                                               "<|END_OF_TURN_TOKEN|>",
                                                               "<|EOT|>",
                                                               "<end_of_turn>",
                                                               "<end_of_utterance>",
                                                               "<turn|>",
                                                               "<|tool_response>",
                                                               "<eos>",
                                                               "<EOT>",
                                                               "[EOT]",
                                                               "[EOS]",
                                                               "<｜end▁of▁sentence｜>"});

bool is_bracketed(std::string_view piece) { return piece.size() > 2 && piece.front() == '<' && piece.back() == '>'; }

}  // namespace

SpecialTokens::SpecialTokens(const Vocabulary& vocabulary) : nodes_(1) {
    for (size_t token = 0; token < vocabulary.pieces.size(); ++token) {
        const TokenType type = vocabulary.types[token];
        const bool needs_trust = type == TokenType::control || type == TokenType::unknown;
        if ((!needs_trust && type != TokenType::user_defined) || vocabulary.pieces[token].empty()) continue;
        Node& node = insert(vocabulary.pieces[token]);
        if (!node.token) node = {static_cast<Token>(token), needs_trust};
    }
    for (const StrippingToken& stripping : vocabulary.stripping_tokens) {
        if (vocabulary.pieces[stripping.token].empty()) continue;
        Node& node = insert(vocabulary.pieces[stripping.token]);
        node.strips_left = stripping.left;
        node.strips_right = stripping.right;
    }
}

SpecialTokens::Node& SpecialTokens::insert(std::string_view piece) {
    first_bytes_.set(static_cast<uint8_t>(piece[0]));
    size_t node = 0;
    for (const char byte : piece) {
        node = children_.try_emplace(edge(node, byte), nodes_.size()).first->second;
        if (node == nodes_.size()) nodes_.emplace_back();
    }
    return nodes_[node];
}

std::pair<const SpecialTokens::Node*, size_t> SpecialTokens::longest_match(std::string_view text,
                                                                           size_t trusted_length) const {
    std::pair<const Node*, size_t> best;
    size_t index = 0;
    for (size_t length = 1; length <= text.size(); ++length) {
        const auto child = children_.find(edge(index, text[length - 1]));
        if (child == children_.end()) break;
        index = child->second;
        const Node& node = nodes_[index];
        if (node.token && (!node.needs_trust || length <= trusted_length)) best = {&node, length};
    }
    return best;
}

std::vector<SpecialTokens::Match> SpecialTokens::find_all(std::string_view text,
                                                          std::span<const ByteRange> trusted) const {
    std::vector<Match> matches;
    size_t done = 0;
    for (size_t offset = 0; offset < text.size(); offset = std::max(offset + 1, done)) {
        if (!first_bytes_[static_cast<uint8_t>(text[offset])]) continue;
        while (!trusted.empty() && trusted.front().end <= offset) trusted = trusted.subspan(1);
        const bool in_trusted = !trusted.empty() && trusted.front().begin <= offset;
        const auto [node, length] = longest_match(text.substr(offset), in_trusted ? trusted.front().end - offset : 0);
        if (!node) continue;

        ByteRange range{offset, offset + length};
        if (node->strips_left) range.begin -= trailing_white_space(text.substr(done, offset - done));
        if (node->strips_right) range.end += leading_white_space(text.substr(range.end));
        matches.push_back({range, *node->token});
        done = range.end;
    }
    return matches;
}

std::vector<Token> settle_end_tokens(Vocabulary& vocabulary) {
    const std::vector<std::string>& pieces = vocabulary.pieces;
    const auto make_control = [&](Token token) {
        TokenType& type = vocabulary.types[token];
        if (type == TokenType::user_defined || (type == TokenType::normal && is_bracketed(pieces[token]))) {
            type = TokenType::control;
        }
    };
    std::vector<Token> ends = vocabulary.other_end_tokens;
    if (vocabulary.eos) ends.push_back(*vocabulary.eos);
    for (const Token token : ends) make_control(token);
    if (vocabulary.bos) make_control(*vocabulary.bos);

    // Where <|return|> ends the answer, <|end|> only parts the messages within it.
    const bool has_return = std::ranges::find(pieces, "<|return|>") != pieces.end();
    for (Token token = 0; token < static_cast<Token>(pieces.size()); ++token) {
        const std::string& piece = pieces[token];
        if (!piece.starts_with('<') && !piece.starts_with('[')) continue;
        const bool ends_turn = std::ranges::find(turn_endings, piece) != turn_endings.end();
        // In BPE a normal piece was learned from text, whatever it looks like.
        const bool learned =
            vocabulary.kind != VocabularyKind::sentencepiece && vocabulary.types[token] == TokenType::normal;
        if (ends_turn && !learned) make_control(token);
        // "</s>" is also an HTML tag, so it counts only where the file calls it a control token.
        if (vocabulary.types[token] != TokenType::control || (has_return && piece == "<|end|>")) continue;
        if (ends_turn || piece == "</s>") ends.push_back(token);
    }
    std::ranges::sort(ends);
    ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
    return ends;
}

}  // namespace skiff
