// Reads what the APIs have in common: sampling settings, and the kinds of prompt.
#pragma once

#include "server/generation.h"

namespace skiff::server {

constexpr int64_t max_top_log_probabilities = 100;

// The server's defaults, changed by those of OpenAI's, llama-server's and Ollama's settings that `from` has.
Generation read_settings(const Call& call, const Field& from);

// What an answer must look like. At most one is set.
struct AnswerShape {
    std::optional<Json> json_schema;
    std::optional<std::string> gbnf;

    static AnswerShape any_object() { return {Json{{"type", "object"}}}; }
};

// OpenAI's `response_format`, or its likes in the Responses and Anthropic APIs.
AnswerShape read_format(const Field& format);
// From `response_format`, `json_schema` or `grammar`.
AnswerShape read_shape(const Field& body);
// For prompts that are not chats.
Status constrain(const Call& call, const AnswerShape& shape, Generation& generation);

// A conversation in the shapes of OpenAI's chat completions.
struct Chat {
    // Starts with the server's template variables and the request's `chat_template_kwargs`.
    explicit Chat(const Call& call);

    void add_message(std::string_view role, std::string content);
    // Reasoning, text and calls that follow one another make one message.
    Json& assistant_message();
    void add_call(std::string id, std::string name, const Json& arguments);
    void add_result(std::string call_id, std::string content);
    void add_tool(const Field& name, const Field& description, const Field& parameters);
    // "auto", "none", "required" or an object that names a function.
    void read_tool_choice(const Field& field);
    void set_effort(const Field& effort);

    Json messages = Json::array(), tools = Json::array(), variables;
    ToolChoice tool_choice = ToolChoice::automatic;
    std::optional<std::string> named_tool;
    bool parallel_calls = true;
    bool add_generation_prompt = true;
    bool extract_reasoning;
    AnswerShape shape;
};

// A string, or the text of a list of parts. Images and the like are refused.
std::string read_content(const Field& content);

// A last message of the assistant's is the start of the answer.
Result<PreparedChat> render(const Call& call, Chat chat);
// Sets the prompt, the grammar and the syntax of the reply.
Status set_chat(const Call& call, Chat chat, Generation& generation);

// Text, or a list of token ids and texts. Only a text in first place gets the tokens that begin a prompt.
std::vector<Token> read_tokens(const Call& call, const Field& prompt, EncodeOptions options);
// One prompt, or a list of them.
std::vector<Field> split_prompts(const Field& prompts);
std::vector<std::vector<Token>> read_prompts(const Call& call, const Field& prompts);

struct Gap {
    std::string prefix, suffix, start;                       // `start` is what the answer goes on from
    std::vector<std::pair<std::string, std::string>> files;  // the names and texts of others
};

// Sets the prompt that has the model fill the gap.
Status set_gap(const Call& call, const Gap& gap, Generation& generation);

}  // namespace skiff::server
