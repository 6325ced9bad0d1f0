#include "engine/store_vocabulary.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_map>

#include "base/log.h"
#include "base/strings.h"
#include "engine/vocabulary.h"
#include "text/pre_tokenizer_name.h"

namespace skiff {
namespace {

std::string key(std::string_view name) { return fmt::format("tokenizer.ggml.{}", name); }

void store_token(Metadata& metadata, std::string_view role, std::optional<Token> token) {
    if (token) metadata.set(key(fmt::format("{}_token_id", role)), static_cast<uint32_t>(*token));
}

// GGUF has a piece, and no empty one, for every row of the embeddings.
Status fill_gaps(Vocabulary& vocabulary, const ModelFile& file) {
    const StoredTensor* table = file.find("token_embd.weight");
    const size_t rows = table ? table->shape[0] : 0;
    // Tokens past the rows can never be used, and some folders do list a few.
    const auto is_learned = [](TokenType type) { return type == TokenType::normal; };
    if (rows == 0 || std::any_of(vocabulary.types.begin() + std::min(rows, vocabulary.types.size()),
                                 vocabulary.types.end(), is_learned))
        return fail("the tokenizer has {} tokens, but the model has embeddings for {}", vocabulary.pieces.size(), rows);
    for (size_t token = rows; token < vocabulary.pieces.size(); token++)
        log_message(LogLevel::warning, "the token '{}' has no embedding, and is left out",
                    printable(vocabulary.pieces[token]));
    std::erase_if(vocabulary.suppressed_tokens, [rows](Token token) { return static_cast<size_t>(token) >= rows; });
    vocabulary.pieces.resize(rows);
    vocabulary.types.resize(rows, TokenType::unused);
    for (size_t token = 0; token < rows; token++)
        if (vocabulary.pieces[token].empty()) vocabulary.pieces[token] = fmt::format("[PAD{}]", token);
    return {};
}

void store_merges(Metadata& metadata, const Vocabulary& vocabulary) {
    std::vector<std::string> merges;
    merges.reserve(vocabulary.merges.size());
    for (const auto& [left, right] : vocabulary.merges) merges.push_back(fmt::format("{} {}", left, right));
    metadata.set(key("merges"), merges);
}

// SentencePiece joins the piece of highest score first, so a piece scores by the first merge that makes it.
void store_scores(Metadata& metadata, const Vocabulary& vocabulary) {
    const size_t never = vocabulary.merges.size();
    std::unordered_map<std::string, size_t> ranks;
    for (size_t rank = 0; rank < never; rank++)
        ranks.emplace(vocabulary.merges[rank].first + vocabulary.merges[rank].second, rank);
    std::vector<float> scores;
    for (const std::string& piece : vocabulary.pieces) {
        const auto found = ranks.find(piece);
        scores.push_back(-static_cast<float>(found == ranks.end() ? never : found->second));
    }
    metadata.set(key("scores"), scores);
}

Status store_kind(Metadata& metadata, const Vocabulary& vocabulary, const ModelFile& file) {
    SKIFF_ASSIGN(const std::string family, metadata.get_string("general.architecture"));
    if (vocabulary.kind == VocabularyKind::byte_level_bpe) {
        SKIFF_ASSIGN(const std::string_view name, pre_tokenizer_name(vocabulary.pre_tokenizer));
        metadata.set(key("model"), "gpt2");
        metadata.set(key("pre"), name);
        store_merges(metadata, vocabulary);
    } else if (vocabulary.kind == VocabularyKind::word_piece) {
        metadata.set(key("model"), "bert");
        metadata.set(key("normalizer.lowercase"), vocabulary.word_piece.lowercase);
        metadata.set(key("normalizer.strip_accents"), vocabulary.word_piece.strip_accents);
        store_token(metadata, "seperator", vocabulary.eos);  // GGUF's spelling
        if (const StoredTensor* types = file.find("token_types.weight"))
            metadata.set(key("token_type_count"), static_cast<uint32_t>(types->shape[0]));
    } else {
        const bool by_merges = family == "gemma4";
        metadata.set(key("model"), by_merges ? "gemma4" : "llama");
        metadata.set(key("add_space_prefix"), vocabulary.space_prefix != SpacePrefix::none);
        if (by_merges) store_merges(metadata, vocabulary);
        store_scores(metadata, vocabulary);
    }
    return {};
}

// GGUF has keys for three end tokens. Readers know others by their spelling.
void store_roles(Metadata& metadata, const Vocabulary& vocabulary) {
    store_token(metadata, "bos", vocabulary.bos);
    store_token(metadata, "eos", vocabulary.eos);
    store_token(metadata, "unknown", vocabulary.unknown);
    std::vector<Token> ends;
    for (const Token token : vocabulary.other_end_tokens)
        if (token != vocabulary.eos && std::ranges::count(ends, token) == 0) ends.push_back(token);
    if (!ends.empty()) store_token(metadata, "eot", ends[0]);
    if (ends.size() > 1) store_token(metadata, "eom", ends[1]);
    if (!vocabulary.suppressed_tokens.empty()) metadata.set(key("suppress_tokens"), vocabulary.suppressed_tokens);
    metadata.set(key("add_bos_token"), vocabulary.add_bos);
    metadata.set(key("add_eos_token"), vocabulary.add_eos);
}

// GGUF parts two texts with the end token, if texts get one, and then with at most one more.
Status store_pair_separator(Metadata& metadata, const Vocabulary& vocabulary) {
    std::vector<Token> stored;
    if (vocabulary.add_eos && vocabulary.eos) stored.push_back(*vocabulary.eos);
    if (vocabulary.kind != VocabularyKind::word_piece && vocabulary.pair_separator.size() > stored.size()) {
        stored.push_back(vocabulary.pair_separator.back());
        store_token(metadata, "seperator", stored.back());  // GGUF's spelling
        metadata.set(key("add_sep_token"), true);
    }
    if (stored == vocabulary.pair_separator) return {};
    return fail(
        "GGUF cannot describe this tokenizer: the tokens between a query and a document would be [{}], not [{}]",
        fmt::join(stored, ", "), fmt::join(vocabulary.pair_separator, ", "));
}

Status check_stored(const Metadata& metadata, Vocabulary original) {
    SKIFF_ASSIGN(Vocabulary stored, read_vocabulary(metadata));
    if (original.normalize_nfc)
        log_message(LogLevel::info, "GGUF cannot ask for NFC, so text will be tokenized without being normalized");
    SKIFF_ASSIGN(const Tokenizer before, Tokenizer::create(std::move(original)));
    SKIFF_ASSIGN(const Tokenizer after, Tokenizer::create(std::move(stored)));
    SKIFF_ASSIGN(const std::vector<Token> expected, before.encode(tokenizer_probe()));
    SKIFF_ASSIGN(const std::vector<Token> tokens, after.encode(tokenizer_probe()));
    if (tokens != expected) return fail("GGUF cannot describe this tokenizer: a sample text would get other tokens");
    for (const Token token : before.end_of_generation_tokens()) {
        if (after.is_end_of_generation(token)) continue;
        log_message(LogLevel::warning, "GGUF has no room to mark '{}' as the end of an answer",
                    printable(before.bytes(token, ControlTokens::shown)));
    }
    return {};
}

}  // namespace

Status store_vocabulary(const ModelFile& folder, Metadata& metadata) {
    SKIFF_ASSIGN(Vocabulary vocabulary, load_vocabulary(folder));
    SKIFF_TRY(fill_gaps(vocabulary, folder));
    SKIFF_TRY(store_kind(metadata, vocabulary, folder));
    std::vector<int32_t> types;
    types.reserve(vocabulary.types.size());
    for (const TokenType type : vocabulary.types) types.push_back(static_cast<int32_t>(type));
    metadata.set(key("tokens"), vocabulary.pieces);
    metadata.set(key("token_type"), types);
    store_roles(metadata, vocabulary);
    // Only a model that scores is given pairs.
    if (folder.find("cls.output.weight")) SKIFF_TRY(store_pair_separator(metadata, vocabulary));
    SKIFF_ASSIGN(const std::optional<std::string> chat_template, load_chat_template(folder));
    if (chat_template) metadata.set("tokenizer.chat_template", *chat_template);
    return check_stored(metadata, std::move(vocabulary));
}

}  // namespace skiff
