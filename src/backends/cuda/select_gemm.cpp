// Sizes gemm.cu and the kernels that stage its tokens.
#include <algorithm>
#include <utility>

#include "backends/cuda/product.h"
#include "base/numeric.h"

namespace skiff::cuda {
namespace {

constexpr int64_t warps = 8;

struct GemmShape {
    int64_t block_tokens, warp_tiles, splits;
    int64_t chunk_steps, token_stages, weight_stages, blocks_per_sm, shared_bytes;
    int64_t token_blocks, row_blocks;
    int64_t folds = 1;
};

int64_t pairs_of(const Product& product) { return product.tokens * product.slots; }
int64_t most_experts_used(const Product& product) { return std::min(product.experts, pairs_of(product)); }

std::optional<GemmShape> fit(const Product& product, const Target& target, int64_t block_tokens, int64_t warp_tiles,
                             int64_t splits, int64_t folds) {
    GemmShape shape = {.block_tokens = block_tokens, .warp_tiles = warp_tiles, .splits = splits, .folds = folds};
    const bool narrow = block_tokens <= 64;
    shape.chunk_steps = narrow ? 8 : 4;
    // Each expert may end in a block that it does not fill.
    shape.token_blocks = ceil_div(pairs_of(product), block_tokens) + most_experts_used(product);
    shape.row_blocks = product.blocks(warps * warp_tiles / product.matrices_per_output());
    if ((product.experts ? shape.token_blocks : shape.row_blocks) > max_grid_side) return std::nullopt;
    const int64_t token_stage = block_tokens * shape.chunk_steps * 32 + 16;
    const int64_t weight_stage = warps * (warp_tiles * product.unit_bytes() + 8);
    // Narrow blocks wait for weights and for the tensor cores' latency, which a second block hides.
    for (shape.blocks_per_sm = block_tokens * warp_tiles <= 64 ? 2 : 1; shape.blocks_per_sm > 0;
         shape.blocks_per_sm--) {
        const int64_t budget = (shape.blocks_per_sm == 2 ? target.half_shared_bytes() : target.shared_bytes) - 16;
        shape.token_stages = std::min<int64_t>((budget - 2 * weight_stage) / token_stage, narrow ? 5 : 8);
        if (shape.token_stages < (shape.blocks_per_sm == 2 ? 4 : 2)) continue;
        shape.weight_stages = std::min<int64_t>((budget - shape.token_stages * token_stage) / weight_stage, 8);
        shape.shared_bytes = shape.token_stages * token_stage + shape.weight_stages * weight_stage + 16;
        return shape;
    }
    return std::nullopt;
}

// In cycles, fitted to an H100.
int64_t estimate(const Product& product, const GemmShape& shape, const Target& target) {
    const int64_t token_blocks =
        std::max(shape.token_blocks - most_experts_used(product) / 2, most_experts_used(product));
    const int64_t waves = ceil_div(token_blocks * shape.row_blocks * shape.splits, target.multiprocessors);
    const int64_t columns = ceil_div(ceil_div(product.columns(), column_step), shape.splits) * column_step;
    const int64_t sums = shape.warp_tiles * shape.block_tokens;
    // For 64 columns: the tensor cores, unpacking, or reading activations from L2.
    const int64_t chunk = std::max({4 * sums + 40, 190 * shape.warp_tiles + 60, 5 * shape.block_tokens});
    const int64_t ends = 2000 + 14 * sums + (shape.splits > 1 ? 2500 + 12 * sums * (1 + shape.splits) : 0);
    return waves * (columns / 64 * chunk + ends);
}

// With `parts`, only shapes that sum the columns in so many: as splits, or as folds in one block.
std::optional<GemmShape> choose(const Product& product, const Target& target, std::optional<int64_t> parts = {}) {
    std::optional<GemmShape> best;
    for (const int64_t block_tokens : {16, 32, 64, 128, 256}) {
        for (int64_t warp_tiles = product.matrices_per_output(); warp_tiles <= 2; warp_tiles++) {
            if (block_tokens * warp_tiles > 256) continue;  // registers
            for (const int64_t splits : {1, 2, 3, 4, 5, 6, 8}) {
                if (splits > (product.experts ? 1 : ceil_div(product.columns(), column_step))) break;
                const int64_t folds = parts && splits == 1 ? *parts : 1;
                if ((parts && splits * folds != *parts) || (folds > 1 && block_tokens * warp_tiles > 128)) continue;
                const std::optional<GemmShape> shape = fit(product, target, block_tokens, warp_tiles, splits, folds);
                if (shape && (!best || estimate(product, *shape, target) < estimate(product, *best, target)))
                    best = shape;
            }
        }
    }
    return best;
}

// For each block of rows, the sums to which several blocks contribute.
int64_t meeting_places(const Product& product, const GemmShape& shape) {
    if (is_present(product.mix)) return product.tokens;
    return shape.splits > 1 ? shape.token_blocks : 0;
}

// The parts of the kernel's scratch.
struct Staging {
    Staging(const Product& product, const GemmShape& shape)
        // An expert's tokens start at a multiple of eight, and a block reads past the end of the last one's.
        : padded_tokens(product.experts
                            ? round_up(pairs_of(product), 8) + 8 * most_experts_used(product) + shape.block_tokens
                            : shape.token_blocks * shape.block_tokens),
          padded_columns(round_up(product.columns(), column_step)),
          counters(shape.row_blocks * meeting_places(product, shape)) {
        const auto take = [&](int64_t size) { return take_scratch(bytes, size); };
        tokens = take(padded_tokens * padded_columns * 2);
        factors = take(padded_tokens * 4);
        arrivals = take(counters * 4);
        partial_sums = take(4 * (is_present(product.mix) ? pairs_of(product) * product.matrices[0].rows
                                                         : counters * shape.splits * warps * shape.warp_tiles *
                                                               tile_rows * shape.block_tokens));
        if (!product.experts) return;
        places = take(pairs_of(product) * 4);
        output_rows = take(padded_tokens * 4);
        runs = take(shape.token_blocks * 16);
    }

    int64_t padded_tokens, padded_columns, counters, bytes = 0;
    Parameter tokens, factors, arrivals, partial_sums, places = number(0), output_rows = number(0), runs = number(0);
};

Launch group_launch(const Product& product, const GemmShape& shape, const Staging& staging) {
    Launch launch = product.input_source().set("BLOCK_TOKENS", shape.block_tokens).launch("group_tokens", 1024);
    launch.parameters = {
        counts(), product.ids, staging.places, staging.output_rows, staging.runs, number(shape.token_blocks)};
    return launch;
}

Launch stage_launch(const Product& product, const Staging& staging, const Target& target) {
    // A thread takes 16 columns, or 32 of long rows when there are tokens enough to fill the GPU.
    const int64_t thread_columns = staging.padded_columns > 4096 && product.tokens > target.multiprocessors ? 32 : 16;
    const auto threads =
        static_cast<int>(std::min<int64_t>(round_up(staging.padded_columns / thread_columns, 32), 1024));
    Source source = product.input_source();
    source.set("PADDED_COLUMNS", staging.padded_columns).set("COPIES", product.slots / product.rows_per_token);
    Launch launch = source.set("THREADS", threads).launch("stage_tokens", threads);
    launch.blocks[0] = product.tokens * product.rows_per_token;
    launch.parameters = {counts(),        product.x,        product.norm_weight,           staging.tokens,
                         staging.factors, staging.arrivals, number(staging.padded_tokens), number(staging.counters),
                         staging.places};
    return launch;
}

Launch gemm_launch(const Product& product, const GemmShape& shape, const Staging& staging, const Target& target) {
    Source source = product.source();
    if (target.has_wgmma()) source.line(print_wgmma_from_registers(static_cast<int>(shape.block_tokens), false, false));
    source.set("BLOCK_TOKENS", shape.block_tokens).set("WARP_TILES", shape.warp_tiles).set("SPLITS", shape.splits);
    source.set("FOLDS", shape.folds).set("MIXED", is_present(product.mix));
    source.set("CHUNK_STEPS", shape.chunk_steps).set("TOKEN_STAGES", shape.token_stages);
    source.set("WEIGHT_STAGES", shape.weight_stages).set("UNIT_BYTES", product.unit_bytes());
    source.set("READ_ONCE", shape.token_blocks == 1).set("BLOCKS_PER_SM", shape.blocks_per_sm);
    Launch launch = source.launch("gemm", 32 * warps, shape.shared_bytes);
    launch.blocks = {shape.token_blocks, shape.row_blocks, shape.splits};
    if (product.experts) std::swap(launch.blocks[0], launch.blocks[1]);
    launch.parameters = {counts(),
                         staging.tokens,
                         staging.factors,
                         staging.arrivals,
                         number(staging.padded_tokens),
                         staging.partial_sums,
                         staging.runs,
                         staging.output_rows,
                         product.mix};
    product.add_operands(launch);
    return launch;
}

}  // namespace

int64_t parts_for_any_batch(const Product& product, const Target& target) {
    Product usual = product;
    usual.tokens = 32;
    const std::optional<GemmShape> shape = choose(usual, target);
    return shape ? shape->splits : 1;
}

std::optional<Kernel> select_gemm(const Product& product, const Target& target) {
    const std::optional<GemmShape> shape =
        target.deterministic ? choose(product, target, parts_for_any_batch(product, target)) : choose(product, target);
    if (!shape) return std::nullopt;
    const Staging staging(product, *shape);
    std::vector<Launch> launches;
    if (product.experts) launches.push_back(group_launch(product, *shape, staging));
    launches.push_back(stage_launch(product, staging, target));
    launches.push_back(gemm_launch(product, *shape, staging, target));
    const std::string name = fmt::format("{}gemm {}x{}/{}", product.experts ? "expert_" : "",
                                         warps * shape->warp_tiles * tile_rows, shape->block_tokens, shape->splits);
    return Kernel{name, staging.bytes, launches};
}

}  // namespace skiff::cuda
