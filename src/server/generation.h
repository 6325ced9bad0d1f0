// The one form of a request for text, and of its answers, that every API is translated to and from.
#pragma once

#include <span>

#include "server/call.h"

namespace skiff::server {

struct Generation {
    std::vector<std::vector<Token>> prompts;
    Request settings;
    std::shared_ptr<const ReplySyntax> syntax;  // without one, all text is content
    int64_t answers_per_prompt = 1;
    bool stream = false;
    int slot = Scheduler::any_slot;
};

struct SampledToken {
    Token token = 0;
    std::optional<LogProbabilities> log_probabilities;
};

// A run of reasoning or content, or one call.
struct Block {
    enum class Kind { reasoning, content, call };

    Kind kind;
    std::string text;  // for a call, its arguments
    std::string id, name;
    size_t call = 0;  // how many calls came before
};

struct Answer {
    std::vector<Block> blocks;
    std::vector<SampledToken> tokens;
    // Until the answer has ended, only its counts of prompt and generated tokens and its generation time are set.
    Completion completion;
    int64_t reasoning_tokens = 0;
    int slot = Scheduler::any_slot;

    std::string text(Block::Kind kind) const;
    bool has_calls() const { return std::ranges::count(blocks, Block::Kind::call, &Block::kind) > 0; }
    bool cut_off() const {
        return completion.reason == FinishReason::max_tokens || completion.reason == FinishReason::context_full;
    }
};

// What one token added to a block.
struct Addition {
    size_t block;
    bool opens;  // and so closes the block before it
    std::string text;
};

struct Update {
    size_t choice;
    const Answer& answer;
    std::span<const Addition> additions;
    std::span<const SampledToken> tokens;  // since the last update that was written
};

// Words the answers in one API: whole, or as the parts of a stream, of which any may be empty.
class Writer {
public:
    virtual ~Writer() = default;

    virtual Json whole(std::span<const Answer> answers) = 0;

    virtual std::string open(std::span<const Answer> /*answers*/) { return {}; }
    virtual std::string update(const Update& update) = 0;
    virtual std::string finish(size_t /*choice*/, const Answer& /*answer*/) { return {}; }
    virtual std::string close(std::span<const Answer> answers) = 0;
    virtual std::string failure(const Json& error);
};

// A server-sent event; the second is named for the JSON's "type".
std::string data_event(const Json& data);
std::string typed_event(const Json& data);

// llama-server's account of an answer's speed.
Json timings_of(const Completion& completion);

// Checks the call's fields and the prompts' lengths, and answers the call as the engine gets to it.
Status generate(Call& call, const Generation& generation, std::unique_ptr<Writer> writer);

}  // namespace skiff::server
