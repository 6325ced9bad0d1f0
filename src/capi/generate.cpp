// From a prompt or a conversation, and its options, to a request for the engine.
#include "capi/conversation.h"
#include "capi/model.h"
#include "capi/stream.h"
#include "text/json.h"

namespace skiff::capi {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t first_generate_options_size = offsetof(skiff_generate_options, template_variables) + sizeof(void*);

skiff_generate_options generate_defaults() {
    const SamplingParams sampling;
    return {.max_tokens = -1,
            .seed = -1,
            .temperature = sampling.temperature,
            .top_k = sampling.top_k,
            .top_p = sampling.top_p,
            .min_p = sampling.min_p,
            .repeat_last_n = sampling.repeat_last_n,
            .repeat_penalty = sampling.repeat_penalty};
}

Result<Request> read_request(const skiff_generate_options& options) {
    if (options.max_tokens < -1) return fail("max_tokens is {}, which is below -1", options.max_tokens);
    if (options.seed < -1) return fail("seed is {}, which is below -1", options.seed);
    if (options.json_schema && options.grammar) return fail("give either a JSON Schema or a grammar, not both");
    Request request = {.sampling = {.repeat_last_n = options.repeat_last_n,
                                    .repeat_penalty = options.repeat_penalty,
                                    .frequency_penalty = options.frequency_penalty,
                                    .presence_penalty = options.presence_penalty,
                                    .top_k = options.top_k,
                                    .top_p = options.top_p,
                                    .min_p = options.min_p,
                                    .temperature = options.temperature},
                       .max_tokens = options.max_tokens};
    if (options.seed >= 0) request.sampling.seed = options.seed;
    SKIFF_ASSIGN(const auto stops, read_array(options.stop, options.stop_count, "stop"));
    for (const char* stop : stops) {
        if (!stop || !*stop) return fail("stop string {} is empty", request.stop_strings.size());
        request.stop_strings.emplace_back(stop);
    }
    return request;
}

// Null without a text.
Result<Json> read_json_option(const char* text, std::string_view what) {
    if (!text) return Json();
    return parse_bounded_json(text, what);
}

// What is left to do for a prompt that is not a chat.
Status constrain_plainly(const skiff_model& model, const skiff_generate_options& options, Request& request) {
    if (options.tools || options.tool_choice != SKIFF_TOOLS_AUTO || options.tool_name || options.template_variables)
        return fail("tools and template variables are only for a chat");
    if (options.grammar) {
        SKIFF_ASSIGN(request.grammar, model.grammars.from_gbnf(options.grammar));
    } else if (options.json_schema) {
        SKIFF_ASSIGN(const Json schema, parse_bounded_json(options.json_schema, "the JSON Schema"));
        SKIFF_ASSIGN(request.grammar, model.grammars.from_json_schema(schema));
    }
    return {};
}

Result<ToolChoice> read_tool_choice(const skiff_generate_options& options) {
    if (options.tool_name && options.tool_choice == SKIFF_TOOLS_NONE)
        return fail("a tool is named, but the tool choice allows none");
    switch (options.tool_choice) {
        case SKIFF_TOOLS_AUTO: return ToolChoice::automatic;
        case SKIFF_TOOLS_NONE: return ToolChoice::none;
        case SKIFF_TOOLS_REQUIRED: return ToolChoice::required;
        default: return fail("there is no tool choice {}", options.tool_choice);
    }
}

Result<PreparedChat> prepare_chat(const ChatFormat& format, const Json& messages,
                                  const skiff_generate_options& options) {
    if (messages.empty()) return fail("the conversation has no messages");
    SKIFF_ASSIGN(const Json tools, read_json_option(options.tools, "the list of tools"));
    SKIFF_ASSIGN(const Json schema, read_json_option(options.json_schema, "the JSON Schema"));
    SKIFF_ASSIGN(const Json variables, read_json_option(options.template_variables, "template_variables"));
    if (options.template_variables && !variables.is_object()) return fail("template_variables is not a JSON object");
    ChatRequest request = {.messages = &messages,
                           .tools = options.tools ? &tools : nullptr,
                           .variables = options.template_variables ? &variables : nullptr,
                           .json_schema = options.json_schema ? &schema : nullptr};
    SKIFF_ASSIGN(request.tool_choice, read_tool_choice(options));
    if (options.tool_name) request.named_tool = options.tool_name;
    if (options.grammar) request.gbnf = options.grammar;
    return format.prepare(request);
}

struct Order {
    skiff_generate_options options;
    Request request;
    std::shared_ptr<const ReplySyntax> syntax;
};

// `complete` gives the order its prompt and its grammar.
template <class Complete>
skiff_status start_stream(skiff_model* model, const skiff_generate_options* options, skiff_stream** stream,
                          const Complete& complete) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(stream, "stream"));
        SKIFF_TRY(require(model, "model"));
        SKIFF_TRY(model->check_process());
        if (!model->driver) return {fail("the model embeds texts, and generates none"), SKIFF_ERROR_UNSUPPORTED};
        Order order = {};
        SKIFF_ASSIGN(order.options, read_options(options, generate_defaults(), first_generate_options_size));
        SKIFF_ASSIGN(order.request, read_request(order.options));
        SKIFF_TRY(complete(order));
        SKIFF_TRY(model->driver->check(order.request));
        *stream = new skiff_stream(model->driver, std::move(order.request), std::move(order.syntax));
        return {};
    });
}

}  // namespace
}  // namespace skiff::capi

using namespace skiff;
using namespace skiff::capi;

void skiff_generate_options_init(skiff_generate_options* options, size_t size) {
    init_options(options, size, generate_defaults());
}

skiff_status skiff_generate(skiff_model* model, const char* prompt, size_t prompt_size,
                            const skiff_generate_options* options, skiff_stream** stream) {
    return start_stream(model, options, stream, [&](Order& order) -> Status {
        SKIFF_ASSIGN(const std::string_view text, read_text(prompt, prompt_size, "prompt"));
        const TextSegment whole = {.text = std::string(text), .trusted = true};
        SKIFF_ASSIGN(order.request.prompt, model->tokenizer.encode_segments({&whole, 1}, true));
        return constrain_plainly(*model, order.options, order.request);
    });
}

skiff_status skiff_generate_from_tokens(skiff_model* model, const skiff_token* prompt, size_t token_count,
                                        const skiff_generate_options* options, skiff_stream** stream) {
    return start_stream(model, options, stream, [&](Order& order) -> Status {
        SKIFF_ASSIGN(const std::span<const Token> tokens, read_array(prompt, token_count, "prompt"));
        order.request.prompt.assign(tokens.begin(), tokens.end());
        return constrain_plainly(*model, order.options, order.request);
    });
}

skiff_status skiff_chat(skiff_model* model, const skiff_conversation* conversation,
                        const skiff_generate_options* options, skiff_stream** stream) {
    return start_stream(model, options, stream, [&](Order& order) -> Outcome {
        SKIFF_TRY(require(conversation, "conversation"));
        SKIFF_TRY(outcome_of(model->chat, SKIFF_ERROR_UNSUPPORTED));
        SKIFF_ASSIGN(PreparedChat prepared, prepare_chat(*model->chat, conversation->messages, order.options));
        SKIFF_ASSIGN(order.request.prompt, model->tokenizer.encode_segments(prepared.prompt, true));
        order.request.grammar = std::move(prepared.grammar);
        order.request.markers = std::move(prepared.markers);
        order.syntax = std::move(prepared.syntax);
        return {};
    });
}
