#include "runtime/hot_experts.h"

#include <algorithm>
#include <cmath>

namespace skiff {
namespace {

constexpr float half_life_tokens = 256;
// A swap must gain the uses that repay its transfer, and more than chance would give.
constexpr float least_gain = 9, least_deviations = 2;

}  // namespace

void HotExperts::count(std::span<const int32_t> ids, int64_t tokens) {
    if (tokens == 0) return;
    // A step's tokens weigh the same, and together as much as they would one by one.
    const float kept = std::exp2(-static_cast<float>(tokens) / half_life_tokens);
    const float weight = (1 - kept) / (1 - std::exp2(-1 / half_life_tokens)) / static_cast<float>(tokens);
    // Fading for ever, a count would become subnormal, and slow.
    for (float& uses : uses_) uses = uses > 0x1p-10f ? uses * kept : 0;
    for (const int32_t id : ids) uses_[id] += weight;
}

std::vector<HotExperts::Swap> HotExperts::worthwhile_swaps() const {
    std::vector<int32_t> cold, places(holders_.size());
    for (int32_t expert = 0; expert < std::ssize(uses_); expert++)
        if (places_[expert] == no_place) cold.push_back(expert);
    for (int32_t place = 0; place < std::ssize(places); place++) places[place] = place;
    const auto uses_at = [&](int32_t place) {
        return holders_[place] == no_expert ? -INFINITY : uses_[holders_[place]];
    };
    std::ranges::stable_sort(cold, std::greater(), [&](int32_t expert) { return uses_[expert]; });
    std::ranges::stable_sort(places, std::less(), uses_at);

    std::vector<Swap> swaps;
    for (size_t i = 0; i < std::min(cold.size(), places.size()); i++) {
        const float coming = uses_[cold[i]], leaving = uses_at(places[i]);
        const float deviation = std::sqrt(coming + std::max(leaving, 0.0f));
        if (coming - leaving <= std::max(least_gain, least_deviations * deviation)) break;
        swaps.push_back({cold[i], places[i], coming - leaving});
    }
    return swaps;
}

void HotExperts::vacate(int32_t place) {
    if (holders_[place] != no_expert) places_[holders_[place]] = no_place;
    holders_[place] = no_expert;
}

void HotExperts::settle(int32_t expert, int32_t place) {
    holders_[place] = expert;
    places_[expert] = place;
}

int64_t HotExperts::divide(std::span<int32_t> ids, std::span<const float> mix, int64_t used, std::span<int32_t> hot_ids,
                           std::span<float> hot_mix) const {
    int64_t moved = 0;
    for (int64_t first = 0; first < std::ssize(ids); first += used) {
        // A slot without a share repeats one of its token's, whose weights are read anyway.
        int32_t filler = 0;
        for (const int32_t id : ids.subspan(first, used)) filler = std::max(filler, places_[id]);
        for (int64_t slot = first; slot < first + used; slot++) {
            const int32_t place = places_[ids[slot]];
            hot_ids[slot] = place == no_place ? filler : place;
            hot_mix[slot] = place == no_place ? 0 : mix[slot];
            if (place == no_place) continue;
            ids[slot] = no_expert;
            moved++;
        }
    }
    return moved;
}

}  // namespace skiff
