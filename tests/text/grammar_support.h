#pragma once

#include <random>
#include <set>

#include "support/test_support.h"
#include "text/grammar/grammar.h"

namespace skiff::test {

constexpr Token end_of_text = 256, first_control = 257;

// A token for each byte, the end, the control tokens, and then the pieces.
inline Tokenizer tokenizer_with(const std::vector<std::string>& controls, const std::set<std::string>& pieces = {}) {
    Vocabulary vocabulary = {.kind = VocabularyKind::sentencepiece, .eos = end_of_text};
    for (int byte = 0; byte < 256; byte++) vocabulary.pieces.push_back(fmt::format("<0x{:02X}>", byte));
    vocabulary.types.assign(256, TokenType::byte);
    vocabulary.pieces.emplace_back("</s>");
    vocabulary.pieces.insert(vocabulary.pieces.end(), controls.begin(), controls.end());
    vocabulary.types.resize(vocabulary.pieces.size(), TokenType::control);
    vocabulary.pieces.insert(vocabulary.pieces.end(), pieces.begin(), pieces.end());
    vocabulary.types.resize(vocabulary.pieces.size(), TokenType::normal);
    return must(Tokenizer::create(std::move(vocabulary)));
}

inline Status accept_bytes(Constraint& constraint, std::string_view text) {
    for (size_t i = 0; i < text.size(); ++i) {
        if (const Status status = constraint.accept(static_cast<uint8_t>(text[i])); !status)
            return status.error().within(text.substr(i, 30));
    }
    return {};
}

inline testing::AssertionResult matches(const std::shared_ptr<const Grammar>& grammar, std::string_view text) {
    Constraint constraint(grammar);
    if (const Status status = accept_bytes(constraint, text); !status)
        return testing::AssertionFailure() << text << " fails at " << status.error().message;
    if (!must(constraint.allowed()).allows(end_of_text))
        return testing::AssertionFailure() << text << " is not complete";
    return testing::AssertionSuccess() << text << " matches";
}

inline Token random_allowed(const TokenMask& mask, const Tokenizer& tokenizer, std::mt19937& random) {
    std::vector<Token> allowed;
    for (Token token = 0; token < tokenizer.size(); ++token) {
        if (mask.allows(token)) allowed.push_back(token);
    }
    if (allowed.empty()) throw std::runtime_error("the grammar has a dead end");
    return allowed[random() % allowed.size()];
}

}  // namespace skiff::test
