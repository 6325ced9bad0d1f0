// Self-attention over the paged cache.
#pragma once

#include <optional>
#include <string>

#include "layers/basic.h"
#include "layers/rotary.h"

namespace skiff {

struct AttentionSettings {
    int64_t heads = 1;
    int64_t key_value_heads = 1;
    int64_t key_size = 1;
    int64_t value_size = 1;

    Bias bias = Bias::if_present;
    std::optional<float> head_norm_epsilon;  // if each head of queries and keys has an RMS norm
    std::optional<Rotary> rotary;
    Value query_scales;          // [tokens, 1] or absent: they multiply the queries as these are projected
    int64_t window = 0;          // 0: all earlier tokens
    std::optional<float> scale;  // of the scores, in place of 1 / sqrt(key_size)
    float soft_cap = 0;
    bool sees_ahead = false;  // a token sees the later ones of its step too, even in a causal model
    bool sinks = false;       // from the tensor attn_sinks
};

// The sizes. The rest is the family's to set. With a `block`, head counts may differ from block to block.
AttentionSettings read_attention_sizes(ModelBuilder& model, int64_t width, std::optional<int64_t> block = {});

// Whether a block has the sliding window. Files list that for each block, or give a period whose last block has none.
bool block_slides(ModelBuilder& model, int64_t block, int64_t usual_period);
// Mistral's long contexts sharpen attention by steps, as the position grows. Absent if the file does not ask for it.
Value read_query_scales(ModelBuilder& model);
Value scale_queries(ModelBuilder& model, const Value& rows, const AttentionSettings& settings);

// From the projections of x to the output projection. Q, K and V are three tensors or the rows of one.
Value self_attention(ModelBuilder& model, const std::string& prefix, const Value& x, const AttentionSettings& settings);

// Its steps, for families that do more between them. Heads are [tokens, heads, size].
struct Heads {
    Value queries, keys, values;
};
// Q, K and V with their heads side by side. A head has `query_size` rows in Q.
std::vector<Value> project_rows(ModelBuilder& model, const std::string& prefix, const Value& x,
                                const AttentionSettings& settings, int64_t query_size);
Heads project_heads(ModelBuilder& model, const std::string& prefix, const Value& x, const AttentionSettings& settings);
// For queries or keys: the norm and the rope, where the settings have them.
Value position_heads(ModelBuilder& model, const std::string& norm_name, Value heads, const AttentionSettings& settings);

// Queries, keys or values in the basis of a cache of this format. A quantized one is rotated, and padded to blocks.
Value rotate(Graph& graph, const Value& heads, Format format);
// A rotated value is read in whole blocks, so that it can be turned back. What it has too much is then dropped.
struct ValueReading {
    int64_t width;
    std::optional<op::Hadamard> back;
};
ValueReading reading_of(const TensorType& plane, int64_t value_size);

// A layer's cache with this step's tokens in it, and the queries that are to read it.
struct CachedHeads {
    Value queries;  // in the basis of the keys
    Value keys;
    Value values;  // absent for a latent: the first value_size elements of each key
};
CachedHeads cache_heads(ModelBuilder& model, const std::string& prefix, const Heads& heads,
                        const AttentionSettings& settings);
// Stores them where an earlier layer without a window did, for models whose sequences end with the step.
CachedHeads overwrite_heads(ModelBuilder& model, const CachedHeads& cache, const Heads& heads);
// For a later layer of the same sizes and window, which stores nothing.
CachedHeads share_heads(ModelBuilder& model, const CachedHeads& cache, const Value& queries);
// -> [tokens, heads, value_size]
Value attend(ModelBuilder& model, const std::string& prefix, const CachedHeads& cache,
             const AttentionSettings& settings);
// Takes the heads apart or already joined in rows.
Value project_output(ModelBuilder& model, const std::string& prefix, const Value& heads, int64_t width,
                     Bias bias = Bias::if_present);

}  // namespace skiff
