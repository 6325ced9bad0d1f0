#pragma once

#include "ptx.cuh"

// Staged tokens that one block of gemm.cu multiplies with one expert's weights.
struct __align__(16) TokenRun {
    int expert, first, end;
};

DEVICE TokenRun load_run(const TokenRun* run) {
    const int4 words = __ldcg(reinterpret_cast<const int4*>(run));
    return {words.x, words.y, words.z};
}

// The expert of slot `pair % SLOTS` of token `pair / SLOTS`. Without ids each slot has its own, as heads do. Ids are
// clamped, because kernels also read them early, to prefetch, when they may be anything.
template <int SLOTS, int EXPERTS>
DEVICE int expert_of(const int* ids, int pair) {
    return ids ? min(u32(__ldcg(ids + pair)), u32(EXPERTS - 1)) : pair % SLOTS;
}
