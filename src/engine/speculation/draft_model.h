#pragma once

#include <map>
#include <memory>

#include "engine/speculation/drafter.h"

namespace skiff {

// A smaller model with the same tokens, in a context of its own, which generates greedily.
class DraftModel : public Drafter {
public:
    DraftModel(std::unique_ptr<Context> context, float min_probability)
        : context_(std::move(context)), min_probability_(min_probability) {}

    Status propose(Context& target, std::span<Draft> drafts) override;
    void forget(SequenceId sequence) override;

private:
    struct Follower {
        SequenceId sequence;
        int64_t agreed = 0;  // this many of its tokens are known to be the history's
    };

    Result<std::optional<Chunk>> catch_up(const Draft& draft);

    std::unique_ptr<Context> context_;
    float min_probability_;
    std::map<SequenceId, Follower> followers_;  // by the target's sequence
};

}  // namespace skiff
