#include "text/tokenizer_json.h"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/text_file.h"
#include "base/utf8.h"
#include "text/pieces.h"

namespace skiff {
namespace {

using Json = nlohmann::json;

// A member, or null if it is missing. Unlike Json::value(), this copies nothing.
const Json& field(const Json& object, const char* key) {
    static const Json null;
    const auto member = object.find(key);
    return member == object.end() ? null : *member;
}

const std::string& text_of(const Json& value) { return value.get_ref<const std::string&>(); }

bool flag(const Json& object, const char* key, bool fallback = false) {
    const Json& value = field(object, key);
    return value.is_null() ? fallback : value.get<bool>();
}

// Runs `read`, in which a value of the wrong type or a missing one throws.
template <class Read>
Status reading(std::string_view section, Read read) {
    try {
        const Status status = read();
        return status ? status : Status(status.error().within(section));
    } catch (const Json::exception& exception) {
        const std::string_view message = exception.what();
        return fail("{}: malformed: {:.200}", section, replace_invalid_utf8(message.substr(message.find(' ') + 1)));
    }
}

bool exists(const std::string& path) {
    std::error_code ignored;
    return std::filesystem::exists(path, ignored);
}

// Null for a file that is not there.
Status read_json(const std::string& path, Json& json) {
    if (!exists(path)) return {};
    SKIFF_ASSIGN(const std::string text, read_text_file(path));
    if (text.starts_with("version https://git-lfs")) {
        return fail("{} is a Git LFS pointer, not the file; run `git lfs pull`", path);
    }
    return reading(path, [&]() -> Status {
        json = Json::parse(text);
        if (!json.is_object()) return fail("not a JSON object");
        return {};
    });
}

// Calls `read` on each step of a pipeline stage, looking inside sequences.
template <class Read>
Status for_each_step(const Json& stage, const char* members, Read read) {
    std::vector<const Json*> pending = {&stage};
    while (!pending.empty()) {
        const Json& step = *pending.back();
        pending.pop_back();
        if (step.is_null()) continue;
        const std::string& type = text_of(step.at("type"));
        if (type == "Sequence") {
            const Json& steps = step.at(members);
            for (auto next = steps.rbegin(); next != steps.rend(); ++next) pending.push_back(&*next);
        } else {
            SKIFF_TRY(read(type, step));
        }
    }
    return {};
}

Error unsupported(std::string_view what) { return fail("'{:.60}' is not supported", what); }

std::string literal_pattern(std::string_view text) {
    std::string pattern;
    for (const char byte : text) {
        if (std::ispunct(static_cast<unsigned char>(byte))) pattern += '\\';
        pattern += byte;
    }
    return pattern;
}

Result<SplitRule::Match> split_behavior(const Json& step) {
    const Json& value = field(step, "behavior");
    const std::string name = value.is_null() ? "Isolated" : text_of(value);
    if (name == "Isolated") return SplitRule::Match::isolated;
    if (name == "Removed") return SplitRule::Match::removed;
    if (name == "MergedWithPrevious") return SplitRule::Match::joins_previous;
    if (name == "MergedWithNext") return SplitRule::Match::joins_next;
    if (name == "Contiguous") return SplitRule::Match::contiguous;
    return unsupported(name);
}

class VocabularyReader {
public:
    Status read_tokenizer(const Json& file);
    Status read_settings(const Json& settings);
    Status read_token_ids(const Json& config);
    Status read_sentence_settings(const Json& settings);
    Vocabulary take() { return std::move(vocabulary_); }

private:
    Status read_normalizer(const std::string& type, const Json& step);
    Status read_pre_tokenizer(const std::string& type, const Json& step);
    Status read_byte_level(const Json& step);
    Status read_metaspace(const Json& step);
    Status read_model(const Json& model);
    Status read_merges(const Json& merges);
    Status read_word_pieces(const Json& model);
    Status check_stages() const;
    Status read_added_token(const Json& id, const Json& token);
    Status read_template(const Json& step);
    Status read_bert_processing(const Json& step);
    Result<Token> checked_id(const Json& id, std::string_view name) const;
    Result<std::vector<Token>> template_tokens(const Json& step, const Json& item) const;
    Result<Token> define(const Json& id, const std::string& piece, TokenType type);
    std::optional<Token> find(std::string_view piece) const;

    Vocabulary vocabulary_{.kind = VocabularyKind::character_bpe, .word_piece = {false, false, false, false}};
    std::vector<SplitRule>& rules_ = vocabulary_.pre_tokenizer.rules;
    int64_t id_limit_ = 0;
    bool marks_spaces_ = false;
    bool has_template_ = false;
    bool has_bert_normalizer_ = false;
    bool has_bert_words_ = false;
};

Status VocabularyReader::read_normalizer(const std::string& type, const Json& step) {
    if (type == "NFC") {
        vocabulary_.normalize_nfc = true;
    } else if (type == "BertNormalizer") {
        const bool lowercase = flag(step, "lowercase", true);
        vocabulary_.word_piece = {.clean = flag(step, "clean_text", true),
                                  .split_ideographs = flag(step, "handle_chinese_chars", true),
                                  .strip_accents = flag(step, "strip_accents", lowercase),
                                  .lowercase = lowercase};
        has_bert_normalizer_ = true;
    } else if (type == "Prepend" && text_of(step.at("prepend")) == space_mark) {
        vocabulary_.space_prefix = SpacePrefix::every_run;
    } else if (type == "Replace" && field(step.at("pattern"), "String") == " " &&
               text_of(step.at("content")) == space_mark) {
        marks_spaces_ = true;
    } else if (type == "Prepend" || type == "Replace") {
        return fail("'{}' is supported only for marking spaces with U+2581", type);
    } else {
        return unsupported(type);
    }
    return {};
}

Status VocabularyReader::read_pre_tokenizer(const std::string& type, const Json& step) {
    const bool spelled = vocabulary_.kind == VocabularyKind::byte_level_bpe;
    if (spelled && (type == "ByteLevel" || type == "Metaspace" || type == "BertPreTokenizer")) {
        return fail("'{:.60}' after 'ByteLevel' is not supported", type);
    }
    if (type == "ByteLevel") return read_byte_level(step);
    if (type == "Metaspace") return read_metaspace(step);
    if (type == "BertPreTokenizer") {
        has_bert_words_ = true;
        return {};
    }
    SKIFF_ASSIGN(const auto match, split_behavior(step));
    if (type == "Digits") {
        rules_.push_back({flag(step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)"});
    } else if (type == "Punctuation") {
        rules_.push_back({R"([\p{P}$+<=>^`|~])", match});
    } else if (type == "Split") {
        const Json& pattern = step.at("pattern");
        const Json& regex = field(pattern, "Regex");
        rules_.push_back({regex.is_null() ? literal_pattern(text_of(pattern.at("String"))) : text_of(regex), match,
                          flag(step, "invert")});
    } else {
        return unsupported(type);
    }
    rules_.back().sees_spelling = spelled;
    return {};
}

Status VocabularyReader::read_byte_level(const Json& step) {
    if (marks_spaces_ || vocabulary_.space_prefix != SpacePrefix::none) {
        return fail("'ByteLevel' is not supported where spaces are marked with U+2581");
    }
    vocabulary_.kind = VocabularyKind::byte_level_bpe;
    if (flag(step, "add_prefix_space")) {
        if (!rules_.empty()) return fail("'add_prefix_space' after another step is not supported");
        vocabulary_.space_prefix = SpacePrefix::every_run_if_missing;
    }
    if (flag(step, "use_regex", true)) {
        SKIFF_ASSIGN(const auto gpt2, named_pre_tokenizer("gpt-2"));
        rules_.push_back(gpt2.rules.front());
    }
    return {};
}

Status VocabularyReader::read_metaspace(const Json& step) {
    if (!rules_.empty()) return fail("'Metaspace' after another step is not supported");
    if (text_of(step.at("replacement")) != space_mark) return fail("'Metaspace' is supported only with U+2581");
    marks_spaces_ = true;

    const Json& value = field(step, "prepend_scheme");
    const std::string scheme = !flag(step, "add_prefix_space", true) ? "never"
                               : value.is_null()                     ? "always"
                                                                     : text_of(value);
    if (scheme != "always" && scheme != "first" && scheme != "never") return unsupported(scheme);
    if (scheme != "never" && vocabulary_.space_prefix == SpacePrefix::none) {
        vocabulary_.space_prefix =
            scheme == "first" ? SpacePrefix::first_run_if_missing : SpacePrefix::every_run_if_missing;
    }
    if (flag(step, "split", true)) rules_.push_back({std::string(space_mark), SplitRule::Match::joins_next});
    return {};
}

// Ids that no token takes stay unused.
Result<Token> VocabularyReader::define(const Json& id, const std::string& piece, TokenType type) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= static_cast<uint64_t>(id_limit_)) {
        return fail("the id of '{:.60}' is not a whole number below {}", piece, id_limit_);
    }
    const auto token = id.get<Token>();
    if (token >= std::ssize(vocabulary_.pieces)) {
        vocabulary_.pieces.resize(token + 1);
        vocabulary_.types.resize(token + 1, TokenType::unused);
    }
    const bool is_added = type == TokenType::control || type == TokenType::user_defined;
    if (!is_added && vocabulary_.types[token] != TokenType::unused) return fail("two pieces have the id {}", token);
    vocabulary_.pieces[token] = piece;
    vocabulary_.types[token] = type;
    return token;
}

std::optional<Token> VocabularyReader::find(std::string_view piece) const {
    const auto found = std::ranges::find(vocabulary_.pieces, piece);
    if (found == vocabulary_.pieces.end()) return std::nullopt;
    return static_cast<Token>(found - vocabulary_.pieces.begin());
}

// Respelled as in GGUF, which marks the pieces that begin a word and not those that continue one.
Status VocabularyReader::read_word_pieces(const Json& model) {
    if (!has_bert_words_ || !rules_.empty() || marks_spaces_ || vocabulary_.kind != VocabularyKind::character_bpe) {
        return fail("'WordPiece' is supported only after 'BertPreTokenizer' alone");
    }
    vocabulary_.kind = VocabularyKind::word_piece;
    const std::string& prefix = text_of(model.at("continuing_subword_prefix"));
    if (prefix.empty()) return fail("an empty 'continuing_subword_prefix' is not supported");
    vocabulary_.word_piece.longest_word = model.at("max_input_chars_per_word").get<size_t>();
    for (const auto& [piece, id] : model.at("vocab").get_ref<const Json::object_t&>()) {
        const bool continues = piece.size() > prefix.size() && piece.starts_with(prefix);
        const std::string spelling = continues ? piece.substr(prefix.size()) : std::string(space_mark) + piece;
        SKIFF_ASSIGN(const Token token, define(id, spelling, TokenType::normal));
        if (piece == text_of(model.at("unk_token"))) vocabulary_.unknown = token;
    }
    return {};
}

Status VocabularyReader::read_model(const Json& model) {
    // Room for gaps and added tokens, but not for one wild id to claim gigabytes.
    id_limit_ = std::ssize(field(model, "vocab")) + (1 << 20);
    // The first files had no type.
    if (field(model, "type") == "WordPiece" || model.contains("max_input_chars_per_word"))
        return read_word_pieces(model);
    if (const Json& type = field(model, "type"); !type.is_null() && type != "BPE") return unsupported(text_of(type));
    for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
        if (!field(model, affix).is_null() && !text_of(model.at(affix)).empty()) return unsupported(affix);
    }
    if (const Json& dropout = field(model, "dropout"); !dropout.is_null() && dropout != 0)
        return unsupported("dropout");
    vocabulary_.pre_tokenizer.ignore_merges = flag(model, "ignore_merges");
    vocabulary_.fuse_unknown = flag(model, "fuse_unk");

    const bool has_bytes = vocabulary_.kind == VocabularyKind::character_bpe && flag(model, "byte_fallback");
    const auto& pieces = model.at("vocab").get_ref<const Json::object_t&>();
    for (const auto& [piece, id] : pieces) {
        SKIFF_TRY(define(id, piece, has_bytes && byte_of_piece(piece) ? TokenType::byte : TokenType::normal));
    }
    if (const Json& unknown = field(model, "unk_token"); !unknown.is_null())
        vocabulary_.unknown = find(text_of(unknown));
    return read_merges(model.at("merges"));
}

Status VocabularyReader::read_merges(const Json& merges) {
    vocabulary_.merges.reserve(merges.size());
    for (const Json& merge : merges.get_ref<const Json::array_t&>()) {
        if (merge.is_array() && merge.size() == 2) {
            vocabulary_.merges.emplace_back(text_of(merge[0]), text_of(merge[1]));
        } else {
            SKIFF_ASSIGN(auto pair, parse_merge(text_of(merge)));
            vocabulary_.merges.push_back(std::move(pair));
        }
    }
    return {};
}

Status VocabularyReader::read_added_token(const Json& id, const Json& token) {
    const std::string& piece = text_of(token.at("content"));
    if (flag(token, "single_word")) return fail("'single_word' is not supported, and '{:.60}' has it", piece);
    SKIFF_ASSIGN(const Token added,
                 define(id, piece, flag(token, "special") ? TokenType::control : TokenType::user_defined));
    std::erase_if(vocabulary_.stripping_tokens, [&](const StrippingToken& earlier) { return earlier.token == added; });
    const StrippingToken stripping{added, flag(token, "lstrip"), flag(token, "rstrip")};
    if (stripping.left || stripping.right) vocabulary_.stripping_tokens.push_back(stripping);
    return {};
}

Result<Token> VocabularyReader::checked_id(const Json& id, std::string_view name) const {
    if (id.is_number_unsigned() && id.get<uint64_t>() < vocabulary_.pieces.size()) return id.get<Token>();
    return fail("the id of '{:.60}' is outside the vocabulary", name);
}

Result<std::vector<Token>> VocabularyReader::template_tokens(const Json& step, const Json& item) const {
    const std::string& name = text_of(item.at("SpecialToken").at("id"));
    std::vector<Token> tokens;
    for (const Json& id : step.at("special_tokens").at(name).at("ids")) {
        SKIFF_ASSIGN(tokens.emplace_back(), checked_id(id, name));
    }
    return tokens;
}

Status VocabularyReader::read_bert_processing(const Json& step) {
    SKIFF_ASSIGN(vocabulary_.bos, checked_id(step.at("cls").at(1), "cls"));
    SKIFF_ASSIGN(vocabulary_.eos, checked_id(step.at("sep").at(1), "sep"));
    vocabulary_.pair_separator = {*vocabulary_.eos};
    has_template_ = vocabulary_.add_bos = vocabulary_.add_eos = true;
    return {};
}

Status VocabularyReader::read_template(const Json& step) {
    has_template_ = true;
    bool after_text = false;
    for (const Json& item : step.at("single")) {
        if (item.contains("Sequence")) {
            after_text = true;
            continue;
        }
        SKIFF_ASSIGN(const std::vector<Token> tokens, template_tokens(step, item));
        for (const Token token : tokens) {
            bool& adds = after_text ? vocabulary_.add_eos : vocabulary_.add_bos;
            if (adds) return fail("adding two tokens {} the text is not supported", after_text ? "after" : "before");
            adds = true;
            (after_text ? vocabulary_.eos : vocabulary_.bos) = token;
        }
    }
    int texts = 0;
    for (const Json& item : field(step, "pair")) {
        if (item.contains("Sequence")) {
            texts++;
        } else if (texts == 1) {
            SKIFF_ASSIGN(const std::vector<Token> tokens, template_tokens(step, item));
            vocabulary_.pair_separator.insert(vocabulary_.pair_separator.end(), tokens.begin(), tokens.end());
        }
    }
    return {};
}

Status VocabularyReader::check_stages() const {
    if (vocabulary_.kind != VocabularyKind::word_piece && (has_bert_normalizer_ || has_bert_words_)) {
        return fail("'BertNormalizer' and 'BertPreTokenizer' are supported only with 'WordPiece'");
    }
    if (vocabulary_.kind == VocabularyKind::character_bpe && !marks_spaces_) {
        return fail("BPE is supported only with 'ByteLevel', or with spaces marked as U+2581");
    }
    return {};
}

Status VocabularyReader::read_tokenizer(const Json& file) {
    const auto read_stage = [&](const char* name, const char* members, auto read) {
        return reading(name, [&] { return for_each_step(field(file, name), members, read); });
    };
    SKIFF_TRY(read_stage("normalizer", "normalizers",
                         [&](const std::string& type, const Json& step) { return read_normalizer(type, step); }));
    SKIFF_TRY(read_stage("pre_tokenizer", "pretokenizers",
                         [&](const std::string& type, const Json& step) { return read_pre_tokenizer(type, step); }));
    SKIFF_TRY(reading("model", [&] { return read_model(file.at("model")); }));
    SKIFF_TRY(check_stages());
    SKIFF_TRY(reading("added_tokens", [&]() -> Status {
        for (const Json& token : field(file, "added_tokens")) SKIFF_TRY(read_added_token(token.at("id"), token));
        return {};
    }));
    SKIFF_TRY(read_stage("post_processor", "processors", [&](const std::string& type, const Json& step) -> Status {
        if (type == "TemplateProcessing") return read_template(step);
        if (type == "BertProcessing") return read_bert_processing(step);
        return type == "ByteLevel" ? Status() : unsupported(type);
    }));
    // The kind of vocabulary already says how to decode. These are the steps that agree with it.
    return read_stage("decoder", "decoders", [&](const std::string& type, const Json&) -> Status {
        for (const char* known : {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip", "WordPiece"}) {
            if (type == known) return {};
        }
        return unsupported(type);
    });
}

// tokenizer_config.json or special_tokens_map.json. What an earlier file has settled stays.
Status VocabularyReader::read_settings(const Json& settings) {
    for (const auto& entry : field(settings, "added_tokens_decoder").items()) {
        SKIFF_TRY(read_added_token(Json::parse(entry.key(), nullptr, false), entry.value()));
    }
    const auto named_token = [&](const char* key) -> Result<std::optional<Token>> {
        const Json& value = field(settings, key);
        if (value.is_null()) return std::optional<Token>();
        const std::string& piece = text_of(value.is_object() ? value.at("content") : value);
        if (piece.empty()) return std::optional<Token>();
        if (const std::optional<Token> token = find(piece)) return token;
        return fail("the {} '{:.60}' is not in the vocabulary", key, piece);
    };
    SKIFF_ASSIGN(const auto bos, named_token("bos_token"));
    SKIFF_ASSIGN(const auto eos, named_token("eos_token"));
    if (!vocabulary_.bos) vocabulary_.bos = bos;
    if (!vocabulary_.eos) vocabulary_.eos = eos;
    if (eos) vocabulary_.other_end_tokens.push_back(*eos);
    if (!has_template_) {
        vocabulary_.add_bos = flag(settings, "add_bos_token", vocabulary_.add_bos);
        vocabulary_.add_eos = flag(settings, "add_eos_token", vocabulary_.add_eos);
    }
    return {};
}

// generation_config.json or config.json. Their ids are often defaults left over from another vocabulary.
Status VocabularyReader::read_token_ids(const Json& config) {
    const auto tokens_of = [&](const char* key) {
        std::vector<Token> tokens;
        for (const Json& value : field(config, key)) {  // one id, or a list
            if (const auto id = value.get<double>(); id >= 0 && id < static_cast<double>(vocabulary_.pieces.size())) {
                tokens.push_back(static_cast<Token>(id));
            } else {
                log_message(LogLevel::info, "ignoring {} {}, which is outside the vocabulary", key, id);
            }
        }
        return tokens;
    };
    if (const auto bos = tokens_of("bos_token_id"); !vocabulary_.bos && !bos.empty()) vocabulary_.bos = bos.front();
    for (const Token token : tokens_of("eos_token_id")) {
        if (!vocabulary_.eos) vocabulary_.eos = token;
        vocabulary_.other_end_tokens.push_back(token);
    }
    vocabulary_.suppressed_tokens = tokens_of("suppress_tokens");
    return {};
}

// sentence_bert_config.json
Status VocabularyReader::read_sentence_settings(const Json& settings) {
    if (!flag(settings, "do_lower_case")) return {};
    if (vocabulary_.kind != VocabularyKind::word_piece) return fail("'do_lower_case' is supported only with WordPiece");
    vocabulary_.word_piece.lowercase = true;
    return {};
}

// Calls `read` on a JSON file; on null if there is no such file.
template <class Read>
Status with_json(const std::string& path, Read read) {
    Json json;
    SKIFF_TRY(read_json(path, json));
    return reading(path, [&] { return read(json); });
}

}  // namespace

Result<Vocabulary> read_folder_vocabulary(const std::string& folder) {
    if (!exists(folder + "/tokenizer.json")) {
        const bool has_other =
            exists(folder + "/tokenizer.model") || exists(folder + "/vocab.json") || exists(folder + "/vocab.txt");
        return fail("{} has no tokenizer.json{}", folder,
                    has_other ? "; transformers' save_pretrained() makes one from the files that are there" : "");
    }
    VocabularyReader reader;
    SKIFF_TRY(with_json(folder + "/tokenizer.json", [&](const Json& json) { return reader.read_tokenizer(json); }));
    for (const char* name : {"/tokenizer_config.json", "/special_tokens_map.json"}) {
        SKIFF_TRY(with_json(folder + name, [&](const Json& json) { return reader.read_settings(json); }));
    }
    SKIFF_TRY(with_json(folder + "/sentence_bert_config.json",
                        [&](const Json& json) { return reader.read_sentence_settings(json); }));
    const char* config = exists(folder + "/generation_config.json") ? "/generation_config.json" : "/config.json";
    SKIFF_TRY(with_json(folder + config, [&](const Json& json) { return reader.read_token_ids(json); }));
    return reader.take();
}

Result<std::optional<std::string>> read_folder_chat_template(const std::string& folder) {
    std::optional<std::string> source;
    if (const std::string path = folder + "/chat_template.jinja"; exists(path)) {
        SKIFF_ASSIGN(source, read_text_file(path));
        return source;
    }
    const auto read = [&](const Json& settings) -> Status {
        const Json& templates = field(settings, "chat_template");
        if (templates.is_array()) {
            for (const Json& named : templates) {
                if (named.at("name") == "default") source = text_of(named.at("template"));
            }
            if (!source && !templates.empty()) return fail("none of the chat templates is named 'default'");
        } else if (!templates.is_null()) {
            source = text_of(templates);
        }
        return {};
    };
    // Models that also take images may keep it only in the second.
    for (const char* name : {"/tokenizer_config.json", "/chat_template.json"})
        if (!source) SKIFF_TRY(with_json(folder + name, read));
    return source;
}

}  // namespace skiff
