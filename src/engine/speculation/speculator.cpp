#include "engine/speculation/speculator.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/log.h"

namespace skiff {
namespace {

// Beyond about this many tokens a step's time grows with each, and wrong guesses cost what right ones save.
constexpr int64_t max_verified_tokens = 64;

}  // namespace

void Speculator::add(std::unique_ptr<Drafter> drafter, int64_t max_tokens) {
    if (max_tokens > 0) drafters_.push_back({std::move(drafter), max_tokens});
}

void Speculator::forget(SequenceId sequence) {
    for (const Entry& entry : drafters_) entry.drafter->forget(sequence);
}

void Speculator::speculate(Context& target, std::vector<Asker> askers) {
    if (askers.empty()) return;
    const int64_t share = std::min(max_verified_tokens, target.step_outputs()) / std::ssize(askers) - 1;
    for (auto& [draft, verifier] : askers) {
        draft.limit = std::min({draft.limit, share, target.options().draft_tokens});
        if (verifier->doubtful()) draft.limit = std::min(draft.limit, min_tokens_);
        if (!verifier->wants_draft()) draft.limit = 0;
    }
    for (Entry& entry : drafters_) {
        std::erase_if(askers, [&](const Asker& asker) {
            return asker.draft.limit < min_tokens_ || !asker.verifier->run().empty();
        });
        if (!askers.empty()) consult(entry, target, askers);
    }
}

void Speculator::consult(Entry& entry, Context& target, std::span<const Asker> askers) const {
    std::vector<Draft> drafts;
    for (const Asker& asker : askers)
        drafts.emplace_back(asker.draft).limit = std::min(asker.draft.limit, entry.max_tokens);
    if (const Status status = entry.drafter->propose(target, drafts); !status) {
        log_message(entry.has_failed ? LogLevel::debug : LogLevel::warning, "generating without a draft: {}",
                    status.error().message);
        entry.has_failed = true;
        for (const Asker& asker : askers) asker.verifier->note_miss();
        return;
    }
    // A draft model's vocabulary may be padded further than the model's.
    const auto is_unknown = [&](Token token) { return token >= target.model().vocabulary_size; };
    for (size_t i = 0; i < drafts.size(); i++) {
        const std::span guesses(drafts[i].guesses.begin(), std::ranges::find_if(drafts[i].guesses, is_unknown));
        if (std::ssize(guesses) < min_tokens_) continue;
        log_message(LogLevel::debug, "guessed after {} tokens: {}", drafts[i].history.size(), fmt::join(guesses, " "));
        askers[i].verifier->expect(drafts[i].history.back(), guesses);
    }
}

}  // namespace skiff
