#include "server/prompts.h"

#include <charconv>
#include <cmath>

namespace skiff::server {
namespace {

constexpr size_t max_stop_strings = 256, max_stop_bytes = 1024, max_logit_biases = 1 << 14;
constexpr int64_t max_int32 = std::numeric_limits<int32_t>::max();

void add_bias(const std::vector<Token>& tokens, const Field& bias, std::vector<LogitBias>& biases) {
    const float value = bias.json() == false ? -INFINITY : bias.required().number(0);
    for (const Token token : tokens) biases.push_back({token, value});
}

// {"15043": 1}, or llama-server's [[15043, 1], ["Hello", false]].
void read_logit_bias(const Call& call, const Field& field, std::vector<LogitBias>& biases) {
    if (field.is_object()) {
        for (const auto& [key, value] : field.json().items()) {
            Token token = 0;
            const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
            if (error != std::errc() || end != key.data() + key.size()) field[key].reject("is not a token id");
            add_bias({token}, field[key], biases);
        }
        return;
    }
    for (const Field& entry : field.items()) {
        const std::vector<Field> pair = entry.items();
        if (pair.size() != 2) return entry.reject("must be a token and its bias");
        add_bias(pair[0].is_text() ? read_tokens(call, pair[0], {false, true})
                                   : std::vector{pair[0].token(call.model.info.vocabulary_size)},
                 pair[1], biases);
    }
    if (biases.size() > max_logit_biases) field.reject(fmt::format("has more than {} tokens", max_logit_biases));
}

void read_sampling(const Call& call, const Field& from, SamplingParams& sampling) {
    sampling.temperature = from["temperature"].number(sampling.temperature);
    sampling.top_k = static_cast<int32_t>(from["top_k"].integer(sampling.top_k, -1, max_int32));
    sampling.top_p = from["top_p"].number(sampling.top_p);
    sampling.min_p = from["min_p"].number(sampling.min_p);
    sampling.repeat_last_n = static_cast<int32_t>(from["repeat_last_n"].integer(sampling.repeat_last_n, -1, max_int32));
    // No more can be seen, and the sampler takes memory for this many.
    sampling.repeat_last_n = std::min(sampling.repeat_last_n, static_cast<int32_t>(call.model.options.context_tokens));
    sampling.repeat_penalty = from.either({"repeat_penalty", "repetition_penalty"}).number(sampling.repeat_penalty);
    sampling.presence_penalty = from["presence_penalty"].number(sampling.presence_penalty);
    sampling.frequency_penalty = from["frequency_penalty"].number(sampling.frequency_penalty);
    if (const Field field = from["seed"]) {
        const int64_t seed = field.integer(-1, std::numeric_limits<int64_t>::min());
        sampling.seed = seed == -1 || seed == UINT32_MAX ? std::nullopt : std::optional<uint64_t>(seed);
    }
    read_logit_bias(call, from["logit_bias"], sampling.logit_bias);
}

bool starts_the_answer(const Json& message) {
    return message.value("role", Json()) == "assistant" && message.value("tool_calls", Json()).empty() &&
           message.value("content", Json()).is_string();
}

Status cut_at(std::vector<TextSegment>& prompt, std::string_view mark) {
    for (size_t i = 0; i < prompt.size(); i++) {
        const size_t found = prompt[i].text.find(mark);
        if (found == std::string::npos) continue;
        prompt[i].text.resize(found);
        prompt.resize(i + 1);
        return {};
    }
    return fail("the chat template does not show the assistant's last message, so it cannot be continued");
}

}  // namespace

Generation read_settings(const Call& call, const Field& from) {
    Generation generation = {.settings = call.model.defaults};
    Request& settings = generation.settings;
    read_sampling(call, from, settings.sampling);

    const int64_t wanted =
        from.either({"max_completion_tokens", "n_predict", "max_tokens", "max_output_tokens", "num_predict"})
            .integer(-1, -2);
    if (wanted >= 0 && (settings.max_tokens < 0 || wanted < settings.max_tokens)) settings.max_tokens = wanted;

    const Field stops = from.either({"stop", "stop_sequences"});
    for (const Field& stop : stops.one_or_more()) {
        if (settings.stop_strings.emplace_back(stop.text()).size() > max_stop_bytes)
            stop.reject(fmt::format("is longer than {} bytes", max_stop_bytes));
    }
    if (settings.stop_strings.size() > max_stop_strings)
        stops.reject(fmt::format("has more than {} strings", max_stop_strings));

    settings.ignore_end_of_generation = from["ignore_eos"].boolean(settings.ignore_end_of_generation);
    settings.reuse_prefix = from["cache_prompt"].boolean(true);
    generation.slot = static_cast<int>(from["id_slot"].integer(-1, -1, call.model.options.sequences - 1));
    generation.stream = call.body["stream"].boolean(call.api == Api::ollama);
    return generation;
}

AnswerShape read_format(const Field& format) {
    const std::string type = format["type"].choice({"text", "json_object", "json_schema"});
    if (type == "text") return {};
    const Field schema = format["json_schema"] ? format["json_schema"]["schema"] : format["schema"];
    if (type == "json_schema") schema.required();
    return schema ? AnswerShape{schema.json()} : AnswerShape::any_object();
}

AnswerShape read_shape(const Field& body) {
    AnswerShape shape = read_format(body["response_format"]);
    if (const Field schema = body["json_schema"]) shape.json_schema = schema.json();
    if (std::string gbnf = body["grammar"].text(); !gbnf.empty()) shape.gbnf = std::move(gbnf);
    if (shape.json_schema && shape.gbnf) body["grammar"].reject("cannot go with a JSON schema");
    return shape;
}

Status constrain(const Call& call, const AnswerShape& shape, Generation& generation) {
    SKIFF_TRY(call.fields);
    if (!shape.gbnf && !shape.json_schema) return {};
    const GrammarCompiler& grammars = call.model.grammars;
    SKIFF_ASSIGN(generation.settings.grammar,
                 shape.gbnf ? grammars.from_gbnf(*shape.gbnf) : grammars.from_json_schema(*shape.json_schema));
    return {};
}

Chat::Chat(const Call& call)
    : variables(Json::parse(call.model.template_variables)), extract_reasoning(call.model.extract_reasoning) {
    if (const Json* more = call.body["chat_template_kwargs"].object()) variables.update(*more);
    if (const Field format = call.body["reasoning_format"])
        extract_reasoning = format.choice({"auto", "deepseek", "none"}) != "none";
}

void Chat::add_message(std::string_view role, std::string content) {
    messages.push_back({{"role", role}, {"content", std::move(content)}});
}

Json& Chat::assistant_message() {
    if (messages.empty() || messages.back()["role"] != "assistant") add_message("assistant", "");
    return messages.back();
}

void Chat::add_call(std::string id, std::string name, const Json& arguments) {
    const Json function = {{"name", std::move(name)}, {"arguments", arguments.is_null() ? Json::object() : arguments}};
    assistant_message()["tool_calls"].push_back({{"id", std::move(id)}, {"type", "function"}, {"function", function}});
}

void Chat::add_result(std::string call_id, std::string content) {
    add_message("tool", std::move(content));
    messages.back()["tool_call_id"] = std::move(call_id);
}

void Chat::add_tool(const Field& name, const Field& description, const Field& parameters) {
    Json function = {{"name", name.required().text()}, {"description", description.text()}};
    function["parameters"] =
        parameters.object() ? parameters.json() : Json{{"type", "object"}, {"properties", Json::object()}};
    tools.push_back({{"type", "function"}, {"function", std::move(function)}});
}

void Chat::read_tool_choice(const Field& field) {
    if (field.is_object()) {
        field["type"].choice({"function"});
        named_tool = (field["function"] ? field["function"] : field)["name"].required().text();
        tool_choice = ToolChoice::required;
    } else if (const std::string name = field.choice({"auto", "none", "required"}); name != "auto") {
        tool_choice = name == "none" ? ToolChoice::none : ToolChoice::required;
    }
}

void Chat::set_effort(const Field& effort) {
    if (!effort) return;
    variables["enable_thinking"] = effort.text() != "none";
    if (effort.text() != "none") variables["reasoning_effort"] = effort.text();
}

std::string read_content(const Field& content) {
    if (!content.is_list()) return content.text();
    std::string text;
    for (const Field& part : content.items()) {
        const bool refusal = part["type"].choice({"text", "input_text", "output_text", "reasoning_text", "summary_text",
                                                  "refusal"}) == "refusal";
        text += (text.empty() ? "" : "\n") + part[refusal ? "refusal" : "text"].required().text();
    }
    return text;
}

Result<PreparedChat> render(const Call& call, Chat chat) {
    SKIFF_TRY(call.fields);
    if (!call.model.chat) return fail("the model has no chat template: give one with --chat-template-file");
    // Only the template knows what stands before a message's text, so it is rendered whole, and cut at a mark.
    std::string mark;
    if (chat.add_generation_prompt && !chat.messages.empty() && starts_the_answer(chat.messages.back())) {
        auto& start = chat.messages.back()["content"].get_ref<std::string&>();
        if (start.empty()) {
            chat.messages.erase(chat.messages.size() - 1);
        } else {
            mark = random_id("");
            start += mark;
        }
    }
    if (!mark.empty() && (chat.shape.json_schema || chat.shape.gbnf || chat.tool_choice == ToolChoice::required))
        return fail("a last message of the assistant's cannot be continued under a format or a required tool");

    const ChatRequest request = {.messages = &chat.messages,
                                 .tools = chat.tools.empty() ? nullptr : &chat.tools,
                                 .variables = &chat.variables,
                                 .add_generation_prompt = chat.add_generation_prompt && mark.empty(),
                                 .tool_choice = chat.tool_choice,
                                 .named_tool = chat.named_tool,
                                 .parallel_calls = chat.parallel_calls,
                                 .json_schema = chat.shape.json_schema ? &*chat.shape.json_schema : nullptr,
                                 .gbnf = chat.shape.gbnf,
                                 .extract_reasoning = chat.extract_reasoning};
    SKIFF_ASSIGN(PreparedChat prepared, call.model.chat->prepare(request));
    if (mark.empty()) return prepared;
    SKIFF_TRY(cut_at(prepared.prompt, mark));
    return PreparedChat{std::move(prepared.prompt)};
}

Status set_chat(const Call& call, Chat chat, Generation& generation) {
    SKIFF_ASSIGN(PreparedChat prepared, render(call, std::move(chat)));
    SKIFF_ASSIGN(generation.prompts.emplace_back(), call.model.tokenizer.encode_segments(prepared.prompt, true));
    generation.settings.grammar = std::move(prepared.grammar);
    if (prepared.syntax) generation.settings.markers = std::move(prepared.markers);
    generation.syntax = std::move(prepared.syntax);
    return {};
}

std::vector<Token> read_tokens(const Call& call, const Field& prompt, EncodeOptions options) {
    std::vector<Token> tokens;
    for (const Field& part : prompt.one_or_more()) {
        if (!part.is_text()) {
            tokens.push_back(part.token(call.model.info.vocabulary_size));
        } else if (const auto encoded = call.model.tokenizer.encode(part.text(), options)) {
            tokens.insert(tokens.end(), encoded->begin(), encoded->end());
        } else {
            part.reject(fmt::format("cannot be tokenized: {}", encoded.error().message));
        }
        options.add_special = false;
    }
    return tokens;
}

std::vector<Field> split_prompts(const Field& prompts) {
    const Json& json = prompts.required().json();
    if (json.empty()) prompts.reject("is empty");
    const auto is_number = [](const Json& item) { return item.is_number(); };
    return prompts.is_list() && std::none_of(json.begin(), json.end(), is_number) ? prompts.items()
                                                                                  : std::vector{prompts};
}

std::vector<std::vector<Token>> read_prompts(const Call& call, const Field& prompts) {
    const Tokenizer& tokenizer = call.model.tokenizer;
    const Result<std::vector<Token>> start = tokenizer.encode_segments({}, true);
    std::vector<std::vector<Token>> all;
    for (const Field& prompt : split_prompts(prompts)) {
        std::vector<Token>& tokens = all.emplace_back(read_tokens(call, prompt, {false, true}));
        const bool text_first =
            prompt.is_list() ? !prompt.json().empty() && prompt.json()[0].is_string() : prompt.is_text();
        if (text_first && start && (tokens.empty() || tokens[0] != tokenizer.bos()))
            tokens.insert(tokens.begin(), start->begin(), start->end());
        if (text_first && tokens.empty() && tokenizer.bos()) tokens.push_back(*tokenizer.bos());
    }
    return all;
}

Status set_gap(const Call& call, const Gap& gap, Generation& generation) {
    const InfillTokens& marks = call.model.infill;
    if (!marks.prefix || !marks.suffix || !marks.middle)
        return fail("the model cannot fill a gap: its vocabulary lacks the tokens for that");
    SKIFF_ASSIGN(std::vector<Token> tokens, call.model.tokenizer.encode_segments({}, true));
    const auto add = [&](std::optional<Token> mark, const std::string& text) -> Status {
        SKIFF_ASSIGN(const std::vector<Token> encoded, call.model.tokenizer.encode(text, {.add_special = false}));
        if (mark) tokens.push_back(*mark);
        tokens.insert(tokens.end(), encoded.begin(), encoded.end());
        return {};
    };
    if (!gap.files.empty() && marks.repository) SKIFF_TRY(add(marks.repository, "project\n"));
    for (const auto& [name, text] : gap.files)
        SKIFF_TRY(add(marks.file_separator, fmt::format("{}\n{}\n", name, text)));
    if (!gap.files.empty() && marks.file_separator) SKIFF_TRY(add(marks.file_separator, "file\n"));
    SKIFF_TRY(add(marks.prefix, gap.prefix + gap.start));
    SKIFF_TRY(add(marks.suffix, gap.suffix));
    tokens.push_back(*marks.middle);
    generation.prompts = {std::move(tokens)};
    return {};
}

}  // namespace skiff::server
