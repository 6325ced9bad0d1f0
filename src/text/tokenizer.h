#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "text/segments.h"
#include "text/vocabulary.h"

namespace skiff {

struct EncodeOptions {
    bool add_special = true;     // add BOS and EOS where the vocabulary asks for them
    bool parse_special = false;  // control tokens spelled in the text become those tokens
};

struct JoinedTexts {
    std::vector<Token> tokens;
    std::optional<int64_t> second_text;  // where it begins, after the separator
};

enum class ControlTokens { hidden, shown };

// Text to tokens and back. Immutable, cheap to copy, and safe to use from many threads.
class Tokenizer {
public:
    static Result<Tokenizer> create(Vocabulary vocabulary);

    // Bytes that are not UTF-8 become byte tokens; without such tokens they are an error.
    Result<std::vector<Token>> encode(std::string_view text, EncodeOptions options = {}) const;

    // Encodes the segments as one text, in which a control token counts only if all its bytes are trusted.
    // `add_special` adds no second BOS to a text that starts with one, and no EOS: a prompt is to be continued.
    Result<std::vector<Token>> encode_segments(std::span<const TextSegment> segments, bool add_special) const;

    // Texts that a classifier takes together, such as a query and a document, with the vocabulary's separator.
    Result<JoinedTexts> encode_joined(std::span<const std::string_view> texts, bool parse_special) const;

    // The bytes that a token stands for, which may be part of a character. Models often have more logits than
    // pieces, so a token outside the vocabulary has no bytes.
    std::string_view bytes(Token token, ControlTokens control = ControlTokens::hidden) const;

    // The bytes of all the tokens, less the space that encode() puts at the start of a text.
    std::string decode(std::span<const Token> tokens, ControlTokens control = ControlTokens::hidden) const;

    bool is_end_of_generation(Token token) const;
    std::span<const Token> end_of_generation_tokens() const;
    // Those that the model's makers ban from its answers.
    std::span<const Token> suppressed_tokens() const;

    int32_t size() const;
    std::optional<Token> bos() const;
    std::optional<Token> eos() const;
    std::string_view bos_text() const;  // empty without the token
    std::string_view eos_text() const;

private:
    struct Tables;
    explicit Tokenizer(std::shared_ptr<const Tables> tables) : tables_(std::move(tables)) {}

    std::shared_ptr<const Tables> tables_;
};

}  // namespace skiff
