#include "engine/speculation/attached_drafters.h"

namespace skiff {

Status HeadDrafter::propose(Context& target, std::span<Draft> drafts) {
    std::vector<Growth> room;
    std::vector<Draft*> all;
    for (Draft& draft : drafts) {
        room.push_back({draft.sequence, draft.limit});
        all.push_back(&draft);
    }
    std::vector<Chunk> chunks;
    const auto step = [&](std::span<Draft* const> going, const PredictionSink& sink) {
        const int64_t guessed = std::ssize(going[0]->guesses);
        chunks.clear();
        for (const Draft* draft : going)
            chunks.push_back({draft->sequence, (guessed > 0 ? std::span(draft->guesses) : draft->history).last(1)});
        return target.predict_draft(chunks, guessed, sink);
    };
    return target.with_draft_room(room, [&] { return guess_in_turn(all, min_probability_, step); });
}

Status BlockDrafter::propose(Context& target, std::span<Draft> drafts) {
    std::vector<std::vector<Token>> blocks(drafts.size());
    std::vector<Growth> room;
    std::vector<Chunk> chunks;
    for (size_t i = 0; i < drafts.size(); i++) {
        blocks[i].assign(drafts[i].limit + 1, mask_);
        blocks[i][0] = drafts[i].history.back();
        room.push_back({drafts[i].sequence, std::ssize(blocks[i])});
        chunks.push_back({drafts[i].sequence, blocks[i], drafts[i].limit});
    }
    std::vector<bool> ended(drafts.size());
    const PredictionSink take = [&](size_t chunk, const Prediction& prediction) -> Status {
        SKIFF_ASSIGN(const std::optional<Token> guess, best_guess(prediction, min_probability_));
        if (!guess) ended[chunk] = true;
        if (!ended[chunk]) drafts[chunk].guesses.push_back(*guess);
        return {};
    };
    return target.with_draft_room(room, [&] { return target.predict_draft(chunks, 0, take); });
}

}  // namespace skiff
