#pragma once

#include <span>
#include <vector>

#include "text/vocabulary.h"

namespace skiff {

// Compares one request's guesses with the tokens that its sampler picks, and rests a drafter that keeps missing.
// The sampler never sees a guess, so the request gets the tokens that it would get without them.
class Verifier {
public:
    // Call it once a step: whether it is time to ask for guesses.
    bool wants_draft();
    // Whether the latest drafts were useless, so that the next should be short.
    bool doubtful() const { return misses_ > 1; }
    void expect(Token last, std::span<const Token> guesses);
    void drop_guesses();
    void note_miss();

    // The request's last token and then the guesses; empty without any.
    std::span<const Token> run() const { return run_; }
    // Takes each token that is sampled in the step.
    void check(Token sampled);
    // Whether the step's remaining rows follow a wrong guess.
    bool refuted() const { return refuted_; }

    int64_t drafted() const { return drafted_; }
    int64_t accepted() const { return accepted_; }

private:
    std::vector<Token> run_;
    size_t next_ = 0;  // in run_
    bool refuted_ = false;
    int misses_ = 0;  // drafts in a row whose first guess was wrong
    int rest_steps_ = 0;
    int64_t drafted_ = 0, accepted_ = 0;
};

}  // namespace skiff
