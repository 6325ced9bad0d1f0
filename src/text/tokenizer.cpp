#include "text/tokenizer.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/special_tokens.h"
#include "text/unicode.h"
#include "text/word_encoder.h"
#include "text/word_piece.h"
#include "text/word_splitter.h"

namespace skiff {
namespace {

// Keeps offsets within 31 bits, even after normalization has tripled the text.
constexpr size_t longest_text = size_t{512} << 20;

Status check_pieces(const Vocabulary& vocabulary) {
    const size_t size = vocabulary.pieces.size();
    if (size == 0) return fail("the vocabulary is empty");
    if (!vocabulary.scores.empty() && vocabulary.scores.size() != size) {
        return fail("the vocabulary has {} tokens but {} scores", size, vocabulary.scores.size());
    }
    if (vocabulary.types.size() != size) {
        return fail("the vocabulary has {} tokens but {} token types", size, vocabulary.types.size());
    }
    for (size_t token = 0; token < size; ++token) {
        if (!vocabulary.scores.empty() && std::isnan(vocabulary.scores[token])) {
            return fail("the score of token {} is not a number", token);
        }
        if (vocabulary.types[token] == TokenType::byte && !byte_of_piece(vocabulary.pieces[token])) {
            return fail("token {} is typed as a byte, but is not spelled like <0x0A>", token);
        }
    }
    return {};
}

Status check_roles(const Vocabulary& vocabulary) {
    const auto check = [&](std::string_view role, std::optional<Token> token) -> Status {
        if (!token || (*token >= 0 && *token < std::ssize(vocabulary.pieces))) return {};
        return fail("the {} token is {}, outside the vocabulary of {} tokens", role, *token, vocabulary.pieces.size());
    };
    SKIFF_TRY(check("BOS", vocabulary.bos));
    SKIFF_TRY(check("EOS", vocabulary.eos));
    SKIFF_TRY(check("unknown", vocabulary.unknown));
    for (const Token token : vocabulary.other_end_tokens) SKIFF_TRY(check("end-of-turn", token));
    for (const Token token : vocabulary.suppressed_tokens) SKIFF_TRY(check("suppressed", token));
    for (const Token token : vocabulary.pair_separator) SKIFF_TRY(check("separator", token));
    for (const StrippingToken& stripping : vocabulary.stripping_tokens) SKIFF_TRY(check("added", stripping.token));
    if (vocabulary.add_bos && !vocabulary.bos) return fail("the tokenizer is to add a BOS token, but names none");
    if (vocabulary.add_eos && !vocabulary.eos) return fail("the tokenizer is to add an EOS token, but names none");
    return {};
}

std::string with_space_marks(std::string_view text) {
    std::string result;
    for (const char byte : text) {
        if (byte == ' ') {
            result += space_mark;
        } else {
            result += byte;
        }
    }
    return result;
}

}  // namespace

struct Tokenizer::Tables {
    WordEncoder encoder;
    WordSplitter splitter;
    std::optional<WordPieceEncoder> word_piece;  // in place of both
    SpecialTokens special_tokens;
    std::vector<Token> end_tokens;
    std::vector<Token> suppressed_tokens;
    bool takes_text;
    bool marks_spaces;
    bool normalize_nfc;
    SpacePrefix space_prefix;
    std::optional<Token> bos;
    std::optional<Token> eos;
    bool add_bos;
    bool add_eos;
    std::vector<Token> pair_separator;

    bool needs_space_before(std::string_view run, bool starts_text) const {
        const bool missing = !run.starts_with(' ') && !(marks_spaces && run.starts_with(space_mark));
        switch (space_prefix) {
            case SpacePrefix::every_run: return true;
            case SpacePrefix::every_run_if_missing: return missing;
            case SpacePrefix::first_run_if_missing: return missing && starts_text;
            default: return false;
        }
    }

    Status encode_run(std::string_view run, bool starts_text, WordEncoder::Output& output) const {
        if (run.empty()) return {};
        std::string text = normalize_nfc ? to_nfc(run) : std::string(run);
        if (word_piece) return word_piece->encode(text, encoder.pieces(), output.tokens);
        if (needs_space_before(text, starts_text)) text.insert(0, 1, ' ');
        if (marks_spaces) text = with_space_marks(text);
        SKIFF_ASSIGN(const auto words, splitter.split(text));
        for (const std::string_view word : words) SKIFF_TRY(encoder.encode(word, output));
        return {};
    }

    Result<std::vector<Token>> encode(std::string_view text, std::span<const ByteRange> trusted) const {
        if (!takes_text && !text.empty()) return no_tokenizer_error();
        if (text.size() > longest_text) {
            return fail("the text has {}, and at most {} can be tokenized", format_bytes(std::ssize(text)),
                        format_bytes(longest_text));
        }
        WordEncoder::Output output;
        size_t done = 0;
        for (const auto& [range, token] : special_tokens.find_all(text, trusted)) {
            SKIFF_TRY(encode_run(text.substr(done, range.begin - done), done == 0, output));
            output.tokens.push_back(token);
            done = range.end;
        }
        SKIFF_TRY(encode_run(text.substr(done), done == 0, output));
        if (output.left_out) {
            log_message(LogLevel::warning, "the model's vocabulary cannot spell U+{:04X}, so it is left out",
                        static_cast<uint32_t>(first_character(*output.left_out).code_point));
        }
        return std::move(output.tokens);
    }
};

Result<Tokenizer> Tokenizer::create(Vocabulary vocabulary) {
    if (vocabulary.types.empty()) vocabulary.types.assign(vocabulary.pieces.size(), TokenType::normal);
    SKIFF_TRY(check_pieces(vocabulary));
    SKIFF_TRY(check_roles(vocabulary));
    std::vector<Token> end_tokens = settle_end_tokens(vocabulary);
    SKIFF_ASSIGN(auto encoder, WordEncoder::create(vocabulary));
    SKIFF_ASSIGN(auto splitter, WordSplitter::create(vocabulary.pre_tokenizer.rules));
    std::optional<WordPieceEncoder> word_piece;
    if (vocabulary.kind == VocabularyKind::word_piece) {
        SKIFF_ASSIGN(word_piece, WordPieceEncoder::create(vocabulary));
    }
    return Tokenizer(std::make_shared<const Tables>(Tables{
        .encoder = std::move(encoder),
        .splitter = std::move(splitter),
        .word_piece = word_piece,
        .special_tokens = SpecialTokens(vocabulary),
        .end_tokens = std::move(end_tokens),
        .suppressed_tokens = vocabulary.suppressed_tokens,
        .takes_text = vocabulary.kind != VocabularyKind::numbers,
        .marks_spaces = vocabulary.kind != VocabularyKind::byte_level_bpe,
        .normalize_nfc = vocabulary.normalize_nfc,
        .space_prefix = vocabulary.space_prefix,
        .bos = vocabulary.bos,
        .eos = vocabulary.eos,
        .add_bos = vocabulary.add_bos,
        .add_eos = vocabulary.add_eos,
        .pair_separator = vocabulary.pair_separator,
    }));
}

Result<std::vector<Token>> Tokenizer::encode(std::string_view text, EncodeOptions options) const {
    const ByteRange trusted{0, options.parse_special ? text.size() : 0};
    SKIFF_ASSIGN(auto tokens, tables_->encode(text, {&trusted, 1}));
    if (options.add_special && tables_->add_bos) tokens.insert(tokens.begin(), *bos());
    if (options.add_special && tables_->add_eos) tokens.push_back(*eos());
    return tokens;
}

Result<std::vector<Token>> Tokenizer::encode_segments(std::span<const TextSegment> segments, bool add_special) const {
    std::string text;
    std::vector<ByteRange> trusted;
    for (const TextSegment& segment : segments) {
        if (segment.trusted) {
            if (trusted.empty() || trusted.back().end != text.size()) trusted.push_back({text.size(), text.size()});
            trusted.back().end += segment.text.size();
        }
        text += segment.text;
    }
    SKIFF_ASSIGN(auto tokens, tables_->encode(text, trusted));
    if (add_special && tables_->add_bos && (tokens.empty() || tokens.front() != bos())) {
        tokens.insert(tokens.begin(), *bos());
    }
    return tokens;
}

Result<JoinedTexts> Tokenizer::encode_joined(std::span<const std::string_view> texts, bool parse_special) const {
    JoinedTexts joined;
    std::vector<Token>& tokens = joined.tokens;
    if (tables_->add_bos) tokens.push_back(*bos());
    for (size_t i = 0; i < texts.size(); ++i) {
        if (i > 0) tokens.insert(tokens.end(), tables_->pair_separator.begin(), tables_->pair_separator.end());
        if (i == 1) joined.second_text = std::ssize(tokens);
        SKIFF_ASSIGN(const auto text, encode(texts[i], {.add_special = false, .parse_special = parse_special}));
        tokens.insert(tokens.end(), text.begin(), text.end());
    }
    if (tables_->add_eos) tokens.push_back(*eos());
    return joined;
}

std::string_view Tokenizer::bytes(Token token, ControlTokens control) const {
    if (token < 0 || token >= size()) return {};
    const Pieces& pieces = tables_->encoder.pieces();
    const bool is_control = pieces.type(token) == TokenType::control || pieces.type(token) == TokenType::unknown;
    return is_control && control == ControlTokens::hidden ? std::string_view() : pieces.bytes(token);
}

std::string Tokenizer::decode(std::span<const Token> tokens, ControlTokens control) const {
    std::string text;
    bool expects_space = tables_->space_prefix != SpacePrefix::none || tables_->word_piece;
    for (const Token token : tokens) {
        std::string_view part = bytes(token, control);
        if (expects_space && part.starts_with(' ')) part.remove_prefix(1);
        expects_space = expects_space && token == bos();
        text += part;
    }
    return text;
}

bool Tokenizer::is_end_of_generation(Token token) const {
    return std::ranges::binary_search(tables_->end_tokens, token);
}

std::span<const Token> Tokenizer::end_of_generation_tokens() const { return tables_->end_tokens; }
std::span<const Token> Tokenizer::suppressed_tokens() const { return tables_->suppressed_tokens; }

int32_t Tokenizer::size() const { return tables_->encoder.pieces().size(); }
std::optional<Token> Tokenizer::bos() const { return tables_->bos; }
std::optional<Token> Tokenizer::eos() const { return tables_->eos; }
std::string_view Tokenizer::bos_text() const { return bos() ? bytes(*bos(), ControlTokens::shown) : ""; }
std::string_view Tokenizer::eos_text() const { return eos() ? bytes(*eos(), ControlTokens::shown) : ""; }

}  // namespace skiff
