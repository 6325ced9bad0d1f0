// What the two forms of StateScan share.
#pragma once

#include "graph/scan_sizes.h"
#include "kernels/portable/kernels.h"

namespace skiff::portable {

class ScanGates {
public:
    ScanGates(Launch& launch, const Job& job, const op::StateScan& op);

    F32 rate(U32 head, U32 column) const { return rates_[Index(head) * sizes_.rates + column % sizes_.rates]; }
    F32 step(U32 token, U32 head, U32 column) const;
    F32 strength(U32 token, U32 head, F32 first_step) const;

private:
    F32 gate(U32 token, U32 head, U32 index) const;

    ScanSizes sizes_;
    bool delta_rule_;
    Input<F32> gates_, rates_;
    std::optional<Input<F32>> step_bias_;
};

// The chunked form. If it applies, it takes the sequences of more than max_decode_tokens.
bool scans_in_chunks(const op::StateScan& op, const Job& job);
int64_t chunk_scratch_bytes(const op::StateScan& op, const Job& job);
Launches chunk_launches(const op::StateScan& op, const Job& job);

}  // namespace skiff::portable
