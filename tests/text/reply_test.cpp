#include <gmock/gmock.h>

#include "text/chat_support.h"
#include "text/grammar_support.h"
#include "text/reply/chat_format.h"
#include "text/reply/messages.h"

namespace skiff::test {
namespace {

using testing::HasSubstr;

const Json& sample_tools() {
    static const Json tools = Json::parse(R"([
        {"type": "function", "function": {"name": "get", "description": "Gets", "parameters": {"type": "object", "properties": {
            "city": {"type": "string", "description": "Where", "minLength": 1, "maxLength": 65536},
            "days": {"type": "integer", "description": "How long", "minimum": 1, "maximum": 9},
            "hot": {"type": "boolean", "description": "Whether"},
            "tags": {"type": "array", "description": "Which", "items": {"type": "string"}, "maxItems": 2}}, "required": ["city"]}}},
        {"type": "function", "function": {"name": "get_time", "parameters": {"type": "object", "properties": {}}}}])");
    return tools;
}

const Json& sample_question() {
    static const Json messages = Json::parse(R"([{"role": "user", "content": "Hello"}])");
    return messages;
}

ChatRequest with_tools() { return {.messages = &sample_question(), .tools = &sample_tools()}; }

// With tokens that end strings, so that random replies are short.
const GrammarCompiler& marker_compiler() {
    static const GrammarCompiler compiler(
        tokenizer_with({"[TOOL_CALLS]", "[INST]", "｜DSML｜"},
                       {"\"", "<|\"|>", "</parameter>", "\n</parameter>", "</arg_value>", "</｜DSML｜parameter>"}));
    return compiler;
}

ChatFormat format_of(const std::string& source) { return must(ChatFormat::create(source, marker_compiler())); }

// A template that only mentions a style's markers.
ChatFormat format_with(std::string_view signs, std::string_view ending = "") {
    return format_of(fmt::format(
        "{{# {} #}}{{% for m in messages %}}[{{{{ m.role }}}}]{{{{ m.content }}}}{{% endfor %}}{}", signs, ending));
}

// "reasoning|content|name{arguments}|..."
std::string summary(const Reply& reply) {
    std::string text = reply.reasoning + "|" + reply.content;
    for (const ToolCall& call : reply.calls) {
        const Json arguments = Json::parse(call.arguments, nullptr, false);
        text += "|" + call.name + (arguments.is_discarded() ? call.arguments : arguments.dump());
    }
    return text;
}

// Assembles the deltas as a client does.
Reply parse_parts(const PreparedChat& chat, const std::vector<std::string_view>& parts) {
    ReplyParser parser(chat.syntax);
    Reply sum;
    for (size_t i = 0; i <= parts.size(); ++i) {
        for (const ReplyDelta& delta : i < parts.size() ? parser.push(parts[i]) : parser.finish()) {
            using enum ReplyDelta::Kind;
            EXPECT_FALSE(delta.text.empty());
            if (delta.kind == reasoning) sum.reasoning += delta.text;
            if (delta.kind == content) sum.content += delta.text;
            if (delta.kind == call) sum.calls.push_back({.name = delta.text});
            if (delta.kind == arguments) sum.calls.at(delta.call).arguments += delta.text;
        }
    }
    EXPECT_EQ(summary(sum), summary(parser.reply()));
    return parser.reply();
}

std::vector<std::string_view> single_bytes(std::string_view text) {
    std::vector<std::string_view> bytes;
    for (const char& byte : text) bytes.emplace_back(&byte, 1);
    return bytes;
}

std::string parse_reply(const PreparedChat& chat, std::string_view text) {
    std::string whole = summary(parse_parts(chat, {text}));
    EXPECT_EQ(summary(parse_parts(chat, single_bytes(text))), whole) << text;
    return whole;
}

struct StyleSample {
    const char *name, *signs, *text;
    bool has_reasoning = true, has_content = true, has_second_call = true;
};

constexpr const char* first_call = R"(|get{"days":2,"city":"12 \"é\"\n<b>","hot":true,"tags":["}"]})";

constexpr StyleSample style_samples[] = {
    {"hermes", "<tool_call>",
     "<think>\nHm <tool_call>\n</think>\n\nOn it.\n<tool_call>\n"
     R"({"name": "get", "arguments": {"days": 2, "city": "12 \"é\"\n<b>", "hot": true, "tags": ["}"]}})"
     "\n</tool_call>\n<tool_call>\n{\"name\": \"get_time\", \"arguments\": {}}\n</tool_call>"},
    {"qwen-xml", "<tool_call><function=<parameter=",
     "<think>\nHm <tool_call>\n</think>\n\nOn it.\n\n<tool_call>\n<function=get>\n<parameter=days>\n2\n</parameter>\n"
     "<parameter=city>\n12 \"é\"\n<b>\n</parameter>\n<parameter=hot>\nTrue\n</parameter>\n<parameter=tags>\n[\"}\"]\n"
     "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=get_time>\n</function>\n</tool_call>"},
    {"glm", "<tool_call><arg_key>",
     "<think>Hm <tool_call></think>On "
     "it.<tool_call>get\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n<arg_key>city"
     "</arg_key><arg_value>12 \"é\"\n<b></arg_value><arg_key>hot</arg_key><arg_value>true</arg_value><arg_key>tags"
     "</arg_key><arg_value>[\"}\"]</arg_value></tool_call><tool_call>get_time</tool_call>"},
    {"gemma-4", "<|tool_call>call:",
     "<|channel>thought\nHm <tool_call>\n<channel|>On it.<|tool_call>call:get{days:2,city:<|\"|>12 "
     "\"é\"\n<b><|\"|>,hot:true,"
     "tags:[<|\"|>}<|\"|>]}<tool_call|><|tool_call>call:get_time{}<tool_call|>"},
    {"mistral", "[TOOL_CALLS][ARGS]",
     R"([THINK]Hm <tool_call>[/THINK]On it.[TOOL_CALLS]get[CALL_ID]abcDEF123[ARGS])"
     R"({"days": 2, "city": "12 \"é\"\n<b>", "hot": true, "tags": ["}"]}[TOOL_CALLS]get_time[ARGS]{})"},
    {"mistral-nemo", "[TOOL_CALLS]",
     R"(On it.[TOOL_CALLS] [{"name": "get", "arguments": {"days": 2, "city": "12 \"é\"\n<b>", "hot": true, "tags": ["}"]}, )"
     R"("id": "abcDEF123"}, {"name": "get_time", "arguments": {}}])",
     false},
    {"llama-3", "<|start_header_id|>ipython",
     R"({"name": "get", "parameters": {"days": 2, "city": "12 \"é\"\n<b>", "hot": true, "tags": ["}"]}})", false, false,
     false},
    {"gpt-oss", "<|channel|><|message|>",
     "<|channel|>analysis<|message|>Hm <tool_call><|end|><|start|>assistant<|channel|>commentary<|message|>On "
     "it.<|end|>"
     "<|start|>assistant<|channel|>commentary to=functions.get <|constrain|>json<|message|>"
     R"({"days":2,"city":"12 \"é\"\n<b>","hot":true,"tags":["}"]})",
     true, true, false},
    {"deepseek-v3", "<｜tool▁calls▁begin｜>```json",
     "On it.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n```json\n"
     R"({"days": 2, "city": "12 \"é\"\n<b>", "hot": true, "tags": ["}"]})"
     "\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>get_time\n```json\n{}\n```<"
     "｜tool▁call▁end｜>"
     "<｜tool▁calls▁end｜>",
     false},
    {"deepseek-v3.1", "<｜tool▁calls▁begin｜>",
     "On it.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get<｜tool▁sep｜>"
     R"({"days": 2, "city": "12 \"é\"\n<b>", "hot": true, "tags": ["}"]})"
     "<｜tool▁call▁end｜><｜tool▁call▁begin｜>get_time<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
     false},
    {"deepseek-v4", "｜DSML｜",
     "<think>Hm <tool_call></think>On it.\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"get\">\n"
     "<｜DSML｜parameter name=\"days\" string=\"false\">2</｜DSML｜parameter>\n"
     "<｜DSML｜parameter name=\"city\" string=\"true\">12 \"é\"\n<b></｜DSML｜parameter>\n"
     "<｜DSML｜parameter name=\"hot\" string=\"false\">true</｜DSML｜parameter>\n"
     "<｜DSML｜parameter name=\"tags\" string=\"false\">[\"}\"]</｜DSML｜parameter>\n</｜DSML｜invoke>\n"
     "<｜DSML｜invoke name=\"get_time\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>"},
};

TEST(Reply, EveryStyleGivesTheSameWhereverItIsSplitOrCutOff) {
    for (const StyleSample& sample : style_samples) {
        SCOPED_TRACE(sample.name);
        const ChatFormat format = format_with(sample.signs);
        EXPECT_EQ(format.style_name(), sample.name);
        const PreparedChat chat = must(format.prepare(with_tools()));
        const std::string_view text = sample.text;
        EXPECT_TRUE(matches(chat.grammar, text));
        const std::string wanted =
            fmt::format("{}|{}{}{}", sample.has_reasoning ? "Hm <tool_call>" : "", sample.has_content ? "On it." : "",
                        first_call, sample.has_second_call ? "|get_time{}" : "");
        for (size_t i = 0; i <= text.size(); ++i) {
            ASSERT_EQ(summary(parse_parts(chat, {text.substr(0, i), text.substr(i)})), wanted) << "split at " << i;
            if (i % 5 == text.size() % 5) parse_reply(chat, text.substr(0, i));
        }
    }
}

TEST(Reply, WhateverTheGrammarAllowsParsesAsCallsThatFitTheSchema) {
    std::mt19937 random(2);
    const Tokenizer& bytes = marker_compiler().tokenizer();
    ChatRequest request = with_tools();
    request.named_tool = "get";
    for (const StyleSample& sample : style_samples) {
        const PreparedChat chat = must(format_with(sample.signs).prepare(request));
        for (int round = 0; round < 3; ++round) {
            Constraint constraint(chat.grammar);
            // Random bytes would never end a message of reasoning.
            std::string text = std::string_view(sample.name) == "gpt-oss" ? " to=" : "";
            must(accept_bytes(constraint, text));
            for (Token token = 0; token != end_of_text; must(constraint.accept(token))) {
                token = random_allowed(must(constraint.allowed()), bytes, random);
                if (token != end_of_text) text += bytes.bytes(token, ControlTokens::shown);
            }
            SCOPED_TRACE(text);
            const Reply reply = parse_parts(chat, single_bytes(text));
            ASSERT_EQ(reply.calls.size(), 1U);
            EXPECT_EQ(reply.content, "");
            const Json arguments = Json::parse(reply.calls[0].arguments);
            EXPECT_NE(arguments.at("city").get<std::string>(), "");
            EXPECT_THAT(arguments.value("days", 1), testing::AllOf(testing::Ge(1), testing::Le(9)));
            EXPECT_TRUE(arguments.value("hot", Json(true)).is_boolean());
            EXPECT_LE(arguments.value("tags", std::vector<std::string>()).size(), 2U);
        }
    }
}

TEST(Reply, ACallIsAnnouncedOnceAndItsArgumentsFollowAsTheyCome) {
    const PreparedChat chat = must(format_with("<tool_call><function=<parameter=").prepare(with_tools()));
    ReplyParser parser(chat.syntax);
    const auto pushed = [&](std::string_view text) {
        std::string all;
        for (const ReplyDelta& delta : parser.push(text))
            all += delta.kind == ReplyDelta::Kind::call ? "(" + delta.text + ")" : delta.text;
        return all;
    };
    EXPECT_EQ(pushed("<function=get"), "");
    EXPECT_EQ(pushed(">\n"), "(get)");
    EXPECT_EQ(pushed("<parameter=city>\n1"), R"({"city":"1)");
    EXPECT_EQ(pushed("2\n"), "2");
    EXPECT_EQ(pushed("</parameter>\n</function>\n<tool_call>\n<function=get_time>\n"), "\"}(get_time)");
    EXPECT_THAT(parser.reply().calls[0].id, testing::MatchesRegex("[a-zA-Z0-9]{9}"));
    EXPECT_NE(parser.reply().calls[0].id, parser.reply().calls[1].id);
}

TEST(Reply, WhatIsNotACallIsContent) {
    const ChatFormat hermes = format_with("<tool_call>");
    const PreparedChat chat = must(hermes.prepare(with_tools()));
    for (const std::string text :
         {" a < b \n", "a <think> b", "<tool_call>{\"name\": \"other\"}", "See <tool_ca", "<thi", "\n"})
        EXPECT_EQ(parse_reply(chat, text), "|" + text);
    const PreparedChat plain = must(hermes.prepare({.messages = &sample_question()}));
    EXPECT_FALSE(plain.grammar);
    EXPECT_THAT(parse_reply(plain, style_samples[0].text), testing::EndsWith("</tool_call>"));
    const PreparedChat llama = must(format_with("<|start_header_id|>ipython").prepare(with_tools()));
    const std::string prose = R"(Write {"name": "get", "parameters": {}})";
    EXPECT_TRUE(matches(llama.grammar, prose));
    EXPECT_EQ(parse_reply(llama, prose), "|" + prose);
}

TEST(Reply, ReasoningMayBeOpenedByThePromptOrLeftInTheContent) {
    const ChatFormat format = format_with("</think>", "<think>\n");
    ChatRequest request = {.messages = &sample_question()};
    EXPECT_EQ(parse_reply(must(format.prepare(request)), "Hm\n\nso\n</think>\n\nYes"), "Hm\n\nso|Yes");
    EXPECT_EQ(parse_reply(must(format.prepare(request)), "Hm"), "Hm|");
    const char* channels = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes";
    EXPECT_EQ(parse_reply(must(format_with("<|channel|><|message|>").prepare(request)), channels), "Hm|Yes");
    request.extract_reasoning = false;
    EXPECT_EQ(parse_reply(must(format.prepare(request)), "Hm</think>Yes"), "|<think>\nHm\n</think>\n\nYes");
}

TEST(ChatFormat, ToolChoiceAndParallelCalls) {
    const std::string time = "<tool_call>\n{\"name\": \"get_time\", \"arguments\": {}}\n</tool_call>";
    const std::string get = "<tool_call>\n{\"name\": \"get\", \"arguments\": {\"city\": \"a\"}}\n</tool_call>";
    const auto allowed = [&](const std::function<void(ChatRequest&)>& change) {
        ChatRequest request = with_tools();
        change(request);
        const PreparedChat chat = must(format_with("<tool_call></think>").prepare(request));
        std::string marks;
        for (const std::string& text :
             {std::string("Hi"), time, get, fmt::format("{}\n{}", time, get), "<think>Hm</think>\n\n" + get})
            marks += matches(chat.grammar, text) ? 'y' : '-';
        EXPECT_FALSE(matches(chat.grammar, "<tool_call>\n{\"name\": \"get\", \"arguments\": {}}\n</tool_call>"));
        return marks;
    };
    EXPECT_EQ(allowed([](ChatRequest&) {}), "yyyyy");
    EXPECT_EQ(allowed([](ChatRequest& request) { request.parallel_calls = false; }), "yyy-y");
    EXPECT_EQ(allowed([](ChatRequest& request) { request.tool_choice = ToolChoice::none; }), "y----");
    EXPECT_EQ(allowed([](ChatRequest& request) { request.tool_choice = ToolChoice::required; }), "-yyyy");
    EXPECT_EQ(allowed([](ChatRequest& request) { request.named_tool = "get"; }), "--y-y");
}

TEST(ChatFormat, EmptyPropertiesAndALongMaxLengthAreEnforced) {
    const PreparedChat chat = must(format_with("<tool_call>").prepare(with_tools()));
    EXPECT_FALSE(matches(chat.grammar, R"(<tool_call>{"name":"get_time","arguments":{"a":1}}</tool_call>)"));
    Constraint constraint(chat.grammar);
    must(accept_bytes(constraint, R"(<tool_call>{"name":"get","arguments":{"city":")" + std::string(65535, 'a')));
    EXPECT_TRUE(must(constraint.allowed()).allows('a'));
    must(constraint.accept('a'));
    EXPECT_FALSE(must(constraint.allowed()).allows('a'));
    EXPECT_TRUE(accept_bytes(constraint, "\"}}</tool_call>"));
}

TEST(ChatFormat, TheToolsOfARequestShareTheBoundOnASchemasSteps) {
    const Json costly = {{"anyOf", std::vector(300, Json{{"$ref", "#/a"}})},
                         {"a", {{"type", std::vector<std::string>(1000, "object")}}}};
    const auto prepare = [&](int count) {
        Json tools = Json::array();
        for (int i = 0; i < count; i++)
            tools.push_back(
                {{"type", "function"}, {"function", {{"name", fmt::format("f{}", i)}, {"parameters", costly}}}});
        ChatRequest request = with_tools();
        request.tools = &tools;
        return format_with("<tool_call>").prepare(request);
    };
    must(prepare(1));
    EXPECT_TRUE(fails_with(prepare(10), "steps to read"));
}

TEST(ChatFormat, ASchemaHoldsTheContentButNotTheReasoning) {
    const Json schema = {{"type", "string"}};
    ChatRequest request = with_tools();
    request.json_schema = &schema;
    const PreparedChat chat = must(format_with("<tool_call></think>", "<think>").prepare(request));
    const std::string answer = R"("<tool_call>{\"name\": </think>")";
    EXPECT_TRUE(matches(chat.grammar, "Hm</think>\n\n" + answer));
    EXPECT_EQ(parse_reply(chat, "Hm</think>\n\n" + answer), "Hm|" + answer);
    EXPECT_TRUE(matches(chat.grammar, "</think><tool_call>{\"name\":\"get_time\",\"arguments\":{}}</tool_call>"));
    EXPECT_FALSE(matches(chat.grammar, "Hm</think>Yes"));
    EXPECT_FALSE(matches(chat.grammar, answer));

    const PreparedChat channels = must(format_with("<|channel|><|message|>").prepare(request));
    const char* text = "<|channel|>final <|constrain|>json<|message|>\"<|end|>\"";
    EXPECT_TRUE(matches(channels.grammar, text));
    EXPECT_EQ(parse_reply(channels, text), "|\"<|end|>\"");
}

TEST(ChatFormat, OnlyTheStylesControlTokensAreMarkers) {
    const PreparedChat chat = must(format_with("[TOOL_CALLS][ARGS]").prepare(with_tools()));
    EXPECT_THAT(chat.markers, testing::ElementsAre(first_control));
    Constraint constraint(chat.grammar);
    EXPECT_FALSE(must(constraint.allowed()).allows(first_control + 1));
    must(constraint.accept(first_control));
    EXPECT_FALSE(must(constraint.allowed()).allows('x'));
}

TEST(ChatFormat, ErrorsNameTheToolOrTheMessage) {
    const auto with = [](const char* tools, const char* messages = R"([{"role": "user"}])") {
        const Json parsed_tools = Json::parse(tools), parsed_messages = Json::parse(messages);
        return format_with("").prepare({.messages = &parsed_messages, .tools = &parsed_tools});
    };
    EXPECT_TRUE(with(R"([{"function": {"name": "a"}}])"));
    EXPECT_TRUE(
        fails_with(with(R"([{"function": {"name": "a", "parameters": {"properties": {"b": {"contains": {}}}}}}])"),
                   "tool 'a': JSON Schema: #/properties/b/contains"));
    EXPECT_TRUE(fails_with(with(R"([{"function": {"name": "a", "parameters": {"type": "string"}}}])"), "tool 'a'"));
    EXPECT_TRUE(fails_with(with(R"([{"function": {"name": "a"}}, {"function": {"name": "a"}}])"), "two tools"));
    EXPECT_TRUE(fails_with(with(R"([{"function": {"name": "a b"}}])"), "white space"));
    EXPECT_TRUE(fails_with(with("[3]"), "tools[0]"));
    EXPECT_TRUE(fails_with(with("[]", "[3]"), "messages[0]"));
    EXPECT_TRUE(fails_with(with("[]", R"([{"role": "user", "content": [{"type": "image_url"}]}])"), "'image_url'"));
    EXPECT_TRUE(fails_with(
        with("[]", R"([{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}])"),
        "not JSON"));
    ChatRequest request = with_tools();
    request.named_tool = "other";
    EXPECT_TRUE(fails_with(format_with("").prepare(request), "'other'"));
}

const Json& sample_history() {
    static const Json messages = Json::parse(R"([{"role": "user", "content": [{"type": "text", "text": "Hello"}]},
        {"role": "assistant", "content": null, "tool_calls": [
            {"id": "call_long_1", "function": {"name": "get", "arguments": "{\"city\": \"Oslo\", \"days\": 2, \"hot\": true, \"tags\": [\"x\"]}"}},
            {"id": "call_long_2", "function": {"name": "get", "arguments": {"city": "Rome"}}}]},
        {"role": "tool", "tool_call_id": "call_long_1", "content": "Snowy"},
        {"role": "tool", "tool_call_id": "call_long_2", "content": "Sunny"}])");
    return messages;
}

TEST(ChatFormat, ATemplateWithoutToolsGetsThemAsText) {
    const std::string prompt =
        plain_text(must(format_with("").prepare({.messages = &sample_history(), .tools = &sample_tools()})).prompt);
    EXPECT_THAT(prompt, testing::StartsWith("[system]You can call these functions:\n{\"name\":\"get\""));
    EXPECT_THAT(prompt, testing::EndsWith(
                            "<tool_call>\n{\"name\": \"get\", \"arguments\": {\"city\":\"Rome\"}}\n</tool_call>[user]"
                            "<tool_response>\nSnowy\n</tool_response>\n<tool_response>\nSunny\n</tool_response>"));
}

TEST(ChatFormat, AResultAnswersTheCallWithItsIdOrElseTheNext) {
    const Json messages = Json::parse(R"([{"role": "assistant", "tool_calls": [
            {"id": "y", "function": {"name": "a"}}, {"id": "x", "function": {"name": "b"}},
            {"id": "x", "function": {"name": "c"}}, {"id": "z", "function": {"name": "d"}}]},
        {"role": "tool", "tool_call_id": "z"}, {"role": "tool"}, {"role": "tool", "tool_call_id": "x"},
        {"role": "tool", "tool_call_id": "y"}, {"role": "tool", "tool_call_id": "x"}])");
    const Json linked = must(adapt_messages(messages, Json(), fallback_reply_style(), {.shows_calls = true}));
    std::string names;
    for (const Json& message : linked) names += message.value("name", std::string("-"));
    EXPECT_EQ(names, "-dabc-");
}

// What a template writes for a call is what its model was trained to write.
TEST(ChatFormat, PublishedTemplatesWriteCallsThatAreAllowedAndParsed) {
    SKIP_WITHOUT_SHARED("templates");
    struct Published {
        const char *file, *style, *begin, *end;
    };
    for (const auto& [file, style, begin, end] : std::initializer_list<Published>{
             {"GLM-4.7-Flash", "glm", "</think>", "<|observation|>"},
             {"HuggingFaceTB-SmolLM3-3B", "hermes", "assistant\n", "<|im_end|>"},
             {"Mistral-Small-3.2-24B-Instruct-2506", "mistral", "[/INST]", "</s>"},
             {"NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "hermes", "assistant\n", "<|im_end|>"},
             {"Qwen-Qwen2.5-7B-Instruct", "hermes", "assistant\n", "<|im_end|>"},
             {"Qwen-Qwen3-0.6B", "hermes", "assistant\n", "<|im_end|>"},
             {"Qwen3-Coder", "qwen-xml", "assistant\n", "<|im_end|>"},
             {"Qwen3.5-4B", "qwen-xml", "<think>", "<|im_end|>"},
             {"deepseek-ai-DeepSeek-V3.1", "deepseek-v3.1", "</think>", "<｜end▁of"},
             {"deepseek-ai-DeepSeek-V4", "deepseek-v4", "</think>", "<｜end▁of"},
             {"google-gemma-2-2b-it", "hermes", "model\n", "<end_of_turn>"},
             {"google-gemma-4-31B-it", "gemma-4", "model\n", "<|tool_response>"},
             {"meta-llama-Llama-3.1-8B-Instruct", "llama-3", "assistant<|end_header_id|>\n\n", "<|eot_id|>"},
             {"microsoft-Phi-3.5-mini-instruct", "hermes", "<|assistant|>\n", "<|end|>"},
             {"openai-gpt-oss-120b", "gpt-oss", "<|start|>assistant", "<|call|>"}}) {
        SCOPED_TRACE(file);
        const ChatFormat format = format_of(must(read_file(shared_path(fmt::format("templates/{}.jinja", file)))));
        EXPECT_EQ(format.style_name(), style);
        const std::string prompt =
            plain_text(must(format.prepare({.messages = &sample_history(), .tools = &sample_tools()})).prompt);
        for (const char* part : {"get_time", "Oslo", "Rome", "Snowy", "Sunny"}) EXPECT_THAT(prompt, HasSubstr(part));

        const size_t start = prompt.find(begin, prompt.find("Hello")) + std::strlen(begin);
        const std::string text = prompt.substr(start, prompt.find(end, start) - start);
        const Json variables = {{"enable_thinking", std::string_view(begin) == "<think>"}};
        ChatRequest request = with_tools();
        request.variables = &variables;
        request.tool_choice = ToolChoice::required;
        const PreparedChat chat = must(format.prepare(request));
        EXPECT_TRUE(matches(chat.grammar, text));
        EXPECT_THAT(parse_reply(chat, text),
                    testing::StartsWith(R"(||get{"city":"Oslo","days":2,"hot":true,"tags":["x"]})"));
    }
}

}  // namespace
}  // namespace skiff::test
