#include <thread>

#include "fixtures.h"

namespace skiff::test {
namespace {

using testing::AnyOf;
using testing::HasSubstr;
using testing::Not;

const GenerateOptions greedy = {.temperature = 0};
constexpr const char* weather_tools = R"([{"type": "function", "function": {"name": "weather", "parameters":
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}}}])";

TEST(Streams, GiveWholeCharactersThatAddUpToTheReply) {
    Model model = open_model("agent");
    Stream stream = model.generate("\n", greedy);
    std::vector<std::string> pieces;
    for (const Piece& piece : stream) pieces.emplace_back(piece.text);
    EXPECT_THAT(pieces, testing::ElementsAre("H", "i", ",", " ", "é", "!"));
    EXPECT_FALSE(stream.next());
    const Reply reply = stream.finish();
    EXPECT_EQ(reply.content, "Hi, é!");
    EXPECT_EQ(reply.finish, SKIFF_FINISH_COMPLETE);
    EXPECT_EQ(reply.prompt_tokens, 2);
    EXPECT_EQ(model.detokenize(reply.tokens), reply.content);
    EXPECT_EQ(stream.finish().message, R"({"role":"assistant","content":"Hi, é!"})");
    EXPECT_EQ(model.generate_from_tokens({'\n'}, greedy).finish().content, reply.content);
}

TEST(Streams, SayWhyTheyEnded) {
    Model model = open_model("agent", {.context_tokens = 64});
    EXPECT_EQ(model.generate("z", {.max_tokens = 4, .temperature = 0}).finish().finish, SKIFF_FINISH_MAX_TOKENS);
    const Reply full = model.generate("z", greedy).finish();
    EXPECT_EQ(full.finish, SKIFF_FINISH_CONTEXT_FULL);
    EXPECT_EQ(full.content, std::string(62, 'z'));
    const Reply stopped = model.generate("\n", {.temperature = 0, .stop = {"x", ", "}}).finish();
    EXPECT_EQ(stopped.finish, SKIFF_FINISH_STOP_STRING);
    EXPECT_EQ(stopped.content, "Hi");
}

TEST(Streams, RefuseBadRequestsAtOnce) {
    Model model = open_model("agent");
    const auto refuses = [&](const GenerateOptions& options, std::string_view part) {
        return throws([&] { model.generate("z", options); }, SKIFF_ERROR_ARGUMENT, part);
    };
    EXPECT_TRUE(refuses({.max_tokens = -2}, "max_tokens is -2"));
    EXPECT_TRUE(refuses({.seed = -2}, "seed is -2"));
    EXPECT_TRUE(refuses({.top_p = 2}, "top-p"));
    EXPECT_TRUE(refuses({.stop = {"a", ""}}, "stop string 1 is empty"));
    EXPECT_TRUE(refuses({.json_schema = "{"}, "the JSON Schema is not JSON"));
    EXPECT_TRUE(refuses({.grammar = "root ::= absent"}, "absent"));
    EXPECT_TRUE(refuses({.json_schema = "{}", .grammar = "root ::= \"a\""}, "not both"));
    EXPECT_TRUE(refuses({.tools = weather_tools}, "only for a chat"));
    EXPECT_TRUE(throws([&] { model.generate(std::string(600, 'z')); }, SKIFF_ERROR_ARGUMENT, "601 tokens do not fit"));
    EXPECT_TRUE(throws([&] { model.generate_from_tokens({}); }, SKIFF_ERROR_ARGUMENT, "the prompt is empty"));
    EXPECT_TRUE(throws([&] { model.generate_from_tokens({-1}); }, SKIFF_ERROR_ARGUMENT, "token id -1"));
}

TEST(Streams, ReportAFailureEveryTime) {
    Stream stream = open_model("damaged").generate("a");
    for (int i = 0; i < 2; i++) EXPECT_TRUE(throws([&] { stream.finish(); }, SKIFF_ERROR_COMPUTE, "non-finite"));
}

TEST(Streams, KeepToAGrammar) {
    Model model = open_model("random");
    EXPECT_THAT(model.generate("a", {.grammar = R"(root ::= "yes" | "no")"}).finish().content, AnyOf("yes", "no"));
    EXPECT_THAT(model.generate("a", {.json_schema = R"({"enum": [12, 34]})"}).finish().content, AnyOf("12", "34"));
    EXPECT_EQ(model.chat(asking("a"), {.grammar = R"(root ::= "so")"}).finish().content, "so");
}

TEST(Streams, WaitForTheirReaderAndCanBeCancelled) {
    Model model = open_model("agent", {.context_tokens = 4096});
    Stream stream = model.generate("z", greedy);
    ASSERT_TRUE(stream.next());
    stream.cancel();
    const Reply reply = stream.finish();
    EXPECT_EQ(reply.finish, SKIFF_FINISH_CANCELLED);
    EXPECT_LT(reply.tokens.size(), 40);
    EXPECT_EQ(model.generate("\n", greedy).finish().content, "Hi, é!");
}

TEST(Streams, TimeOutAndWakeWhenAnotherThreadCancels) {
    Model model = open_model("agent", {.context_tokens = 1 << 20, .sequences = 1});
    const Stream ahead = model.generate("z", greedy);
    Stream queued = model.generate("\n", greedy);
    const skiff_piece* piece = nullptr;
    EXPECT_EQ(skiff_stream_next(queued.handle(), 1, &piece), SKIFF_ERROR_TIMEOUT);
    const std::jthread canceller([&] { queued.cancel(); });
    EXPECT_EQ(queued.finish().finish, SKIFF_FINISH_CANCELLED);
}

TEST(Streams, GiveUpTheirPlaceWhenFreedAndOutliveTheirModel) {
    std::optional<Model> model = open_model("agent", {.context_tokens = 1 << 20, .sequences = 1});
    std::optional<Stream> endless = model->generate("z", greedy);
    Stream queued = model->generate("\n", greedy);
    model.reset();
    endless.reset();
    EXPECT_EQ(queued.finish().content, "Hi, é!");
}

TEST(Streams, OfManyThreadsStayApart) {
    Model model = open_model("agent", {.sequences = 3});
    std::vector<std::jthread> threads(8);
    for (size_t i = 0; i < threads.size(); i++) {
        threads[i] = std::jthread([&, letter = static_cast<char>('a' + i)] {
            for (int64_t length = 10; length < 60; length += 20) {
                model.generate("z", greedy).next();
                const Reply reply =
                    model.generate(std::string(1, letter), {.max_tokens = length, .temperature = 0}).finish();
                EXPECT_EQ(reply.content, std::string(length, letter));
            }
        });
    }
}

TEST(Chats, PartReasoningContentAndCalls) {
    Model model = open_model("agent");
    Conversation conversation = asking("!T");
    const GenerateOptions options = {.temperature = 0, .tools = weather_tools};
    Stream stream = model.chat(conversation, options);
    std::string reasoning, content;
    for (const Piece& piece : stream) (piece.kind == SKIFF_PIECE_REASONING ? reasoning : content) += piece.text;
    const Reply reply = stream.finish();
    EXPECT_EQ(reasoning, "Look it up.");
    EXPECT_EQ(content, "I will check.");
    EXPECT_EQ(reply.reasoning, reasoning);
    EXPECT_EQ(reply.content, content);
    ASSERT_EQ(reply.calls.size(), 2);
    EXPECT_EQ(reply.calls[0].name, "weather");
    EXPECT_THAT(reply.calls[0].arguments, HasSubstr("Paris"));
    EXPECT_THAT(reply.calls[1].arguments, HasSubstr("Oslo"));
    EXPECT_THAT(reply.message, HasSubstr(reply.calls[1].id));

    conversation.add(reply).add("tool", "rain").add("tool", "snow");
    const Reply next = model.chat(conversation, options).finish();
    EXPECT_EQ(next.content, "Hi, é!");
    EXPECT_GE(next.cached_tokens, reply.prompt_tokens - 1);
}

TEST(Chats, GoOnAfterACallThatWasCutOff) {
    Model model = open_model("agent");
    Conversation conversation = asking("!T");
    const Reply reply = model.chat(conversation, {.max_tokens = 4, .temperature = 0, .tools = weather_tools}).finish();
    EXPECT_EQ(reply.finish, SKIFF_FINISH_MAX_TOKENS);
    EXPECT_EQ(reply.calls.size(), 1);
    EXPECT_THAT(reply.message, Not(HasSubstr("tool_calls")));
    EXPECT_EQ(model.chat(conversation.add(reply).add("user", "Well?"), greedy).finish().content, "Hi, é!");
}

TEST(Chats, KeepSpelledControlTokensAsTextAndTakeVariables) {
    Model model = open_model("agent");
    const auto length = [&](std::string_view question, OptionalText variables = {}) {
        const GenerateOptions options = {.max_tokens = 1, .template_variables = std::move(variables)};
        return model.chat(asking(question), options).finish().prompt_tokens;
    };
    EXPECT_EQ(length("<|end|>"), length("1234567"));
    EXPECT_EQ(length("a", R"({"note": "123"})"), length("a") + 3);
}

TEST(Chats, RefuseBadRequests) {
    Model model = open_model("agent");
    const auto refuses = [&](const GenerateOptions& options, std::string_view part) {
        return throws([&] { model.chat(asking("a"), options); }, SKIFF_ERROR_ARGUMENT, part);
    };
    EXPECT_TRUE(refuses({.tools = "7"}, "tools"));
    EXPECT_TRUE(refuses({.tool_choice = 9}, "no tool choice 9"));
    EXPECT_TRUE(refuses({.tool_choice = SKIFF_TOOLS_REQUIRED}, "there are no tools"));
    EXPECT_TRUE(refuses({.tools = weather_tools, .tool_name = "clock"}, "'clock', which is not among the tools"));
    EXPECT_TRUE(refuses({.tool_choice = SKIFF_TOOLS_NONE, .tool_name = "weather"}, "allows none"));
    EXPECT_TRUE(refuses({.template_variables = "[]"}, "not a JSON object"));
    EXPECT_TRUE(throws([&] { model.chat({}); }, SKIFF_ERROR_ARGUMENT, "no messages"));
    EXPECT_TRUE(throws([&] { model.chat(asking("a").add("system", "b")); }, SKIFF_ERROR_ARGUMENT, "a late system"));
    EXPECT_TRUE(throws([] { asking("a\xff"); }, SKIFF_ERROR_ARGUMENT, "not UTF-8, from byte 1"));
    EXPECT_TRUE(throws([] { Conversation().add_json("[]"); }, SKIFF_ERROR_ARGUMENT, "string 'role'"));
}

TEST(Chats, NeedATemplate) {
    EXPECT_TRUE(throws([] { open_model("damaged").chat(asking("a")); }, SKIFF_ERROR_UNSUPPORTED, "no chat template"));
    Model model = open_model("agent", {.chat_template = "{{ messages[0].content }}"});
    EXPECT_EQ(model.chat(asking("q"), {.max_tokens = 2, .temperature = 0}).finish().content, "qq");
}

}  // namespace
}  // namespace skiff::test
