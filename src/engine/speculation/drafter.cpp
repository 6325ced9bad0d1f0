#include "engine/speculation/drafter.h"

#include <cmath>

namespace skiff {

Result<std::optional<Token>> best_guess(const Prediction& prediction, float min_probability) {
    const std::span<const op::Shortlist::Entry> list = prediction.shortlist();
    op::Shortlist::Entry best = list[0];
    for (size_t i = 0; i < list.size(); i += op::Shortlist::kept)
        if (list[i].logit > best.logit || (list[i].logit == best.logit && list[i].token < best.token)) best = list[i];
    if (!std::isfinite(best.logit)) return fail("the drafter gave non-finite logits");
    if (min_probability > 0) {
        float total = 0;
        for (const op::Shortlist::Entry& entry : list) total += std::exp(entry.logit - best.logit);
        if (1 / total < min_probability) return std::optional<Token>();
    }
    return std::optional(static_cast<Token>(best.token));
}

Status guess_in_turn(std::vector<Draft*> going, float min_probability, const DraftStep& predict) {
    for (Draft* draft : going) draft->guesses.reserve(draft->limit);  // a running step points into them
    for (int64_t guessed = 1; !going.empty(); guessed++) {
        SKIFF_TRY(predict(going, [&](size_t chunk, const Prediction& prediction) -> Status {
            SKIFF_ASSIGN(const std::optional<Token> guess, best_guess(prediction, min_probability));
            if (guess) going[chunk]->guesses.push_back(*guess);
            return {};
        }));
        std::erase_if(going,
                      [&](Draft* draft) { return std::ssize(draft->guesses) < guessed || guessed == draft->limit; });
    }
    return {};
}

}  // namespace skiff
