#include "engine/speculation/prompt_lookup.h"

#include <algorithm>

namespace skiff {
namespace {

constexpr int hash_bits = 15;
// These bound a step's work, however long and repetitive the history is.
constexpr int max_places_tried = 32;
constexpr int64_t long_enough_match = 64;

size_t hash_of(std::span<const Token> tokens) {
    uint64_t hash = 0;
    for (const Token token : tokens) hash = (hash + token + 1) * 0x9E3779B97F4A7C15;
    return hash >> (64 - hash_bits);
}

// How many of the tokens before `place` are the history's last ones.
int64_t match_length(std::span<const Token> history, int64_t place, int64_t most) {
    int64_t length = 0;
    while (length < std::min(place, most) && history[place - 1 - length] == history.end()[-1 - length]) length++;
    return length;
}

}  // namespace

void PromptLookup::extend(Index& index, std::span<const Token> history) const {
    index.latest.resize(size_t{1} << hash_bits);
    const int64_t first = std::max<int64_t>(std::ssize(index.earlier), least_match_);
    index.earlier.resize(history.size() + 1);
    for (int64_t place = first; place <= std::ssize(history); place++) {
        int32_t& latest = index.latest[hash_of(history.subspan(place - least_match_, least_match_))];
        index.earlier[place] = latest;
        latest = static_cast<int32_t>(place);
    }
}

void PromptLookup::guess(const Index& index, Draft& draft) const {
    const std::span<const Token> history = draft.history;
    const int64_t most = std::max(long_enough_match, least_match_);
    int64_t best_place = 0, best_length = 0, place = index.earlier[history.size()];
    for (int tried = 0; place > 0 && tried < max_places_tried; tried++, place = index.earlier[place]) {
        if (const int64_t length = match_length(history, place, most); length > best_length) {
            best_place = place;
            best_length = length;
        }
    }
    if (best_length < least_match_) return;
    // A short match may be chance, so the guess is no longer than the match. Past the history's end it repeats itself.
    const std::span<const Token> sequel = history.subspan(best_place);
    for (int64_t i = 0; i < std::min(draft.limit, best_length); i++) draft.guesses.push_back(sequel[i % sequel.size()]);
}

Status PromptLookup::propose(Context& /*target*/, std::span<Draft> drafts) {
    for (Draft& draft : drafts) {
        Index& index = indexes_[draft.sequence];
        extend(index, draft.history);
        guess(index, draft);
    }
    return {};
}

}  // namespace skiff
