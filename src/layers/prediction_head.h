// Decoders that may have a multi-token-prediction head: one more block, which guesses the token after the next.
#pragma once

#include <functional>

#include "layers/basic.h"

namespace skiff {

// Gives the residual stream after a block. The last of the main blocks calls output_rows().
using DecoderBlock = std::function<Value(int64_t block, Value x)>;

// From the embedding through `blocks` blocks and the last RMS norm to the output. If the task asks for the head,
// block number `blocks` is attached as the drafter. That one must keep nothing but pages, and share none.
void trace_decoder(ModelBuilder& model, int64_t width, int64_t blocks, float epsilon, const DecoderBlock& run_block);

}  // namespace skiff
