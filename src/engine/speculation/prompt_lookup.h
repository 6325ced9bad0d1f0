#pragma once

#include <map>

#include "engine/speculation/drafter.h"

namespace skiff {

// Finds where the history's last tokens came before, and guesses that what followed them follows again.
class PromptLookup : public Drafter {
public:
    explicit PromptLookup(int64_t least_match) : least_match_(least_match) {}

    Status propose(Context& target, std::span<Draft> drafts) override;
    void forget(SequenceId sequence) override { indexes_.erase(sequence); }

private:
    // Chains of the places where runs of `least_match` tokens with the same hash end, latest first. 0 ends a chain.
    struct Index {
        std::vector<int32_t> latest;   // by hash
        std::vector<int32_t> earlier;  // by place
    };

    void extend(Index& index, std::span<const Token> history) const;
    void guess(const Index& index, Draft& draft) const;

    int64_t least_match_;
    std::map<SequenceId, Index> indexes_;
};

}  // namespace skiff
