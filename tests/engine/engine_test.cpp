#include "engine/engine.h"

#include <gmock/gmock.h>

#include <cmath>
#include <map>

#include "engine/session.h"
#include "engine/watched_device.h"

namespace skiff::test {
namespace {

using testing::ElementsAre;

// Biases rank these distinct tokens first, and a penalty takes each away once it is used.
Request scripted(const std::vector<Token>& script, int64_t max_tokens = -1) {
    Request request = {.prompt = {1, 2, 3}, .sampling = SamplingParams::greedy(), .max_tokens = max_tokens};
    request.sampling.presence_penalty = 1e5f;
    float bias = 1e4f;
    for (const Token token : script) request.sampling.logit_bias.push_back({token, bias -= 100});
    return request;
}

class EngineTest : public OnEachDevice {
protected:
    void expect_greedy(const Request& request, const Reply& reply) const { expect_greedy_on(*load(), request, reply); }
};

TEST_P(EngineTest, BatchedRequestsEqualEachAlone) {
    Session session(load({.sequences = 3, .micro_batch_tokens = 32}));
    std::map<RequestId, Request> requests;
    for (const int length : {70, 1, 33, 5, 60}) {
        const Request request = greedy(random_tokens(length, length), 4 + length % 7);
        requests[session.submit(request)] = request;
    }
    session.drain();
    for (const auto& [id, request] : requests) expect_greedy(request, session.replies[id]);
}

TEST_P(EngineTest, LogProbabilitiesAreTheModelsOwnWhateverTheGrammarChooses) {
    Session session(load());
    Request request = {.prompt = random_tokens(9, 1), .top_log_probabilities = 3};
    request.grammar = must(GrammarCompiler(byte_tokenizer()).from_gbnf("root ::= \"ok\""));
    session.submit(request);
    std::vector<Token> tokens = request.prompt;
    const auto reference = load();
    for (const Token token : {Token{'o'}, Token{'k'}, end_token}) {
        const Event event = session.engine.step().at(0);
        ASSERT_EQ(event.token, token);
        Logits row = logits_alone(*reference, tokens, 1);
        double total = 0;
        for (const float logit : row) total += std::exp(logit);
        const auto expect_near = [&](float value, float logit) {
            EXPECT_NEAR(value, logit - std::log(total), 4 * batching_tolerance);
        };
        const auto& [chosen, top] = event.log_probabilities.value();
        expect_near(chosen, row[token]);
        ASSERT_EQ(top.size(), 3U);
        for (const LogProbability& entry : top) expect_near(entry.value, row[entry.token]);
        std::ranges::sort(row, std::greater());
        for (size_t i = 0; i < top.size(); i++) expect_near(top[i].value, row[i]);
        tokens.push_back(token);
    }
    EXPECT_TRUE(session.engine.idle());
}

TEST_P(EngineTest, TheNextTurnComputesOnlyWhatIsNew) {
    Session session(load());
    Request request = greedy(random_tokens(70, 1), 10);
    const Reply first = session.run(request);
    EXPECT_THAT((std::array{first.completion->prompt_tokens, first.completion->cached_tokens}), ElementsAre(70, 0));
    EXPECT_EQ(first.completion->generated_tokens, 10);
    EXPECT_GT(first.completion->prompt_seconds, 0);
    EXPECT_GT(first.completion->generation_seconds, 0);

    request.prompt.insert(request.prompt.end(), first.tokens.begin(), first.tokens.end());
    request.prompt.insert(request.prompt.end(), {4, 5, 6});
    const Reply second = session.run(request);
    EXPECT_EQ(second.completion->cached_tokens, 79);
    expect_greedy(request, second);

    const Reply again = session.run(request);
    EXPECT_EQ(again.completion->cached_tokens, 82);
    expect_greedy(request, again);
}

TEST_P(EngineTest, IdlePrefixesGiveWayBeforeAnyRequest) {
    Session session(load({.context_tokens = 128, .sequences = 2, .cache_tokens = 128}));
    const Request old = greedy(random_tokens(100, 1), 1), other = greedy(random_tokens(30, 2), 3);
    session.run(old);
    expect_greedy(other, session.run(other));
    const Reply again = session.run(old);
    EXPECT_EQ(again.completion->cached_tokens, 64);
    expect_greedy(old, again);
    EXPECT_EQ(session.engine.preemptions(), 0);
}

TEST_P(EngineTest, PreemptedRequestsResumeWithTheSameResult) {
    // The biases drown the model, so this one's tokens show only whether its random state survives.
    Request drawn = greedy(random_tokens(58, 3), 20);
    drawn.sampling = {
        .logit_bias = {{'a', 3e6f}, {'b', 2e6f}}, .top_k = 2, .top_p = 1, .min_p = 0, .temperature = 1e7f, .seed = 5};
    const Request first = greedy(random_tokens(60, 1), 20), second = greedy(random_tokens(50, 2), 20);

    Session session(load({.context_tokens = 128, .sequences = 3, .cache_tokens = 192}));
    const std::array ids = {session.submit(first), session.submit(second), session.submit(drawn)};
    session.drain();
    EXPECT_GE(session.engine.preemptions(), 2) << "both younger requests must have lost their place";
    expect_greedy(first, session.replies[ids[0]]);
    expect_greedy(second, session.replies[ids[1]]);
    EXPECT_EQ(session.replies[ids[2]].tokens, Session(load()).run(drawn).tokens);
    EXPECT_EQ(session.replies[ids[2]].completion->cached_tokens, 0);
}

TEST_P(EngineTest, ALongPromptDoesNotStallGeneration) {
    Session session(load({.sequences = 2, .micro_batch_tokens = 16}));
    const RequestId talking = session.submit(greedy({1}, 50));
    session.step();
    const RequestId reading = session.submit(greedy(random_tokens(61, 1), 1));
    for (size_t steps = 1; steps <= 5; steps++) {
        EXPECT_TRUE(session.replies[reading].tokens.empty());
        session.step();
        EXPECT_EQ(session.replies[talking].tokens.size(), 1 + steps);
    }
    EXPECT_EQ(session.replies[reading].tokens.size(), 1);
}

TEST_P(EngineTest, AShortPromptOvertakesALongOne) {
    Session session(load({.sequences = 2, .micro_batch_tokens = 16}));
    const Request first = greedy(random_tokens(100, 1), 2), second = greedy(random_tokens(12, 2), 2);
    const RequestId slow = session.submit(first), quick = session.submit(second);
    for (int steps = 0; steps < 3; steps++) session.step();
    EXPECT_TRUE(session.replies[quick].completion);
    ASSERT_EQ(session.engine.progress().size(), 1);
    EXPECT_EQ(session.engine.progress()[0].held_tokens, 8 + 12 + 15);
    session.drain();
    expect_greedy(first, session.replies[slow]);
    expect_greedy(second, session.replies[quick]);
}

TEST_P(EngineTest, RequestsThatComeTogetherComputeTheirPrefixOnce) {
    Session session(load({.sequences = 4}));
    Request request = greedy(random_tokens(100, 1), 3), afresh = request;
    afresh.reuse_prefix = false;
    const std::vector<Reply> replies = session.run_together({request, request, request});
    for (size_t i = 0; i < replies.size(); i++) {
        EXPECT_EQ(replies[i].completion->cached_tokens, i == 0 ? 0 : 99);
        expect_greedy(request, replies[i]);
    }
    EXPECT_EQ(session.run(afresh).completion->cached_tokens, 0);
}

TEST_P(EngineTest, CancellingFreesRoomAtOnce) {
    Session session(load({.micro_batch_tokens = 16}));
    const Request request = greedy(random_tokens(100, 1), 4);
    const RequestId reading = session.submit(request), waiting = session.submit(request),
                    last = session.submit(request);
    session.step();
    session.engine.cancel(reading);
    session.engine.cancel(waiting);
    EXPECT_EQ(session.engine.context().cache().used_pages(), 0);
    session.drain();
    for (const RequestId id : {reading, waiting})
        EXPECT_EQ(session.replies[id].completion->reason, FinishReason::cancelled);
    EXPECT_EQ(session.replies[last].completion->cached_tokens, 16);
    expect_greedy(request, session.replies[last]);
    session.engine.cancel(last);
    EXPECT_TRUE(session.engine.idle());
}

TEST_P(EngineTest, NonFiniteLogitsEndOnlyTheirRequest) {
    TinyModel model;
    std::vector<float> table = model.values("token_embd.weight");
    table[259 * TinyShape::width] = NAN;
    model.add("token_embd.weight", {TinyShape::vocabulary, TinyShape::width}, table);
    Session session(load(model.open(), {.sequences = 2}));
    const RequestId bad = session.submit(greedy({1, 259, 2}, 5)), good = session.submit(scripted({'a', 'b'}, 2));
    session.drain();
    EXPECT_EQ(session.replies[bad].completion->reason, FinishReason::error);
    EXPECT_TRUE(fails_with(session.replies[bad].completion->status, "non-finite logits"));
    EXPECT_THAT(session.replies[good].pieces, ElementsAre("a", "b"));
    // This one gets the page that holds the NaN.
    const Request next = greedy({9}, 1);
    expect_greedy(next, session.run(next));
}

RUN_ON_EACH_DEVICE(EngineTest);

class Generation : public testing::Test {
protected:
    Session session{must(Context::load(TinyModel().open(), {.device = watched_device(), .context_tokens = 12}))};
};

TEST_F(Generation, EndsAtTheEndToken) {
    Request request = scripted({'a', end_token, 'b'}, 2);
    Reply reply = session.run(request);
    EXPECT_THAT(reply.pieces, ElementsAre("a"));
    EXPECT_EQ(reply.completion->reason, FinishReason::end_of_generation);
    request.ignore_end_of_generation = true;
    reply = session.run(request);
    EXPECT_THAT(reply.pieces, ElementsAre("a", "b"));
    EXPECT_EQ(reply.completion->reason, FinishReason::max_tokens);
}

TEST_F(Generation, EndsBeforeAStopString) {
    Request request = scripted({'a', 'b', 'c', 'd', 'e', 'f'});
    request.stop_strings = {"bx", "de"};
    const Reply reply = session.run(request);
    EXPECT_THAT(reply.pieces, ElementsAre("a", "bc"));
    EXPECT_EQ(reply.completion->reason, FinishReason::stop_string);
    EXPECT_EQ(reply.completion->stop_string, "de");
    request.max_tokens = 4;
    EXPECT_THAT(session.run(request).pieces, ElementsAre("a", "bc", "d"));
}

TEST_F(Generation, PiecesAreValidUtf8) {
    EXPECT_THAT(session.run(scripted({0xF0, 0x9F, 0x98, 0x80}, 4)).pieces, ElementsAre("\U0001F600"));
    EXPECT_THAT(session.run(scripted({0x41, 0xFF, 0x42}, 3)).pieces, ElementsAre("A", "\uFFFD", "B"));
    const Reply cut = session.run(scripted({0xE2, 0x82}, 2));
    EXPECT_THAT(cut.pieces, ElementsAre("\uFFFD"));
    EXPECT_EQ(cut.completion->reason, FinishReason::max_tokens);
}

TEST_F(Generation, EndsWithTheContext) {
    for (const int length : {5, 11, 12}) {
        const Reply reply = session.run(greedy(random_tokens(length, 1), -1));
        EXPECT_EQ(reply.completion->reason, FinishReason::context_full);
        EXPECT_EQ(reply.tokens.size(), 12 - length);
    }
    EXPECT_TRUE(session.run(greedy({1}, 0)).tokens.empty());
}

TEST_F(Generation, ATokenCostsOneLaunchAndAShortlistUnlessAllLogitsMatter) {
    const auto cost = [&](const SamplingParams& sampling) {
        watch() = {};
        session.run({.prompt = {1}, .sampling = sampling, .max_tokens = 5, .ignore_end_of_generation = true});
        return std::array{watch().launches, watch().waits, watch().read_bytes};
    };
    const int64_t list_bytes = op::Shortlist::segments(TinyShape::vocabulary) * op::Shortlist::kept * 8;
    EXPECT_THAT(cost({.top_k = 4}), ElementsAre(5, 5, 5 * list_bytes));
    EXPECT_THAT(cost({.top_k = 0}), ElementsAre(5, 10, 5 * (list_bytes + TinyShape::vocabulary * 4)));
}

TEST_F(Generation, RefusesBadRequests) {
    Engine& engine = session.engine;
    EXPECT_TRUE(fails_with(engine.submit(greedy({}, 1)), "the prompt is empty"));
    EXPECT_TRUE(fails_with(engine.submit(greedy(random_tokens(13, 1), 1)), "13 tokens, more than the context of 12"));
    EXPECT_TRUE(fails_with(engine.submit(greedy({1, 260}, 1)), "token id 260"));
    EXPECT_TRUE(fails_with(engine.submit(scripted({999})), "999"));
    EXPECT_TRUE(engine.idle());
}

TEST_F(Generation, OutlivesAFailedStep) {
    const Request request = greedy({1, 2, 3}, 3);
    watch().launches_fail = true;
    const Reply failed = session.run(request);
    EXPECT_EQ(failed.completion->reason, FinishReason::error);
    EXPECT_TRUE(fails_with(failed.completion->status, "the device is lost"));
    watch().launches_fail = false;
    const Reply reply = session.run(request);
    EXPECT_EQ(reply.completion->cached_tokens, 0);
    EXPECT_EQ(reply.tokens.size(), 3);
}

}  // namespace
}  // namespace skiff::test
