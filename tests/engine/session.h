// Requests, and what an engine makes of them.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>

#include "engine/engine.h"
#include "engine/tiny_model.h"

namespace skiff::test {

inline Request greedy(std::vector<Token> prompt, int64_t max_tokens) {
    return {.prompt = std::move(prompt),
            .sampling = SamplingParams::greedy(),
            .max_tokens = max_tokens,
            .ignore_end_of_generation = true};
}

struct Reply {
    std::vector<Token> tokens;
    std::vector<std::string> pieces;  // the texts that are not empty
    std::optional<Completion> completion;
};

// Drives an engine, and gathers its events by request.
struct Session {
    explicit Session(std::unique_ptr<Context> context, Speculator speculator = {})
        : engine(std::move(context), byte_tokenizer(), std::move(speculator)) {}

    RequestId submit(const Request& request) { return must(engine.submit(request)); }

    void step() {
        for (const Event& event : engine.step()) {
            Reply& reply = replies[event.request];
            EXPECT_FALSE(reply.completion) << "an event came after the last one";
            if (event.token) reply.tokens.push_back(*event.token);
            if (!event.text.empty()) reply.pieces.push_back(event.text);
            reply.completion = event.completion;
        }
    }

    void drain() {
        for (int steps = 0; !engine.idle(); steps++) {
            ASSERT_LT(steps, 2000);
            step();
        }
        EXPECT_EQ(engine.context().cache().used_pages(), 0);
    }

    std::vector<Reply> run_together(const std::vector<Request>& requests) {
        std::vector<RequestId> ids(requests.size());
        std::ranges::transform(requests, ids.begin(), [&](const Request& request) { return submit(request); });
        drain();
        std::vector<Reply> all(ids.size());
        std::ranges::transform(ids, all.begin(), [&](RequestId id) { return replies[id]; });
        return all;
    }

    Reply run(const Request& request) { return run_together({request})[0]; }

    Engine engine;
    std::map<RequestId, Reply> replies;
};

// Each token must be the best one for a fresh sequence. Kernels may break a near tie either way.
inline void expect_greedy_on(Context& context, const Request& request, const Reply& reply) {
    ASSERT_EQ(std::ssize(reply.tokens), request.max_tokens);
    EXPECT_EQ(reply.completion->reason, FinishReason::max_tokens);
    std::vector<Token> tokens = request.prompt;
    tokens.insert(tokens.end(), reply.tokens.begin(), reply.tokens.end() - 1);
    Logits logits = logits_alone(context, tokens, reply.tokens.size());
    for (size_t i = 0; i < reply.tokens.size(); i++) {
        const auto row = std::span(logits).subspan(i * TinyShape::vocabulary, TinyShape::vocabulary);
        if (request.ignore_end_of_generation) row[end_token] = -INFINITY;
        ASSERT_NEAR(row[reply.tokens[i]], std::ranges::max(row), 4 * batching_tolerance) << "token " << i;
    }
}

}  // namespace skiff::test
