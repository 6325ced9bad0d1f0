#include "fuzz/parsers.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "backends/builtin.h"
#include "device/registry.h"
#include "engine/state_file.h"
#include "engine/vocabulary.h"
#include "fuzz/servers.h"
#include "gguf/hf/safetensors.h"
#include "kernels/script.h"
#include "remote/session.h"
#include "text/chat_template.h"
#include "text/grammar_support.h"
#include "text/jinja/template.h"
#include "text/jinja/value.h"
#include "text/json.h"
#include "text/reply/chat_format.h"
#include "text/reply/reply_parser.h"
#include "text/tokenizer_json.h"

namespace skiff::test {
namespace {

using Json = nlohmann::ordered_json;

const TemporaryFolder& folder() {
    static const TemporaryFolder made;
    return made;
}

std::string saved_as(const std::string& name, std::string_view input) {
    std::ofstream(folder() / name, std::ios::binary) << input;
    return folder() / name;
}

const Tokenizer& byte_vocabulary() {
    static const Tokenizer bytes = tokenizer_with({});
    return bytes;
}

// It keeps no grammar, so that a fault depends on one input alone.
GrammarCompiler new_compiler() { return GrammarCompiler(byte_vocabulary(), 4 << 20); }

Status use(const Tokenizer& tokenizer) {
    SKIFF_ASSIGN(const auto tokens, tokenizer.encode("a ab <s>É 12\n", {.parse_special = true}));
    tokenizer.decode(tokens);
    return {};
}

// Only a string that has both a pattern and a length may be left with no way on, as docs/constraints.md says.
bool may_have_dead_ends(const Json& schema) {
    const std::string text = schema.dump();
    const auto has = [&](std::string_view word) { return text.find(word) != std::string::npos; };
    return has("Length\"") && (has("\"pattern\"") || has("\"format\""));
}

Status walk(const std::shared_ptr<const Grammar>& grammar, bool excuses_dead_ends) {
    const Tokenizer& bytes = byte_vocabulary();
    Constraint constraint(grammar);
    std::mt19937 random(1);
    for (int step = 0; step < 12; step++) {
        SKIFF_ASSIGN(const TokenMask mask, constraint.allowed());
        bool can_go_on = false;
        for (Token token = 0; token < bytes.size(); token++) can_go_on |= mask.allows(token);
        if (!can_go_on && excuses_dead_ends) return fail("a dead end");
        const Token token = random_allowed(mask, bytes, random);
        if (token == end_of_text) break;
        SKIFF_TRY(constraint.accept(token));
    }
    return {};
}

Status gguf_file(std::string_view input) {
    SKIFF_ASSIGN(const ModelFile file, ModelFile::open_gguf(saved_as("model.gguf", input)));
    for (const StoredTensor& tensor : file.tensors())
        if (can_decode(tensor.format)) SKIFF_TRY(tensor.load_floats());
    SKIFF_ASSIGN(const Tokenizer tokenizer, load_tokenizer(file));
    return use(tokenizer);
}

Status safetensors_file(std::string_view input) {
    SKIFF_TRY(hf::read_safetensors_file(saved_as("model.safetensors", input)));
    return {};
}

Status tokenizer_file(std::string_view input) {
    saved_as("tokenizer.json", input);
    SKIFF_ASSIGN(Vocabulary vocabulary, read_folder_vocabulary(folder().path()));
    SKIFF_ASSIGN(const Tokenizer tokenizer, Tokenizer::create(std::move(vocabulary)));
    return use(tokenizer);
}

Status jinja_source(std::string_view input) {
    SKIFF_ASSIGN(const jinja::Template parsed, jinja::Template::parse(input));
    const jinja::Limits small = {.steps = 20'000, .string_bytes = 1 << 16, .memory_bytes = 1 << 20, .nesting = 100};
    SKIFF_TRY(parsed.render([] { return jinja::Value::dict({}); }, {.limits = small}));
    return {};
}

Status gbnf_source(std::string_view input) {
    SKIFF_ASSIGN(const auto grammar, new_compiler().from_gbnf(input));
    return walk(grammar, false);
}

Status json_schema(std::string_view input) {
    SKIFF_ASSIGN(const Json schema, parse_bounded_json(input, "the schema"));
    SKIFF_ASSIGN(const auto grammar, new_compiler().from_json_schema(schema));
    return walk(grammar, may_have_dead_ends(schema));
}

// A style is told from the markers in its template.
const std::vector<ChatFormat>& chat_formats() {
    static const std::vector<ChatFormat> formats = [] {
        std::vector<ChatFormat> made;
        for (const std::string markers : {"<tool_call>", "<|channel|> <|message|>", "<|tool_call>call:", "｜DSML｜",
                                          "<｜tool▁calls▁begin｜> ```json", "<tool_call> <arg_key>",
                                          "<tool_call> <function= <parameter=", "[TOOL_CALLS] [ARGS]", "[TOOL_CALLS]",
                                          "<|start_header_id|> ipython"})
            made.push_back(must(ChatFormat::create(
                "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}{# " + markers + " #}",
                new_compiler())));
        return made;
    }();
    return formats;
}

// The first byte picks the style, here and below.
Status chat_request(std::string_view input) {
    if (input.empty()) return fail("no style");
    SKIFF_ASSIGN(const Json body, parse_bounded_json(input.substr(1), "the request"));
    if (!json_member(body, "messages")) return fail("no messages");
    const ChatFormat& format = chat_formats()[static_cast<uint8_t>(input[0]) % chat_formats().size()];
    SKIFF_ASSIGN(const PreparedChat chat,
                 format.prepare({.messages = json_member(body, "messages"),
                                 .tools = json_member(body, "tools"),
                                 .tool_choice = json_member(body, "tools") ? ToolChoice::required : ToolChoice::none}));
    return chat.grammar ? walk(chat.grammar, may_have_dead_ends(body)) : Status();
}

Status model_reply(std::string_view input) {
    static const auto syntaxes = [] {
        const Json messages = Json::parse(R"([{"role": "user", "content": "a"}])");
        const Json tools = Json::parse(R"([{"type": "function", "function": {"name": "f", "parameters":
            {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "array"}}}}}])");
        std::vector<std::shared_ptr<const ReplySyntax>> made;
        for (const ChatFormat& format : chat_formats())
            made.push_back(must(format.prepare({.messages = &messages, .tools = &tools})).syntax);
        return made;
    }();
    if (input.empty()) return fail("no style");
    const auto read_in_pieces = [&](size_t piece) {
        ReplyParser parser(syntaxes[static_cast<uint8_t>(input[0]) % syntaxes.size()]);
        for (size_t at = 1; at < input.size(); at += piece) parser.push(input.substr(at, piece));
        parser.finish();
        std::vector<std::string> parts = {parser.reply().reasoning, parser.reply().content};
        for (const ToolCall& call : parser.reply().calls) parts.insert(parts.end(), {call.name, call.arguments});
        return parts;
    };
    if (read_in_pieces(1) != read_in_pieces(input.size())) throw std::runtime_error("the reply depends on its pieces");
    return {};
}

Status state_file(std::string_view input) {
    SKIFF_TRY(StateFile::open(saved_as("saved.state", input), StateFile::Checksum::skip));
    return {};
}

// No plan is launched without a binding. What buffers then hold is trusted, as the manual says.
Status worker_request(std::string_view input) {
    register_builtin_backends();
    remote::WeightStore no_weights("", 0);
    SKIFF_ASSIGN(auto device, open_device("cpu", {.threads = 1}));
    SKIFF_ASSIGN(const auto session, remote::Session::open(std::move(device), 1 << 20, no_weights));
    const remote::Bytes reply = session->answer(std::as_bytes(std::span(input)));
    remote::Reader reader(reply);
    return reader.number() == 1 ? Status() : Error{reader.text()};
}

// It is not run, since a user's loop may be as long as they like.
Status kernel_source(std::string_view input) {
    SKIFF_TRY(kl::Script::compile({std::string(input), {{false, {2, 3}}, {true, {4}}, {false, {6}}}, 1, 64}));
    return {};
}

constexpr FuzzedParser parsers[] = {
    {"gguf", gguf_file},           {"safetensors", safetensors_file},
    {"tokenizer", tokenizer_file}, {"jinja", jinja_source},
    {"gbnf", gbnf_source},         {"schema", json_schema},
    {"chat", chat_request},        {"reply", model_reply},
    {"state", state_file},         {"worker", worker_request},
    {"kernel", kernel_source},     {"routes", server_request},
    {"ggml", ggml_session},
};

}  // namespace

std::span<const FuzzedParser> fuzzed_parsers() { return parsers; }

}  // namespace skiff::test
