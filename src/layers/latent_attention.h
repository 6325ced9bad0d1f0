// Multi-head latent attention. A token leaves one vector in the cache: its latent, and then the turned part of its
// keys, which all heads share. Each head's key matrix is applied to the queries instead, and its value matrix to the
// result, so keys and values are never expanded.
#pragma once

#include "layers/attention.h"

namespace skiff {

struct LatentSettings {
    AttentionSettings attention;  // as the cache sees it: one head, whose value is the latent
    int64_t query_rank = 0;       // 0: queries come straight from x
    // Of a head as it was trained:
    int64_t plain_size = 1;   // the part of a key that comes from the latent
    int64_t turned_size = 1;  // the part with the rope
    int64_t value_size = 1;
    float epsilon = 0;

    int64_t rank() const { return attention.value_size; }
};

LatentSettings read_latent_attention(ModelBuilder& model, int64_t width, RopeSettings::Mode mode);

// From the projections of x to the output projection.
Value latent_attention(ModelBuilder& model, const std::string& prefix, const Value& x, const LatentSettings& settings);

// What comes before the cache, and after it, for families that attend in another way.
struct LatentHeads {
    Value queries;       // [tokens, heads, rank + turned_size]
    Value keys;          // [tokens, 1, rank + turned_size]
    Value query_source;  // what the queries are projected from: [tokens, query_rank], or x
};
LatentHeads project_latent(ModelBuilder& model, const std::string& prefix, const Value& x,
                           const LatentSettings& settings);
// [tokens, heads, rank] -> [tokens, width]
Value expand_latent(ModelBuilder& model, const std::string& prefix, const Value& heads, int64_t width,
                    const LatentSettings& settings);

}  // namespace skiff
