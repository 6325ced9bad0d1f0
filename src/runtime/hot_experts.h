// Which experts of a block have a place on the GPU, and which deserve one.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "graph/ops.h"

namespace skiff {

class HotExperts {
public:
    static constexpr int32_t no_place = -1;

    struct Swap {
        int32_t expert, place;
        float gain;  // in recent uses
    };

    // All places start empty.
    HotExperts(int64_t experts, int64_t places)
        : uses_(experts), places_(experts, no_place), holders_(places, no_expert) {}

    int32_t place_of(int32_t expert) const { return places_[expert]; }

    // `ids` are the choices of that many tokens. Older tokens count for less.
    void count(std::span<const int32_t> ids, int64_t tokens);
    // Those that fill an empty place, or whose gain is more than chance would give. The best comes first.
    std::vector<Swap> worthwhile_swaps() const;
    void vacate(int32_t place);
    void settle(int32_t expert, int32_t place);

    // Moves the slots of hot experts from `ids` and `mix` to `hot_ids`, as places, and to `hot_mix`. What is left has
    // no_expert in `ids`, or no share in `hot_mix`. Gives the number of slots moved.
    int64_t divide(std::span<int32_t> ids, std::span<const float> mix, int64_t used, std::span<int32_t> hot_ids,
                   std::span<float> hot_mix) const;

private:
    std::vector<float> uses_;
    std::vector<int32_t> places_;   // by expert
    std::vector<int32_t> holders_;  // by place
};

}  // namespace skiff
