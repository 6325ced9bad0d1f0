// What the routes know of the model. It does not change while the server runs.
#pragma once

#include <optional>
#include <string>

#include "engine/engine.h"
#include "gguf/model_file.h"
#include "text/reply/chat_format.h"

namespace skiff::server {

struct ModelSettings {
    std::string name;
    std::string path;
    std::optional<std::string> chat_template;
    std::string template_variables;  // a JSON object, or empty
    std::optional<bool> thinking;    // sets enable_thinking among them
    bool extract_reasoning = true;
    Request defaults;  // its max_tokens is also the most that a request gets
    std::string slot_folder;
};

// Those that frame a gap for the model to fill.
struct InfillTokens {
    std::optional<Token> prefix, suffix, middle, repository, file_separator;
};

struct ServedModel : ModelSettings {
    // Needs no weights, so that a bad template is found before they are read.
    static Result<ServedModel> create(const ModelFile& file, const Tokenizer& tokenizer, ModelSettings settings);

    Tokenizer tokenizer;
    GrammarCompiler grammars;
    std::optional<ChatFormat> chat;
    InfillTokens infill;
    std::string weight_type;  // that of most bytes

    // Set once the weights are loaded.
    ModelInfo info;
    ContextOptions options;
    std::string device;
    int64_t loaded_at = 0;  // Unix time
};

}  // namespace skiff::server
