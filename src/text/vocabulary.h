// Everything that defines a tokenizer, as plain data. GGUF metadata and tokenizer.json both reduce to it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/result.h"

namespace skiff {

using Token = int32_t;

enum class VocabularyKind {
    sentencepiece,   // joins characters by the score of the joined piece; U+2581 spells a space
    character_bpe,   // the same spelling, joined by a list of merges: how tokenizer.json stores SentencePiece
    byte_level_bpe,  // joins bytes by a list of merges; pieces spell each byte as one printable character
    word_piece,      // takes the longest piece first; U+2581 marks those that begin a word
    numbers,         // takes no text, for a model that has no tokenizer
};

inline Error no_tokenizer_error() { return fail("the model has no tokenizer, so it cannot take text"); }

// The numbers are GGUF's.
enum class TokenType : uint8_t {
    normal = 1,
    unknown = 2,
    control = 3,       // found whole, but only in trusted text
    user_defined = 4,  // found whole in any text
    unused = 5,
    byte = 6,  // "<0x0A>"
};

// One pass of a pre-tokenizer: a regular expression, and what becomes of the text that it matches.
struct SplitRule {
    enum class Match { isolated, removed, joins_previous, joins_next, contiguous };

    std::string pattern;
    Match match = Match::isolated;
    bool invert = false;  // `match` applies to the text between the matches instead
    // It sees each byte as the character that byte-level BPE spells it with, and so may cut inside a character.
    bool sees_spelling = false;
};

// Cuts text into words, which no token crosses.
struct PreTokenizer {
    std::vector<SplitRule> rules;
    bool ignore_merges = false;     // a word that is a piece becomes that token without merging
    bool usually_adds_bos = false;  // for files that name a pre-tokenizer and do not say
};

// The pre-tokenizer that GGUF's `tokenizer.ggml.pre` calls `name`.
Result<PreTokenizer> named_pre_tokenizer(std::string_view name);

// Where a space is put before text. A run is the text between control and user-defined tokens.
enum class SpacePrefix {
    none,
    every_run,
    every_run_if_missing,
    first_run_if_missing,
};

// A control or user-defined token that swallows the white space beside it.
struct StrippingToken {
    Token token = 0;
    bool left = false;
    bool right = false;
};

// How WordPiece prepares text. The defaults are those of uncased BERT.
struct WordPieceRules {
    bool clean = true;  // drops control characters
    bool split_ideographs = true;
    bool strip_accents = true;
    bool lowercase = true;
    size_t longest_word = 100;  // in characters; a longer one is unknown
};

using PiecePair = std::pair<std::string, std::string>;

// A merge that is written "left right".
Result<PiecePair> parse_merge(std::string_view text);

struct Vocabulary {
    VocabularyKind kind = VocabularyKind::byte_level_bpe;
    std::vector<std::string> pieces;  // by token
    std::vector<float> scores;        // by token, or empty
    std::vector<TokenType> types;     // by token, or empty when all are normal
    std::vector<PiecePair> merges;    // the first applies first

    bool normalize_nfc = false;
    SpacePrefix space_prefix = SpacePrefix::none;
    PreTokenizer pre_tokenizer;
    WordPieceRules word_piece;
    std::vector<StrippingToken> stripping_tokens;
    bool fuse_unknown = false;  // a run of unknown characters becomes one token

    std::optional<Token> bos;
    std::optional<Token> eos;
    std::optional<Token> unknown;
    std::vector<Token> other_end_tokens;   // end of turn, end of message and the like
    std::vector<Token> suppressed_tokens;  // never to be generated
    bool add_bos = false;
    bool add_eos = false;
    std::vector<Token> pair_separator;  // between two texts that a model takes together
};

}  // namespace skiff
