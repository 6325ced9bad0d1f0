// Ollama's API, but for its embeddings. Whatever model a request names, it gets the one that is loaded.
#include "base/crc64.h"
#include "server/api/routes.h"

namespace skiff::server {
namespace {

// Clients decide by it whether to send tools, schemas and `think`.
constexpr const char* ollama_api_version = "0.12.11";

void refuse_images(const Field& holder) {
    if (!holder["images"].items().empty()) holder["images"].reject("is not supported: the model takes only text");
}

void read_ollama_messages(const Field& messages, Chat& chat) {
    for (const Field& message : messages.items()) {
        refuse_images(message);
        chat.add_message(message["role"].required().text(), message["content"].text());
        if (message["thinking"]) chat.messages.back()["reasoning_content"] = message["thinking"].text();
        if (message["tool_call_id"]) chat.messages.back()["tool_call_id"] = message["tool_call_id"].text();
        if (message["tool_name"]) chat.messages.back()["name"] = message["tool_name"].text();
        for (const Field& tool_call : message["tool_calls"].items()) {
            const Field function = tool_call["function"];
            chat.add_call(tool_call["id"].text(), function["name"].required().text(), function["arguments"].json());
        }
    }
}

AnswerShape read_ollama_format(const Field& format) {
    if (format.is_object()) return {format.json()};
    return format.choice({"", "json"}) == "json" ? AnswerShape::any_object() : AnswerShape();
}

Chat start_ollama_chat(const Call& call) {
    Chat chat(call);
    if (const Field think = call.body["think"]; think.is_text())
        chat.set_effort(think);
    else if (think)
        chat.variables["enable_thinking"] = think.boolean();
    chat.shape = read_ollama_format(call.body["format"]);
    return chat;
}

Generation read_ollama_settings(const Call& call) {
    Generation generation = read_settings(call, call.body["options"]);
    if (call.body["logprobs"].boolean())
        generation.settings.top_log_probabilities = call.body["top_logprobs"].integer(0, 0, max_top_log_probabilities);
    return generation;
}

class OllamaWriter : public Writer {
public:
    OllamaWriter(const Call& call, bool chat)
        : tokenizer_(call.model.tokenizer), model_(call.body["model"].text(call.model.name)), chat_(chat) {
        constexpr size_t longest_name = 1024;  // every line of a stream repeats it
        if (model_.size() > longest_name)
            call.body["model"].reject(fmt::format("must have at most {} bytes", longest_name));
    }

    Json whole(std::span<const Answer> answers) override {
        const Answer& answer = answers[0];
        Json json = line(answer.text(Block::Kind::content), answer.text(Block::Kind::reasoning), answer.tokens);
        add_calls(json, answer);
        return with_totals(std::move(json), answer);
    }

    std::string update(const Update& update) override {
        std::string content, reasoning;
        for (const Addition& addition : update.additions) {
            const Block::Kind kind = update.answer.blocks[addition.block].kind;
            if (kind != Block::Kind::call) (kind == Block::Kind::content ? content : reasoning) += addition.text;
        }
        const Json json = line(content, reasoning, update.tokens);
        return content.empty() && reasoning.empty() && !json.contains("logprobs") ? "" : compact_json(json) + "\n";
    }

    // Calls are sent whole.
    std::string close(std::span<const Answer> answers) override {
        Json calls = line("", "", {});
        add_calls(calls, answers[0]);
        return (answers[0].has_calls() ? compact_json(calls) + "\n" : "") +
               compact_json(with_totals(line("", "", {}), answers[0])) + "\n";
    }

    std::string failure(const Json& error) override { return compact_json(error) + "\n"; }

    // A request without a prompt only asks for the model to be loaded.
    Json loaded() const {
        Json json = line("", "", {});
        json.update({{"done", true}, {"done_reason", "load"}});
        return json;
    }

private:
    Json line(const std::string& content, const std::string& reasoning, std::span<const SampledToken> tokens) const {
        Json json = {{"model", model_}, {"created_at", iso_time(unix_time())}, {"done", false}};
        if (!tokens.empty() && tokens[0].log_probabilities)
            json["logprobs"] = log_probabilities_json(tokenizer_, tokens);
        Json& holder = chat_ ? json["message"] : json;
        if (chat_) holder["role"] = "assistant";
        holder[chat_ ? "content" : "response"] = content;
        if (!reasoning.empty()) holder["thinking"] = reasoning;
        return json;
    }

    static void add_calls(Json& json, const Answer& answer) {
        for (const Block& block : answer.blocks) {
            if (block.kind != Block::Kind::call) continue;
            const Result<Json> arguments = parse_object(block.text, "the arguments");
            if (!arguments) continue;  // the answer was cut off within them
            const Json function = {{"index", block.call}, {"name", block.name}, {"arguments", *arguments}};
            json["message"]["tool_calls"].push_back({{"id", block.id}, {"function", function}});
        }
    }

    Json with_totals(Json json, const Answer& answer) const {
        const auto nanoseconds = [](double seconds) { return static_cast<int64_t>(seconds * 1e9); };
        const Completion& counts = answer.completion;
        json.update({{"done", true},
                     {"done_reason", answer.cut_off() ? "length" : "stop"},
                     {"total_duration", std::chrono::nanoseconds(std::chrono::steady_clock::now() - start_).count()},
                     {"load_duration", 0},
                     {"prompt_eval_count", counts.prompt_tokens},
                     {"prompt_eval_duration", nanoseconds(counts.prompt_seconds)},
                     {"eval_count", counts.generated_tokens},
                     {"eval_duration", nanoseconds(counts.generation_seconds)}});
        return json;
    }

    const Tokenizer& tokenizer_;
    std::string model_;
    bool chat_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

Json ollama_details(const ServedModel& model) {
    const auto count = static_cast<double>(model.info.parameters);
    std::string type = model.weight_type;
    for (char& letter : type) letter = static_cast<char>(std::toupper(letter));
    return {{"parent_model", ""},
            {"format", "gguf"},
            {"family", model.info.family},
            {"families", Json::array({model.info.family})},
            {"parameter_size", count < 1e9 ? fmt::format("{:.2f}M", count / 1e6) : fmt::format("{:.1f}B", count / 1e9)},
            {"quantization_level", type}};
}

}  // namespace

Status ollama_chat(Call& call) {
    Generation generation = read_ollama_settings(call);
    Chat chat = start_ollama_chat(call);
    read_ollama_messages(call.body["messages"], chat);
    for (const Field& tool : call.body["tools"].items()) {
        const Field function = tool["function"];
        chat.add_tool(function["name"], function["description"], function["parameters"]);
    }
    auto writer = std::make_unique<OllamaWriter>(call, true);
    if (chat.messages.empty() && call.fields) return call.reply(writer->loaded());
    SKIFF_TRY(set_chat(call, std::move(chat), generation));
    return generate(call, generation, std::move(writer));
}

Status ollama_generate(Call& call) {
    const Field& body = call.body;
    refuse_images(body);
    for (const char* name : {"template", "context"}) {
        const Field field = body[name];
        if (field.is_text() ? !field.text().empty() : !field.json().empty())
            field.reject("is not supported: use /api/chat, or 'raw'");
    }
    Generation generation = read_ollama_settings(call);
    Chat chat = start_ollama_chat(call);
    const std::string prompt = body["prompt"].text(), suffix = body["suffix"].text();
    auto writer = std::make_unique<OllamaWriter>(call, false);
    if (prompt.empty() && suffix.empty() && call.fields) return call.reply(writer->loaded());

    if (suffix.empty() && call.model.chat && !body["raw"].boolean()) {
        if (const std::string system = body["system"].text(); !system.empty()) chat.add_message("system", system);
        chat.add_message("user", prompt);
        SKIFF_TRY(set_chat(call, std::move(chat), generation));
    } else {
        if (suffix.empty())
            generation.prompts = read_prompts(call, body["prompt"]);
        else
            SKIFF_TRY(set_gap(call, {prompt, suffix}, generation));
        SKIFF_TRY(constrain(call, chat.shape, generation));
    }
    return generate(call, generation, std::move(writer));
}

Status ollama_tags(Call& call) {
    const ServedModel& model = call.model;
    const std::string identity = fmt::format("{} {}", model.path, model.info.stored_bytes);
    const Json entry = {{"name", model.name},
                        {"model", model.name},
                        {"modified_at", iso_time(model.loaded_at)},
                        {"size", model.info.stored_bytes},
                        {"digest", fmt::format("{:0<64x}", crc64(std::as_bytes(std::span(identity))))},
                        {"context_length", model.options.context_tokens},
                        {"details", ollama_details(model)}};
    return call.reply({{"models", Json::array({entry})}});
}

Status ollama_show(Call& call) {
    const ServedModel& model = call.model;
    const std::string source = model.chat_template.value_or("");
    const auto mentions = [&](std::string_view word) { return source.find(word) != std::string::npos; };
    Json capabilities = Json::array({call.service.embeddings ? "embedding" : "completion"});
    if (mentions("tools")) capabilities.push_back("tools");
    if (mentions("think")) capabilities.push_back("thinking");
    if (call.service.scheduler && model.infill.middle) capabilities.push_back("insert");
    Json info = {{"general.architecture", model.info.family},
                 {"general.basename", model.name},
                 {"general.parameter_count", model.info.parameters},
                 {model.info.family + ".context_length", model.options.context_tokens}};
    if (call.service.embeddings) info[model.info.family + ".embedding_length"] = model.info.output_size;
    return call.reply({{"modelfile", ""},
                       {"parameters", fmt::format("num_ctx {}", model.options.context_tokens)},
                       {"template", source},
                       {"details", ollama_details(model)},
                       {"model_info", info},
                       {"capabilities", capabilities},
                       {"modified_at", iso_time(model.loaded_at)}});
}

Status ollama_version(Call& call) { return call.reply({{"version", ollama_api_version}}); }

}  // namespace skiff::server
