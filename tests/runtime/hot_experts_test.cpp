#include "runtime/hot_experts.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace skiff {
namespace {

using testing::ElementsAre;

constexpr int64_t experts = 128, places = 48, used = 8;

int64_t follow_advice(HotExperts& hot) {
    const std::vector<HotExperts::Swap> swaps = hot.worthwhile_swaps();
    for (const HotExperts::Swap& swap : swaps) {
        hot.vacate(swap.place);
        hot.settle(swap.expert, swap.place);
    }
    return std::ssize(swaps);
}

struct Outcome {
    double hot_share;
    int64_t swaps;
};

Outcome generate(HotExperts& hot, const std::vector<double>& chances, int64_t tokens, std::mt19937& random) {
    std::discrete_distribution<int32_t> choose(chances.begin(), chances.end());
    int64_t hits = 0, swaps = 0;
    for (int64_t token = 1; token <= tokens; token++) {
        std::vector<int32_t> ids(used);
        for (int32_t& id : ids) hits += hot.place_of(id = choose(random)) != HotExperts::no_place;
        hot.count(ids, 1);
        if (token % 16 == 0) swaps += follow_advice(hot);
    }
    return {static_cast<double>(hits) / static_cast<double>(tokens * used), swaps};
}

TEST(HotExperts, FollowAChangeOfSubject) {
    std::vector<double> chances(experts);
    for (int64_t rank = 0; rank < experts; rank++) chances[rank] = 1 / (4.0 + static_cast<double>(rank));
    const double best =
        std::reduce(chances.begin(), chances.begin() + places) / std::reduce(chances.begin(), chances.end());
    HotExperts hot(experts, places);
    EXPECT_EQ(follow_advice(hot), places);
    std::mt19937 random(1);
    for (int subject = 0; subject < 3; subject++) {
        std::ranges::shuffle(chances, random);
        generate(hot, chances, 512, random);
        EXPECT_GT(generate(hot, chances, 512, random).hot_share, 0.93 * best);
    }
}

TEST(HotExperts, SeldomMoveByChance) {
    HotExperts hot(experts, places);
    follow_advice(hot);
    std::mt19937 random(2);
    EXPECT_LT(generate(hot, std::vector(experts, 1.0), 4096, random).swaps, 4096 / 64);
}

TEST(HotExperts, ALongStepOutweighsWhatCameBeforeIt) {
    HotExperts hot(3, 1);
    hot.count(std::vector<int32_t>(100'000, 1), 100'000);
    follow_advice(hot);
    EXPECT_EQ(hot.place_of(1), 0);
    hot.count(std::vector<int32_t>(400, 2), 400);
    follow_advice(hot);
    EXPECT_EQ(hot.place_of(2), 0);
    EXPECT_EQ(hot.place_of(1), HotExperts::no_place);
}

TEST(HotExperts, EachSlotGoesToOneSide) {
    HotExperts hot(6, 2);
    hot.settle(4, 0);
    hot.settle(2, 1);
    std::vector<int32_t> ids = {0, 2, 5, 1, 4, 4}, hot_ids(6);
    std::vector<float> hot_mix(6);
    EXPECT_EQ(hot.divide(ids, std::vector<float>{1, 2, 3, 4, 5, 6}, 2, hot_ids, hot_mix), 3);
    EXPECT_THAT(ids, ElementsAre(0, no_expert, 5, 1, no_expert, no_expert));
    EXPECT_THAT(hot_ids, ElementsAre(1, 1, 0, 0, 0, 0));
    EXPECT_THAT(hot_mix, ElementsAre(0, 2, 0, 0, 5, 6));
}

}  // namespace
}  // namespace skiff
