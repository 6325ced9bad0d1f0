#include "server/served_model.h"

#include <algorithm>
#include <map>

#include "server/json.h"

namespace skiff::server {
namespace {

// By the file's word, or else by the spellings that families use.
std::optional<Token> find_infill_token(const ModelFile& file, const Tokenizer& tokenizer, std::string_view kind,
                                       std::initializer_list<std::string_view> spellings) {
    const Result<int64_t> id = file.metadata().get_int(fmt::format("tokenizer.ggml.fim_{}_token_id", kind));
    if (id && *id >= 0 && *id < tokenizer.size()) return static_cast<Token>(*id);
    for (Token token = 0; token < tokenizer.size(); token++)
        if (std::ranges::count(spellings, tokenizer.bytes(token, ControlTokens::shown)) > 0) return token;
    return std::nullopt;
}

InfillTokens find_infill_tokens(const ModelFile& file, const Tokenizer& tokenizer) {
    const auto find = [&](std::string_view kind, std::initializer_list<std::string_view> spellings) {
        return find_infill_token(file, tokenizer, kind, spellings);
    };
    return {find("pre", {"<|fim_prefix|>", "<fim_prefix>", "<|code_prefix|>", "<｜fim▁begin｜>", " <PRE>"}),
            find("suf", {"<|fim_suffix|>", "<fim_suffix>", "<|code_suffix|>", "<｜fim▁hole｜>", " <SUF>"}),
            find("mid", {"<|fim_middle|>", "<fim_middle>", "<|code_middle|>", "<｜fim▁end｜>", " <MID>"}),
            find("rep", {"<|repo_name|>", "<repo_name>"}), find("sep", {"<|file_sep|>", "<file_sep>"})};
}

std::string main_weight_type(const ModelFile& file) {
    std::map<Format, int64_t> bytes;
    for (const StoredTensor& tensor : file.tensors()) bytes[tensor.format] += tensor.byte_size();
    const auto most = std::ranges::max_element(bytes, {}, &std::pair<const Format, int64_t>::second);
    return most == bytes.end() ? "" : std::string(info(most->first).name);
}

}  // namespace

Result<ServedModel> ServedModel::create(const ModelFile& file, const Tokenizer& tokenizer, ModelSettings settings) {
    if (settings.template_variables.empty()) settings.template_variables = "{}";
    SKIFF_ASSIGN(Json variables, parse_object(settings.template_variables, "--chat-template-kwargs"));
    if (settings.thinking) variables["enable_thinking"] = *settings.thinking;
    settings.template_variables = compact_json(variables);

    ServedModel model = {std::move(settings), tokenizer, GrammarCompiler(tokenizer)};
    model.infill = find_infill_tokens(file, tokenizer);
    model.weight_type = main_weight_type(file);
    if (model.chat_template) {
        SKIFF_ASSIGN(model.chat, ChatFormat::create(*model.chat_template, model.grammars));
    }
    return model;
}

}  // namespace skiff::server
