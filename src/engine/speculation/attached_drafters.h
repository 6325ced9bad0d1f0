// Drafters that are traced into the model's graph. All that they remember lies in the model's cache.
#pragma once

#include "engine/speculation/drafter.h"

namespace skiff {

// The model's multi-token-prediction head, which takes a step for each guess.
class HeadDrafter : public Drafter {
public:
    explicit HeadDrafter(float min_probability) : min_probability_(min_probability) {}

    Status propose(Context& target, std::span<Draft> drafts) override;

private:
    float min_probability_;
};

// DFlash. One step takes the last token and a mask for each guess, and fills in all the masks.
class BlockDrafter : public Drafter {
public:
    BlockDrafter(Token mask, float min_probability) : mask_(mask), min_probability_(min_probability) {}

    Status propose(Context& target, std::span<Draft> drafts) override;

private:
    Token mask_;
    float min_probability_;
};

}  // namespace skiff
