#include "engine/vocabulary.h"

#include <algorithm>
#include <cstdint>

#include "base/log.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/tokenizer_json.h"

namespace skiff {
namespace {

constexpr std::string_view separator_role = "seperator";  // GGUF's spelling

bool means_no_tokenizer(std::string_view model) { return model == "none" || model == "no_vocab"; }

Result<VocabularyKind> read_kind(const Metadata& metadata) {
    SKIFF_ASSIGN(const std::string model, metadata.get_string("tokenizer.ggml.model", "none"));
    if (model == "llama") return VocabularyKind::sentencepiece;
    if (model == "gemma4") return VocabularyKind::character_bpe;
    if (model == "gpt2") return VocabularyKind::byte_level_bpe;
    if (model == "bert") return VocabularyKind::word_piece;
    if (metadata.contains("adapter.type")) return fail("an adapter cannot run alone: give it to its model with --lora");
    if (means_no_tokenizer(model)) return no_tokenizer_error();
    const char* known_as = model == "t5" ? " (Unigram)" : "";
    return fail("the tokenizer '{:.60}'{} is not supported", replace_invalid_utf8(model), known_as);
}

Status read_pieces(const Metadata& metadata, Vocabulary& vocabulary) {
    SKIFF_ASSIGN(vocabulary.pieces, metadata.get_strings("tokenizer.ggml.tokens"));
    if (vocabulary.kind == VocabularyKind::sentencepiece && metadata.contains("tokenizer.ggml.scores")) {
        SKIFF_ASSIGN(vocabulary.scores, metadata.get_floats("tokenizer.ggml.scores"));
    }
    if (!metadata.contains("tokenizer.ggml.token_type")) return {};
    SKIFF_ASSIGN(const auto types, metadata.get_ints("tokenizer.ggml.token_type"));
    for (const int64_t type : types) {
        if (type < 0 || type > static_cast<int64_t>(TokenType::byte)) {
            return fail("token {} has the unknown type {}", vocabulary.types.size(), type);
        }
        vocabulary.types.push_back(type == 0 ? TokenType::unused : static_cast<TokenType>(type));  // 0 is "undefined"
    }
    return {};
}

// A missing key leaves `token` as it is.
Status read_token(const Metadata& metadata, std::string_view role, size_t size, std::optional<Token>& token) {
    const std::string key = fmt::format("tokenizer.ggml.{}_token_id", role);
    if (!metadata.contains(key)) return {};
    SKIFF_ASSIGN(const int64_t id, metadata.get_int(key));
    if (id == -1 || id == UINT32_MAX) {
        token.reset();
    } else if (id < 0 || static_cast<size_t>(id) >= size) {
        return fail("{} is {}, outside the vocabulary of {} tokens", key, id, size);
    } else {
        token = static_cast<Token>(id);
    }
    return {};
}

Status read_roles(const Metadata& metadata, Vocabulary& vocabulary) {
    const size_t size = vocabulary.pieces.size();
    SKIFF_TRY(read_token(metadata, "bos", size, vocabulary.bos));
    SKIFF_TRY(read_token(metadata, "eos", size, vocabulary.eos));
    for (const char* role : {"eot", "eom"}) {
        std::optional<Token> token;
        SKIFF_TRY(read_token(metadata, role, size, token));
        if (token) vocabulary.other_end_tokens.push_back(*token);
    }
    const bool usually = vocabulary.bos && vocabulary.pre_tokenizer.usually_adds_bos;
    SKIFF_ASSIGN(vocabulary.add_bos, metadata.get_bool("tokenizer.ggml.add_bos_token", usually));
    SKIFF_ASSIGN(vocabulary.add_eos, metadata.get_bool("tokenizer.ggml.add_eos_token", false));
    if (vocabulary.add_eos && vocabulary.eos) vocabulary.pair_separator.push_back(*vocabulary.eos);
    SKIFF_ASSIGN(const bool adds_separator, metadata.get_bool("tokenizer.ggml.add_sep_token", false));
    std::optional<Token> separator;
    if (adds_separator) SKIFF_TRY(read_token(metadata, separator_role, size, separator));
    if (separator) vocabulary.pair_separator.push_back(*separator);
    return {};
}

// The list may name rows of the output matrix that have no piece, and so no text.
Status read_suppressed_tokens(const Metadata& metadata, Vocabulary& vocabulary) {
    constexpr std::string_view key = "tokenizer.ggml.suppress_tokens";
    if (!metadata.contains(key)) return {};
    SKIFF_ASSIGN(const auto ids, metadata.get_ints(key));
    for (const int64_t id : ids)
        if (id >= 0 && id < std::ssize(vocabulary.pieces))
            vocabulary.suppressed_tokens.push_back(static_cast<Token>(id));
    return {};
}

// Phi-3's markers swallow the white space after them. GGUF has no key for that, so the name must tell.
Status read_stripping_tokens(const Metadata& metadata, Vocabulary& vocabulary) {
    SKIFF_ASSIGN(std::string name, metadata.get_string("general.name", ""));
    name = to_lower_ascii(name);
    if (name.find("phi-3") == std::string::npos && name.find("phi3") == std::string::npos) return {};
    for (Token token = 0; token < std::ssize(vocabulary.pieces); ++token) {
        const std::string& piece = vocabulary.pieces[token];
        if (piece == "</s>" || (piece.starts_with("<|") && piece != "<|endoftext|>")) {
            vocabulary.stripping_tokens.push_back({.token = token, .right = true});
        }
    }
    return {};
}

Status read_sentencepiece(const Metadata& metadata, Vocabulary& vocabulary) {
    if (vocabulary.pieces.size() > 2) {  // SentencePiece's own defaults
        vocabulary.unknown = 0;
        vocabulary.bos = 1;
        vocabulary.eos = 2;
    }
    vocabulary.pre_tokenizer.usually_adds_bos = true;
    vocabulary.fuse_unknown = true;
    SKIFF_TRY(read_token(metadata, "unknown", vocabulary.pieces.size(), vocabulary.unknown));
    SKIFF_ASSIGN(const bool adds_space, metadata.get_bool("tokenizer.ggml.add_space_prefix", true));
    vocabulary.space_prefix = adds_space ? SpacePrefix::every_run : SpacePrefix::none;
    return read_stripping_tokens(metadata, vocabulary);
}

Status read_merges(const Metadata& metadata, Vocabulary& vocabulary) {
    SKIFF_ASSIGN(const auto merges, metadata.get_strings("tokenizer.ggml.merges"));
    vocabulary.merges.reserve(merges.size());
    for (const std::string& merge : merges) {
        SKIFF_ASSIGN(auto pair, parse_merge(merge));
        vocabulary.merges.push_back(std::move(pair));
    }
    return {};
}

// Gemma 4's. It merges across the whole text, with no words and no space before it.
Status read_character_bpe(const Metadata& metadata, Vocabulary& vocabulary) {
    vocabulary.fuse_unknown = true;
    SKIFF_TRY(read_token(metadata, "unknown", vocabulary.pieces.size(), vocabulary.unknown));
    return read_merges(metadata, vocabulary);
}

// The unknown token is not read: here it is usually the end of text, which a stray byte must not become.
Status read_byte_level_bpe(const Metadata& metadata, Vocabulary& vocabulary) {
    SKIFF_TRY(read_merges(metadata, vocabulary));
    SKIFF_ASSIGN(const std::string name, metadata.get_string("tokenizer.ggml.pre", ""));
    if (name.empty()) {
        log_message(LogLevel::warning, "the model names no pre-tokenizer; the default one may make its answers worse");
    }
    SKIFF_ASSIGN(vocabulary.pre_tokenizer, named_pre_tokenizer(name.empty() ? "default" : name));
    return {};
}

// A text always stands between [CLS] and [SEP], whatever the file says of BOS and EOS.
Status read_word_piece(const Metadata& metadata, Vocabulary& vocabulary) {
    const size_t size = vocabulary.pieces.size();
    const auto spelled = [&](std::string_view piece) -> std::optional<Token> {
        const auto found = std::ranges::find(vocabulary.pieces, piece);
        if (found == vocabulary.pieces.end()) return std::nullopt;
        return static_cast<Token>(found - vocabulary.pieces.begin());
    };
    vocabulary.unknown = spelled("[UNK]");
    vocabulary.bos = spelled("[CLS]");
    vocabulary.eos = spelled("[SEP]");
    SKIFF_TRY(read_token(metadata, "unknown", size, vocabulary.unknown));
    for (const char* role : {"bos", "cls"}) SKIFF_TRY(read_token(metadata, role, size, vocabulary.bos));
    SKIFF_TRY(read_token(metadata, separator_role, size, vocabulary.eos));
    vocabulary.add_bos = vocabulary.add_eos = true;
    if (vocabulary.eos) vocabulary.pair_separator = {*vocabulary.eos};

    WordPieceRules& rules = vocabulary.word_piece;
    SKIFF_ASSIGN(rules.lowercase, metadata.get_bool("tokenizer.ggml.normalizer.lowercase", true));
    SKIFF_ASSIGN(rules.strip_accents, metadata.get_bool("tokenizer.ggml.normalizer.strip_accents", rules.lowercase));
    return {};
}

}  // namespace

Result<Vocabulary> load_vocabulary(const ModelFile& file) {
    return file.folder() ? read_folder_vocabulary(*file.folder()) : read_vocabulary(file.metadata());
}

Result<Vocabulary> read_vocabulary(const Metadata& metadata) {
    Vocabulary vocabulary;
    SKIFF_ASSIGN(vocabulary.kind, read_kind(metadata));
    SKIFF_TRY(read_pieces(metadata, vocabulary));
    if (vocabulary.kind == VocabularyKind::word_piece) {
        SKIFF_TRY(read_word_piece(metadata, vocabulary));
        return vocabulary;
    }
    SKIFF_TRY(vocabulary.kind == VocabularyKind::sentencepiece   ? read_sentencepiece(metadata, vocabulary)
              : vocabulary.kind == VocabularyKind::character_bpe ? read_character_bpe(metadata, vocabulary)
                                                                 : read_byte_level_bpe(metadata, vocabulary));
    SKIFF_TRY(read_roles(metadata, vocabulary));
    SKIFF_TRY(read_suppressed_tokens(metadata, vocabulary));
    // Gemma 4 does not work without it, whatever its first files say.
    if (vocabulary.kind == VocabularyKind::character_bpe && vocabulary.bos) vocabulary.add_bos = true;
    return vocabulary;
}

Result<Tokenizer> load_tokenizer(const ModelFile& file) {
    SKIFF_ASSIGN(Vocabulary vocabulary, load_vocabulary(file));
    return Tokenizer::create(std::move(vocabulary));
}

Result<Tokenizer> load_tokenizer_or_numbers(const ModelFile& file) {
    SKIFF_ASSIGN(const std::string model, file.metadata().get_string("tokenizer.ggml.model", "none"));
    const TensorInfo* table = file.find("token_embd.weight");
    // An empty tensor may claim any number of rows.
    const bool has_rows = table && table->shape.size() == 2 && table->elements() > 0;
    if (file.folder() || !means_no_tokenizer(model) || !has_rows) return load_tokenizer(file);
    Vocabulary vocabulary = {.kind = VocabularyKind::numbers};
    for (int64_t token = 0; token < table->shape[0]; token++) vocabulary.pieces.push_back(fmt::format(" {}", token));
    return Tokenizer::create(std::move(vocabulary));
}

Result<std::optional<std::string>> load_chat_template(const ModelFile& file) {
    if (file.folder()) return read_folder_chat_template(*file.folder());
    SKIFF_ASSIGN(std::string source, file.metadata().get_string("tokenizer.chat_template", ""));
    return source.empty() ? std::nullopt : std::optional(std::move(source));
}

}  // namespace skiff
