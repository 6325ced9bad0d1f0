// Sizes matvec.cu and gemm.cu for a product, and gather.cu for the same weights.
#include <algorithm>
#include <bit>
#include <cmath>

#include "backends/cuda/layouts.h"
#include "backends/cuda/select.h"
#include "base/numeric.h"

namespace skiff::cuda {
namespace {

using op::MatMul;

// What both kernels need to know of a node.
struct Product {
    const Node& node;
    const MatMul& op;
    int64_t tokens;
    std::vector<WeightTiles> matrices;
    bool gated = false;
    int64_t unit_bytes = 0;  // the largest

    int64_t columns() const { return matrices[0].columns; }
    int outputs() const { return static_cast<int>(node.outputs.size()); }
    int matrices_per_output() const { return gated ? 2 : 1; }
    int64_t blocks(int64_t block_tiles) const {
        int64_t count = 0;
        for (int i = 0; i < outputs(); i++) count += ceil_div(matrices[i].tiles, block_tiles);
        return count;
    }

    Source input_source() const {
        Source source;
        source.count("token_count", node.outputs[0].type.shape[0]).set("COLUMNS", columns());
        source.set("NORM", op.norm.has_value()).set("NORM_WEIGHT", static_cast<bool>(node.inputs[MatMul::norm_weight]));
        return source.set_float("EPSILON", op.norm ? op.norm->epsilon : 0);
    }

    Source source() const {
        Source source = input_source();
        int biases = 0;
        for (int i = 0; i < MatMul::max_weights; i++) {
            matrices[i < std::ssize(matrices) ? i : 0].define_matrix(source, fmt::format("Matrix{}", i));
            if (node.inputs[MatMul::bias + i]) biases |= 1 << i;
        }
        source.set("PRODUCTS", outputs()).set("GATED", gated).set("BIASES", biases);
        source.set("ACTIVATION", !op.activation ? 0 : op.activation->kind == op::Activation::silu ? 1 : 2);
        return source.set("RESIDUAL", static_cast<bool>(node.inputs[MatMul::residual]));
    }

    void add_operands(Launch& launch) const {
        launch.parameters.push_back(input(MatMul::residual));
        for (const int first : {MatMul::weight, MatMul::bias})
            for (int i = 0; i < MatMul::max_weights; i++) launch.parameters.push_back(input(first + i));
        for (int i = 0; i < MatMul::max_weights; i++)
            launch.parameters.push_back(i < outputs() ? output(i) : number(0));
    }
};

std::optional<Product> describe(const Node& node, const Bounds& bounds) {
    Product product = {node, *node.as<MatMul>(), node.outputs[0].type.shape[0].bound(bounds)};
    if (product.op.activation && product.op.activation->kind > op::Activation::gelu) return std::nullopt;
    // The mean would have to be known before the first column is multiplied.
    if (product.op.norm && (product.op.norm->centered || node.inputs[MatMul::norm_bias])) return std::nullopt;
    for (int i = 0; i < MatMul::weight_count(node.inputs); i++) {
        const TensorType& type = node.inputs[MatMul::weight + i].type;
        if (type.layout != tiles_layout) return std::nullopt;
        product.unit_bytes = std::max(product.unit_bytes, product.matrices.emplace_back(type).unit_bytes);
    }
    product.gated = product.op.activation && product.matrices.size() == 2;
    if (product.gated && product.matrices[0].format != product.matrices[1].format) return std::nullopt;
    return product;
}

std::optional<Kernel> select_matvec(const Product& product, const Target& target) {
    const auto tokens = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(product.tokens)));
    int64_t block_tiles = 1;
    while (product.blocks(block_tiles) > std::max(target.multiprocessors, MatMul::max_weights)) block_tiles++;

    // With half of the shared memory, the next kernel's block fills its rings beside this one.
    const int blocks_per_sm =
        target.has_dependent_launch() && tokens <= knob("MV_HALF_TOKENS", 4) ? knob("MV_BLOCKS", 2) : 1;
    const int64_t budget = blocks_per_sm == 2 ? target.half_shared_bytes()
                                              : std::min<int64_t>(target.shared_bytes, knob("MV_KB", 227) << 10);
    for (int64_t warps = knob("MV_WARPS", blocks_per_sm == 2 || tokens > 4 ? 8 : 16); warps >= 4; warps /= 2) {
        // Sums take at most a quarter of the memory, and a thread finishes at most two outputs in a round.
        const int64_t tile_bytes = warps * product.matrices_per_output() * tokens * tile_rows * 4;
        const int64_t most_tiles = std::max<int64_t>(1, std::min(budget / 4 / tile_bytes, 4 * warps / tokens));
        const int64_t rounds = ceil_div(block_tiles, most_tiles), tiles = ceil_div(block_tiles, rounds);
        const int64_t fixed_bytes = tiles * tile_bytes + warps * tokens * (512 + 4) + 16;
        const int64_t stage_bytes = warps * (product.unit_bytes + 8);
        const int64_t stages = std::min<int64_t>((budget - fixed_bytes) / stage_bytes, 16);
        if (stages < 2) continue;

        Source source = product.source();
        source.set("TOKENS", tokens).set("TILES", tiles).set("ROUNDS", rounds).set("WARPS", warps);
        source.set("STAGES", stages).set("STAGE_BYTES", product.unit_bytes).set("BLOCKS_PER_SM", blocks_per_sm);
        source.set("EARLY_START", knob("MV_EARLY", blocks_per_sm == 1));
        Launch launch = source.launch("matvec", static_cast<int>(32 * warps), fixed_bytes + stages * stage_bytes);
        launch.blocks[0] = product.blocks(tiles * rounds);
        launch.parameters = {counts(), input(MatMul::x), input(MatMul::norm_weight)};
        product.add_operands(launch);
        return Kernel{"matvec", 0, std::vector{launch}};
    }
    return std::nullopt;
}

struct GemmShape {
    int64_t block_tokens, warp_tiles, splits;
    int64_t chunk_steps, token_stages, weight_stages, blocks_per_sm, shared_bytes;
    int64_t token_blocks, row_blocks;
};

constexpr int64_t gemm_warps = 8;

std::optional<GemmShape> fit_gemm(const Product& product, const Target& target, int64_t block_tokens,
                                  int64_t warp_tiles, int64_t splits) {
    GemmShape shape = {block_tokens, warp_tiles, splits};
    const bool narrow = block_tokens <= 64;
    shape.chunk_steps = narrow ? knob("GM_NARROW_STEPS", 8) : knob("GM_STEPS", 4);
    shape.token_blocks = ceil_div(product.tokens, block_tokens);
    shape.row_blocks = product.blocks(gemm_warps * warp_tiles / product.matrices_per_output());
    const int64_t token_stage = block_tokens * shape.chunk_steps * 32 + 16;
    const int64_t weight_stage = gemm_warps * (warp_tiles * product.unit_bytes + 8);
    // Narrow blocks wait for weights and for the tensor cores' latency, which a second block hides.
    for (shape.blocks_per_sm = narrow && block_tokens * warp_tiles <= 64 ? knob("GM_BLOCKS", 2) : 1;
         shape.blocks_per_sm > 0; shape.blocks_per_sm--) {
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
double estimate_gemm(const Product& product, const GemmShape& shape, const Target& target) {
    const auto blocks = static_cast<double>(shape.token_blocks * shape.row_blocks * shape.splits);
    const double waves = std::ceil(blocks / target.multiprocessors);
    const int64_t columns = ceil_div(ceil_div(product.columns(), 256), shape.splits) * 256;
    const auto tiles = static_cast<double>(shape.warp_tiles), tokens = static_cast<double>(shape.block_tokens);
    // For 64 columns: the tensor cores, unpacking, or reading activations from L2.
    const double chunk = std::max({4 * tiles * tokens + 40, 190 * tiles + 60, 5 * tokens});
    const double sums = tiles * tokens, splits = static_cast<double>(shape.splits);
    const double ends = 2000 + 14 * sums + (shape.splits > 1 ? 2500 + 12 * sums * (1 + splits) : 0);
    return waves * (static_cast<double>(columns) / 64 * chunk + ends);
}

std::optional<GemmShape> choose_gemm(const Product& product, const Target& target) {
    std::optional<GemmShape> best;
    for (const int64_t block_tokens : {16, 32, 64, 128, 256}) {
        for (int64_t warp_tiles = product.matrices_per_output(); warp_tiles <= 2; warp_tiles++) {
            if (block_tokens * warp_tiles > 256) continue;  // registers
            if (knob("GM_TOKENS", block_tokens) != block_tokens && !product.gated) continue;
            if (knob("GM_TILES", warp_tiles) != warp_tiles && !product.gated) continue;
            for (const int64_t splits : {1, 2, 3, 4, 5, 6, 8}) {
                if (splits > ceil_div(product.columns(), 256)) break;
                const std::optional<GemmShape> shape = fit_gemm(product, target, block_tokens, warp_tiles, splits);
                if (shape && (!best || estimate_gemm(product, *shape, target) < estimate_gemm(product, *best, target)))
                    best = shape;
            }
        }
    }
    if (best && best->blocks_per_sm == 2 && knob("GM_DOUBLE", 0) && best->splits * 2 <= product.columns() / 256)
        best->splits *= 2;
    return best;
}

std::optional<Kernel> select_gemm(const Product& product, const Target& target) {
    const std::optional<GemmShape> shape = choose_gemm(product, target);
    if (!shape) return std::nullopt;
    const int64_t padded_tokens = shape->token_blocks * shape->block_tokens;
    const int64_t padded_columns = round_up(product.columns(), 2 * slab_columns);
    const int64_t split_blocks = shape->splits > 1 ? shape->token_blocks * shape->row_blocks : 0;
    const int64_t factors_at = padded_tokens * padded_columns * 2;
    const int64_t arrivals_at = factors_at + round_up(padded_tokens * 4, tensor_alignment);
    const int64_t partial_sums_at = arrivals_at + round_up(split_blocks * 4, tensor_alignment);
    const int64_t block_sums = gemm_warps * shape->warp_tiles * tile_rows * shape->block_tokens;

    // A thread takes 16 columns, or 32 of long rows when there are tokens enough to fill the GPU.
    const int64_t thread_columns = padded_columns > 4096 && product.tokens > target.multiprocessors ? 32 : 16;
    const auto stage_threads = static_cast<int>(std::min<int64_t>(round_up(padded_columns / thread_columns, 32), 1024));
    Source stage_source = product.input_source();
    stage_source.set("PADDED_COLUMNS", padded_columns).set("THREADS", stage_threads);
    Launch stage = stage_source.launch("stage_tokens", stage_threads);
    stage.blocks[0] = product.tokens;
    stage.parameters = {counts(),
                        input(MatMul::x),
                        input(MatMul::norm_weight),
                        scratch(0),
                        scratch(factors_at),
                        scratch(arrivals_at),
                        number(padded_tokens),
                        number(split_blocks)};

    Source source = product.source();
    if (target.has_wgmma())
        source.line(print_wgmma_from_registers(static_cast<int>(shape->block_tokens), false, false));
    source.set("BLOCK_TOKENS", shape->block_tokens).set("WARP_TILES", shape->warp_tiles).set("SPLITS", shape->splits);
    source.set("CHUNK_STEPS", shape->chunk_steps).set("TOKEN_STAGES", shape->token_stages);
    source.set("WEIGHT_STAGES", shape->weight_stages).set("UNIT_BYTES", product.unit_bytes);
    source.set("READ_ONCE", shape->token_blocks == 1).set("BLOCKS_PER_SM", shape->blocks_per_sm);
    Launch gemm = source.launch("gemm", 32 * gemm_warps, shape->shared_bytes);
    gemm.blocks = {shape->token_blocks, shape->row_blocks, shape->splits};
    gemm.parameters = {counts(),
                       scratch(0),
                       scratch(factors_at),
                       scratch(arrivals_at),
                       number(padded_tokens),
                       scratch(partial_sums_at)};
    product.add_operands(gemm);
    return Kernel{
        fmt::format("gemm {}x{}/{}", gemm_warps * shape->warp_tiles * tile_rows, shape->block_tokens, shape->splits),
        partial_sums_at + split_blocks * shape->splits * block_sums * 4, std::vector{stage, gemm}};
}

}  // namespace

std::optional<Kernel> select_product(const Node& node, const Bounds& bounds, const Target& target) {
    const std::optional<Product> product = describe(node, bounds);
    if (!product) return std::nullopt;
    if (product->tokens <= knob("MV_TOKENS", 8))
        if (std::optional<Kernel> kernel = select_matvec(*product, target)) return kernel;
    return select_gemm(*product, target);
}

Kernel select_gather(const Node& node, const Bounds& bounds) {
    constexpr int threads = 64;
    const WeightTiles table(node.inputs[op::Gather::table].type);
    const Dim& tokens = node.outputs[0].type.shape[0];
    Source source;
    table.define_matrix(source, "Matrix");
    source.count("token_count", tokens).set("COLUMNS", table.columns).set("THREADS", threads);
    Launch launch = source.launch("gather", threads);
    launch.blocks[0] = tokens.bound(bounds);
    launch.parameters = {counts(), input(op::Gather::table), input(op::Gather::indices), output(0)};
    return {"gather", 0, std::vector{launch}};
}

}  // namespace skiff::cuda
