// What guesses the tokens that a model is about to generate. docs/speculation.md explains.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "engine/context.h"

namespace skiff {

struct Draft {
    SequenceId sequence;             // in the model's context; it holds all of the history but its last token
    std::span<const Token> history;  // for one sequence it only grows, until Drafter::forget()
    int64_t limit = 0;               // the most guesses that are wanted
    std::vector<Token> guesses;
};

class Drafter {
public:
    virtual ~Drafter() = default;

    // Fills in the guesses, which may be none. Each limit is at least 1, and the histories' last tokens and the guesses
    // together are at most Context::step_outputs(). The sequences in `target` stay as they are.
    virtual Status propose(Context& target, std::span<Draft> drafts) = 0;
    virtual void forget(SequenceId /*sequence*/) {}
};

// The likeliest token, unless its probability among the listed ones is under the minimum.
Result<std::optional<Token>> best_guess(const Prediction& prediction, float min_probability);

// For drafters that guess one token at a time. `predict` gets the drafts that go on, each with as many guesses so far,
// and gives the sink a row for each. Without a row a draft ends.
using DraftStep = std::function<Status(std::span<Draft* const> going, const PredictionSink& sink)>;
Status guess_in_turn(std::vector<Draft*> going, float min_probability, const DraftStep& predict);

}  // namespace skiff
