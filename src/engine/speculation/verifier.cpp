#include "engine/speculation/verifier.h"

#include <algorithm>

namespace skiff {
namespace {

// After more misses than the first, each doubles the rest: up to 64 steps.
constexpr int free_misses = 2, max_misses = free_misses + 7;

}  // namespace

bool Verifier::wants_draft() {
    if (rest_steps_ == 0) return true;
    rest_steps_--;
    return false;
}

void Verifier::drop_guesses() {
    run_.clear();
    refuted_ = false;
}

void Verifier::expect(Token last, std::span<const Token> guesses) {
    next_ = 1;
    run_.assign(1, last);
    run_.insert(run_.end(), guesses.begin(), guesses.end());
}

void Verifier::note_miss() {
    misses_ = std::min(misses_ + 1, max_misses);
    if (misses_ > free_misses) rest_steps_ = 1 << (misses_ - free_misses - 1);
}

void Verifier::check(Token sampled) {
    if (next_ >= run_.size()) return;
    refuted_ = sampled != run_[next_];
    if (next_ == 1) {
        drafted_ += std::ssize(run_) - 1;
        if (refuted_) note_miss();
    }
    if (refuted_) return;
    misses_ = 0;
    accepted_++;
    next_++;
}

}  // namespace skiff
