// Attention that reads only chosen keys, the indexer that chooses them, and the pooling of tokens into entries.
#pragma once

#include "layers/attention.h"

namespace skiff {

// A cache with this step's rows in it. It is laid out plainly, so that any one row can be read.
struct StoredRows {
    Value rows;
    Paging paging;
};

// Each takes [tokens, heads, size]. Keys and values go into the user's formats.
StoredRows store_keys(ModelBuilder& model, const std::string& name, const Value& keys, const Paging& paging = {});
StoredRows store_values(ModelBuilder& model, const std::string& name, const Value& values);
// Keeps the last `window` rows of x[tokens, width] in f32.
StoredRows store_history(ModelBuilder& model, const std::string& name, const Value& x, int64_t window);

// The entry of each run of tokens, in the row of the token that ends it. `gates` and `gate_bias` may be absent.
struct PooledTokens {
    Value entries;  // [tokens, 1, size]
    Value starts;   // the runs' first positions, as a rope takes them
};
PooledTokens pool_tokens(ModelBuilder& model, const std::string& name, const op::PoolTokens& pooling,
                         const Value& values, const Value& gates = {}, const Value& gate_bias = {});

struct IndexerSettings {
    int64_t heads = 1;
    int64_t size = 1;
    int64_t chosen = 1;
};
IndexerSettings read_indexer(ModelBuilder& model);

// queries[tokens, heads, size], weights?[tokens, heads], keys[tokens, 1, size] -> the numbers of the best entries.
// The keys are cached. Models also scale the scores, and rotate both sides, but neither changes the choice.
Value choose_entries(ModelBuilder& model, const std::string& prefix, const op::Indexer& indexer, const Value& queries,
                     const Value& weights, const Value& keys);

// What a token attends to. op::SparseAttention says what each part means, and which may be absent.
struct SparseKeys {
    StoredRows keys, values;
    Value chosen;
    int64_t run = 1;
    StoredRows recent;
};
// -> [tokens, heads, value_size]
Value attend_sparsely(ModelBuilder& model, const std::string& prefix, const Value& queries, const SparseKeys& cache,
                      const AttentionSettings& settings);

}  // namespace skiff
