// Lays sequences out in shuffled pages, and builds the graph that attends to them.
#pragma once

#include "check/problem.h"
#include "check/random.h"
#include "graph/rope_table.h"

namespace skiff::checks {

// What a model does between its projections and attention, and after it.
struct AttentionChain {
    int64_t key_size;  // before rotation, which pads heads to the sizes that the caches have
    int64_t value_size;
    bool norm = false;
    std::optional<RopeSettings> rope;
    bool shows_queries = false;  // as a second output, which keeps the steps from being fused
};

struct AttentionSetup {
    Format key_format;
    Format value_format;
    int64_t heads;
    int64_t cache_heads;
    int64_t key_size;
    int64_t value_size;
    op::Attention attention;
    int64_t bias_heads = 0;  // 0 for no bias
    std::vector<float> slopes;
    std::vector<float> sinks;
    // With a chain, the graph writes each step's own keys and values, drawn at random, and rotates quantized ones.
    std::optional<AttentionChain> chain;
    int64_t first_page = 0;  // those before it are never touched
    int64_t bias_pitch = 0;  // if set, the width of bias rows, which are touched only at their start
    int64_t least_bias_width = 1;
};

struct Sequence {
    int64_t tokens;
    int64_t length;
    std::vector<float> queries;  // [tokens, heads, key size]
    std::vector<float> keys;     // [length, cache heads, key size]
    std::vector<float> values;   // [length, cache heads, value size]
    std::vector<float> bias;     // [tokens, bias heads, length]
};

using Batch = std::vector<Sequence>;

// One launch for each batch. The tolerance is the usual one for the formats.
Problem attention_problem(const AttentionSetup& setup, const std::vector<Batch>& batches, Random& random);

// Scores have a deviation of 1 at the usual scale.
Sequence random_sequence(const AttentionSetup& setup, int64_t tokens, int64_t length, Random& random);

// Heads of these sizes, with the usual scale.
AttentionSetup plain_setup(Format keys, Format values, int64_t heads, int64_t cache_heads, int64_t key_size,
                           int64_t value_size);

// The same with a chain, and heads padded to whole blocks.
AttentionSetup chain_setup(Format keys, Format values, int64_t heads, int64_t cache_heads, const AttentionChain& chain);

// One key of thousands barely moves the result. Larger values at the edges show one that is dropped or let in.
void mark_edges(const AttentionSetup& setup, Sequence& sequence);

std::vector<float> alibi_slopes(int64_t heads, float max_bias);

}  // namespace skiff::checks
