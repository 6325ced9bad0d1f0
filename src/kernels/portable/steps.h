// The parts of simple kernels that fused ones use too.
#pragma once

#include "kernels/portable/launch.h"

namespace skiff::portable {

F32 evaluate(const Expression& expression, const std::vector<F32>& operands);

// The whole workgroup must reach it.
F32 sum_over_row(int64_t width, const std::function<F32(U32)>& term);

// Applies the Walsh-Hadamard transform to each block of the first `count` values, but for the factor that it gives.
// It begins and ends with a barrier.
float transform_blocks(const Shared<F32>& values, int64_t count, int64_t block);

// What rope does to one column of any head of a token.
struct Turn {
    Bool applies;
    U32 column, partner;
    F32 cosine, sine;
    float magnitude;

    // For the head whose columns `element` gives.
    F32 apply(const std::function<F32(U32)>& element) const {
        const F32 own = element(column);
        return choose(applies, fma(own, cosine, element(partner) * sine) * magnitude, own);
    }
};

class RopeStep {
public:
    RopeStep(const op::Rope& op, Launch& launch, const Job& job, int positions_slot, int frequencies_slot);
    Turn turn(Index token, U32 column) const;

private:
    const op::Rope& op_;
    Input<I32> positions_;
    Input<F32> frequencies_;
    int64_t pairs_, axes_;
};

class CacheWriter {
public:
    CacheWriter(Launch& launch, const Job& job, int cache_slot, int slots_slot);

    U32 slot_of(Index token) const { return U32(slots_[token]); }
    // Encodes a head, whose columns `element` gives, guided by so many queries. The whole workgroup must reach it.
    void write_head(U32 slot, U32 head, const std::function<F32(U32 column)>& element, int64_t queries,
                    const std::function<F32(int64_t query, U32 column)>& query_element) const;

private:
    void store(U32 slot, U32 head, U32 place, U32 half) const;

    const TensorType& type_;
    Input<I32> slots_;
    Output<U32> cache_;
};

}  // namespace skiff::portable
