#include "engine/speculation/draft_model.h"

#include <algorithm>

namespace skiff {

void DraftModel::forget(SequenceId sequence) {
    if (const auto entry = followers_.extract(sequence)) context_->retire(entry.mapped().sequence);
}

// Takes back wrong guesses, and gives the chunk that ends the history. Nothing if this model cannot hold the history.
Result<std::optional<Chunk>> DraftModel::catch_up(const Draft& draft) {
    const Cache& cache = context_->cache();
    const std::span<const Token> settled = draft.history.first(draft.history.size() - 1);
    if (!followers_.contains(draft.sequence)) followers_[draft.sequence] = {context_->reuse_prefix(settled)};
    auto& [sequence, agreed] = followers_[draft.sequence];

    agreed =
        std::ranges::mismatch(settled.subspan(agreed), cache.tokens(sequence).subspan(agreed)).in1 - settled.begin();
    agreed = cache.restorable_length(sequence, agreed);
    SKIFF_TRY(context_->truncate(sequence, agreed));

    Chunk rest = {sequence, draft.history.subspan(agreed)};
    if (!context_->check_tokens(rest.tokens, agreed + draft.limit - 1) || !context_->has_room({&rest, 1}))
        return std::optional<Chunk>();
    while (cache.tokens_to_snapshot(sequence) < std::ssize(rest.tokens)) {
        const Chunk part = {sequence, rest.tokens.first(cache.tokens_to_snapshot(sequence)), 0};
        SKIFF_TRY(context_->predict({&part, 1}, {}));
        rest.tokens = rest.tokens.subspan(part.tokens.size());
    }
    return std::optional(rest);
}

Status DraftModel::propose(Context& /*target*/, std::span<Draft> drafts) {
    // Reaching a lost device may take seconds, so it is not tried in the midst of an answer.
    if (followers_.empty()) SKIFF_TRY(context_->recover());
    std::vector<Chunk> chunks;
    std::vector<Draft*> able;
    for (Draft& draft : drafts) {
        SKIFF_ASSIGN(const std::optional<Chunk> chunk, catch_up(draft));
        if (!chunk) continue;
        chunks.push_back(*chunk);
        able.push_back(&draft);
    }
    return guess_in_turn(able, min_probability_, [&](std::span<Draft* const> going, const PredictionSink& sink) {
        if (const int64_t guessed = std::ssize(going[0]->guesses); guessed > 0) {
            chunks.clear();
            for (const Draft* draft : going)
                chunks.push_back({followers_[draft->sequence].sequence, std::span(draft->guesses).last(1), 1, guessed});
        }
        return context_->has_room(chunks) ? context_->predict(chunks, sink) : Status();
    });
}

}  // namespace skiff
