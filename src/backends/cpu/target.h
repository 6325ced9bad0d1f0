// The inner loops, compiled once for each instruction set. The rest of the back end splits the work and calls these.
#pragma once

#include <span>
#include <string_view>

#include "backends/cpu/sparse_routines.h"
#include "base/numeric.h"
#include "graph/ops.h"
#include "graph/scan_sizes.h"

// The layer for RISC-V's vectors needs Clang.
#if defined(__riscv) && __riscv_xlen == 64 && __clang_major__ >= 19
#define SKIFF_RISCV_VECTORS
#endif

namespace skiff::cpu {

constexpr int max_product_tokens = 32;

// How a product takes its activations. Tokens form tiles, and a tile holds each block for all its tokens in turn.
struct InputForm {
    int block_elements;
    int block_bytes;
    int tile_tokens;
    void (*prepare)(const float* row, int64_t width, std::byte* first_block);
    int min_tiled_tokens = 3;  // fewer go one by one, not as a padded tile
    int tiles_at_once = 1;     // the most in one product

    int64_t blocks(int64_t width) const { return ceil_div(width, block_elements); }
    int64_t bytes(int64_t tokens, int64_t width) const {
        return round_up(tokens, tile_tokens) * blocks(width) * block_bytes;
    }
    int64_t offset(int64_t token, int64_t width) const {
        return bytes(token - token % tile_tokens, width) + token % tile_tokens * block_bytes;
    }
};

// Kernels prefetch as they go, at some distance in bytes from what they read. A processor's own prefetcher stops at
// each page, and a burst of prefetches stalls the loads behind it.
// A distance of 0 turns them off.
struct Streaming {
    int64_t lookahead;      // in the weights that a tile of tokens reads
    int64_t token_streams;  // the places that one token reads at in turn
    int64_t token_lookahead;
};
constexpr int max_token_streams = 2;
// What gets the most from this processor's memory.
extern const Streaming streaming;

struct Product {
    const std::byte* panels;
    int64_t panel_count;
    int64_t blocks;  // of the input, in a row
    const std::byte* input;
    float* output;  // a row for each token
    int64_t output_stride;
    int64_t lookahead = streaming.lookahead;
    int64_t tiles = 1;
    int64_t streams = 1;  // for one token, up to max_token_streams
};

// For the panels of one format. A token's result is the same to the bit from each kernel.
struct ProductKernels {
    InputForm input;
    void (*multiply_token)(const Product&);  // null where even one token is tiled
    void (*multiply_tile)(const Product&);   // null where tiles always meet unpacked panels
    // Where it pays, panels that will meet many tiles are unpacked once.
    void (*unpack)(const std::byte* panels, int64_t blocks, std::byte* unpacked) = nullptr;
    void (*multiply_unpacked_tile)(const Product&) = nullptr;
    int unpacked_block_bytes = 0;  // for all rows of a panel
    int reused_bytes = 160 << 10;  // of the stored panels that a thread takes through all tokens
};

using ProductsOf = ProductKernels (*)(Format);

// output = activation(x + bias) * (up + up_bias) + residual, on `columns` of each row. Absent terms are null.
struct Epilogue {
    int64_t rows;
    int64_t columns;
    const float *x, *up;
    int64_t input_stride;
    const float *bias, *up_bias;
    const op::Activation* activation;
    const float* residual;
    float* output;
    int64_t output_stride;  // the residual's too
};

// One query's scaled scores for a run of keys.
struct ScoreRow {
    float* scores;
    int count;  // a multiple of 16
    int visible_begin, visible_end;
    float soft_cap;
    const float* bias;  // for the same keys, or null
    float slope;        // of the bias, or without one of the distance
    int position;       // of the query, counted from the first key
};

struct SoftmaxState {
    float maximum;
    float total;  // of exp(score - maximum)
};

// Sums of values are padded to a multiple of this many columns, and queries to whole tiles.
constexpr int value_columns = 64;
constexpr int query_tile = 4;

// sums[row] += weights[row] . values, for the first `tokens` of one head's page. The weights of the others are 0.
struct WeightedValues {
    const std::byte* page;
    int64_t tokens;
    int64_t width;
    const float* weights;
    int64_t weight_stride;
    int64_t rows;
    float* sums;
    int64_t lookahead;
    int64_t panel_bytes;  // of a page of keys
};

// A run of one sequence's tokens in a recurrent op. Pointers are to the first token, and to the first channel or head
// that the routine is to work on.
struct RecurrentRun {
    int64_t tokens;
    const float* state;     // before the first token; null stands for zeros
    float* const* updated;  // for each token, where the state after it goes. It may be where the one before it lies.
};

// Here `updated` is null for the tokens whose state is not wanted.
struct Convolution {
    RecurrentRun run;
    const float *x, *weight, *bias;
    int64_t channels, taps;
    int64_t stride;  // of x and of the state
    bool silu;
    float* output;
    int64_t output_stride;
};

struct Scan {
    static constexpr int64_t max_tokens = 16;
    RecurrentRun run;
    const op::StateScan& op;
    const ScanSizes& sizes;
    int64_t heads;  // of one group
    const float *values, *queries, *keys, *gates, *rates, *step_bias, *skip;
    float* output;
    float* scratch;

    static int64_t scratch_floats(int64_t key_size) { return 3 * max_tokens * round_up(key_size, 16); }
};

using AddValues = void (*)(const WeightedValues&);

struct Routines {
    int panel_rows;
    ProductsOf weight_product;
    ProductsOf batch_product;  // on a matrix unit, for panels that meet many tokens, or null
    ProductsOf key_product;
    AddValues (*value_sum)(Format);
    AddValues (*latent_sum)(Format);  // from a page of keys
    // Turns the scores into exp(score - maximum), with zeros for hidden keys.
    SoftmaxState (*exponentiate)(const ScoreRow&);
    void (*convolve)(const Convolution&);
    void (*scan)(const Scan&);
    void (*finish)(const Epilogue&);
    void (*normalize)(const op::Norm&, const float* x, const float* weight, const float* bias, int64_t width, float* y);
    void (*rotate)(const op::Hadamard&, const float* x, int64_t width, float* y);  // x may be y
    uint32_t (*read)(const std::byte* bytes, int64_t count);                       // whole kibibytes
    SparseRoutines sparse;
};

struct Target {
    std::string_view name;
    bool supported;  // by this processor
    const Routines* routines;
};

// Those built for this architecture, in the order of preference.
std::span<const Target> targets();

// The one called `name`, or with no name the first that is supported.
Result<Target> choose_target(std::string_view name, std::span<const Target> candidates = targets());

}  // namespace skiff::cpu
