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

// A family with several residual streams, [tokens, streams, width], runs its blocks itself and gives the head these.
struct HeadParts {
    int64_t block;
    float epsilon;
    DecoderBlock run_block;
    // From the head's streams to what the output matrix meets. `prefix` is that of the head's own tensors.
    std::function<Value(const std::string& prefix, const Value& streams)> join;
};

// Ends a model. The head reads `streams`, from the last block, and the output matrix meets `hidden`.
void finish_decoder(ModelBuilder& model, const Embedding& embedding, const Value& streams, const Value& hidden,
                    const HeadParts& head);

// The head's own tensor if the file has `own` + ".weight", and otherwise the model's.
std::string own_or_shared(const ModelBuilder& model, const std::string& own, const std::string& shared);

}  // namespace skiff
