// Chooses each token's experts from their logits, as op::Route defines. One warp for each token; a lane holds the
// experts lane + 32 * i, and ends with the choice of its own number.
//
// From the host: EXPERTS, USED, SCORING, GROUPS, GROUPS_USED, NORMALIZE, SCALE, MIN_SUM, BIAS, THREADS and
// token_count().
#include "ptx.cuh"

enum { SOFTMAX, SIGMOID, SQRT_SOFTPLUS, LATE_SOFTMAX };
constexpr int COUNT = ceil_div(EXPERTS, 32), GROUP_SIZE = EXPERTS / GROUPS;
static_assert(USED <= 32 && GROUPS <= 32, "a lane has a choice, and a group");

// Ranks order as the numbers do, with NaN as minus infinity. Zero is below them all, for what is out of the running.
DEVICE u32 rank_of(float key) {
    const u32 bits = __float_as_uint(key != key ? minus_infinity() : key + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}
DEVICE float key_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank); }

// Takes the highest rank out of the running, and gives its index, the lowest among equals.
template <int SIZE>
DEVICE int take_best(u32 (&ranks)[SIZE], u32& best) {
    u32 own = ranks[0], own_index = lane_id();
    UNROLL for (int i = 1; i < SIZE; i++) if (ranks[i] > own) own = ranks[i], own_index = lane_id() + 32 * i;
    best = __reduce_max_sync(ALL_LANES, own);
    const int index = __reduce_min_sync(ALL_LANES, own == best ? own_index : ~0u);
    UNROLL for (int i = 0; i < SIZE; i++) ranks[i] = lane_id() + 32 * i == index ? 0 : ranks[i];
    return index;
}

DEVICE void keep_best_groups(u32 (&ranks)[COUNT]) {
    u32 group_rank[1] = {};
    for (int group = 0; group < GROUPS; group++) {
        u32 members[COUNT], first, second;
        UNROLL for (int i = 0; i < COUNT; i++) members[i] = (lane_id() + 32 * i) / GROUP_SIZE == group ? ranks[i] : 0;
        take_best(members, first), take_best(members, second);
        if (lane_id() == group) group_rank[0] = rank_of(key_of(first) + (GROUP_SIZE > 1 ? key_of(second) : 0));
    }
    u32 kept = 0, ignored;
    for (int i = 0; i < GROUPS_USED; i++) kept |= 1u << take_best(group_rank, ignored);
    UNROLL for (int i = 0; i < COUNT; i++) if (!(kept >> min((lane_id() + 32 * i) / GROUP_SIZE, 31) & 1)) ranks[i] = 0;
}

DEVICE float warp_max(float value) { return key_of(__reduce_max_sync(ALL_LANES, rank_of(value))); }

extern "C" __global__ void __launch_bounds__(THREADS)
    route(const int* counts, const float* logits, const float* bias, const float* factors, int* ids, float* weights) {
    const int lane = lane_id(), token = blockIdx.x * (THREADS / 32) + warp_id(), tokens = token_count(counts);
    let_next_kernel_start();
    if (BIAS && lane < COUNT) prefetch_line(bias + 32 * lane);
    wait_for_inputs();
    if (token >= tokens) return;

    float own[COUNT], top = minus_infinity(), total = 0;
    UNROLL for (int i = 0; i < COUNT; i++) {
        own[i] = lane + 32 * i < EXPERTS ? __ldcg(logits + u64(token) * EXPERTS + lane + 32 * i) : minus_infinity();
        top = fmaxf(top, own[i]);
    }
    if (SCORING == SOFTMAX) {
        top = warp_max(top);
        UNROLL for (int i = 0; i < COUNT; i++) total += expf(own[i] - top);
        total = warp_sum(total);
    }
    const auto score_of = [&](float logit) {
        if (SCORING == SOFTMAX) return expf(logit - top) / total;
        if (SCORING == SIGMOID) return 1 / (1 + expf(-logit));
        return SCORING == SQRT_SOFTPLUS ? sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit)))) : logit;
    };

    u32 ranks[COUNT], best;
    UNROLL for (int i = 0; i < COUNT; i++) {
        const int expert = lane + 32 * i;
        ranks[i] = expert < EXPERTS
                       ? rank_of((BIAS || GROUPS > 1 ? score_of(own[i]) : own[i]) + (BIAS ? __ldcg(bias + expert) : 0))
                       : 0;
    }
    if (GROUPS > 1) keep_best_groups(ranks);
    int chosen = 0;
    for (int slot = 0; slot < USED; slot++) {
        const int expert = take_best(ranks, best);
        if (lane == slot) chosen = expert;
    }

    float logit = 0;
    UNROLL for (int i = 0; i < COUNT; i++) {
        const float candidate = __shfl_sync(ALL_LANES, own[i], chosen % 32);
        if (chosen / 32 == i) logit = candidate;
    }
    float weight = score_of(logit);
    const auto sum_of_choices = [&] { return warp_sum(lane < USED ? weight : 0); };
    if (SCORING == LATE_SOFTMAX) {
        weight = expf(logit - warp_max(lane < USED ? logit : minus_infinity()));
        weight /= sum_of_choices();
    }
    if (NORMALIZE) weight /= fmaxf(sum_of_choices(), MIN_SUM);
    if (lane >= USED) return;
    ids[u64(token) * USED + lane] = chosen;
    weights[u64(token) * USED + lane] = weight * SCALE * (factors ? __ldcg(factors + chosen) : 1);
}
