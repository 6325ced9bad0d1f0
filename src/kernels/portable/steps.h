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

class RopeStep {
public:
    RopeStep(const op::Rope& op, Launch& launch, const Job& job, int positions_slot, int frequencies_slot);
    // One column of the result, for the head whose columns `element` gives.
    F32 apply(Index token, U32 column, const std::function<F32(U32)>& element) const;

private:
    const op::Rope& op_;
    Input<I32> positions_;
    Input<F32> frequencies_;
    int64_t pairs_, axes_;
};

class CacheWriter {
public:
    CacheWriter(Launch& launch, const Job& job, int cache_slot, int slots_slot);

    int64_t row_blocks() const { return type_.width() / info(type_.format).block_elements; }
    U32 slot_of(Index token) const { return U32(slots_[token]); }
    // Encodes one block of a head, whose columns `element` gives.
    void write_block(U32 slot, U32 head, U32 block, const std::function<F32(U32)>& element) const;
    // Encodes a whole head, guided by its token's queries. `row` counts the heads of all tokens. The whole workgroup
    // must reach it.
    void write_guided(U32 row, const Input<F32>& queries, int64_t query_heads,
                      const std::function<F32(U32)>& element) const;

private:
    void store(U32 slot, U32 head, U32 block, const std::vector<U32>& halves) const;

    const TensorType& type_;
    Input<I32> slots_;
    Output<U32> cache_;
};

}  // namespace skiff::portable
