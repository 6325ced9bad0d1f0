// Sizes the kernels that write the cache and attend to it.
#include <algorithm>
#include <bit>

#include "backends/cuda/layouts.h"
#include "backends/cuda/select.h"
#include "base/numeric.h"
#include "formats/cache_rounding.h"

namespace skiff::cuda {
namespace {

using op::Attention;
using Prepare = op::PrepareAttention;

constexpr int small_block_threads = 128, small_block_warps = small_block_threads / 32;

// An absent `heads` gives a struct with no heads.
void define_steps(Source& source, std::string_view name, const Prepare::Steps& steps, const Value& heads) {
    const op::Rope rope = steps.rope.value_or(op::Rope{});
    const int64_t size = heads ? heads.type.width() : 32;
    source.line(fmt::format(
        "struct {} {{ static constexpr int HEADS = {}, SIZE = {}, OUTPUT_SIZE = {}, ROTATION = {}, ROPE_OFFSET = {};\n"
        "  static constexpr bool NORM = {}, ROPE = {}, SPLIT_HALVES = {};\n"
        "  static constexpr float EPSILON = {}, MAGNITUDE = {}; }};",
        name, heads ? heads.type.size(1) : 0, size, steps.rotation ? steps.rotation->width : size,
        steps.rotation ? steps.rotation->block : 0, rope.offset, steps.norm.has_value(), steps.rope.has_value(),
        rope.split_halves, float_literal(steps.norm ? steps.norm->epsilon : 0), float_literal(rope.magnitude)));
}

struct AttentionShape {
    const Node& node;
    const Attention& op;
    CachePages keys, values;
    int64_t heads, group;
    int64_t tokens, sequences, sequence_tokens;  // bounds
    int64_t split_key_tokens = INT32_MAX;        // sequences with more go to attend_prompt.cu

    Source source() const {
        Source source;
        keys.define(source, "KeyPages");
        values.define(source, "ValuePages");
        const Value& bias = node.inputs[Attention::bias];
        source.count("sequence_count", node.inputs[Attention::sequences].type.shape[0]).set("HEADS", heads);
        source.set_float("SCALE", op.scale).set_float("SOFT_CAP", op.soft_cap).set("CAUSAL", op.causal);
        source.set("WINDOW", op.window).set("BIAS_HEADS", bias ? bias.type.size(1) : 0);
        source.set("SLOPES", static_cast<bool>(node.inputs[Attention::slopes]));
        source.set("SINKS", static_cast<bool>(node.inputs[Attention::sinks]));
        source.set("ROTATION", op.output_rotation ? op.output_rotation->block : 0);
        return source.set("OUTPUT_SIZE", node.outputs[0].type.width()).set("SPLIT_KEY_TOKENS", split_key_tokens);
    }

    // Both attending kernels start with these.
    void add_operands(Launch& launch) const {
        const Value& bias = node.inputs[Attention::bias];
        launch.parameters = {counts(),
                             input(Attention::queries),
                             input(Attention::keys),
                             input(op.value_slot()),
                             input(Attention::sequences),
                             input(Attention::page_table),
                             input(Attention::bias),
                             number(bias ? bias.type.width() : 0),
                             input(Attention::slopes)};
        launch.read_early = {Attention::sequences, Attention::page_table};
    }
};

constexpr int64_t prompt_block_rows = 128, prompt_stages = 2;

int64_t prompt_shared_bytes(const AttentionShape& shape, int64_t tile_keys) {
    const int64_t key_bytes = 2 * shape.keys.padded_size, value_bytes = 2 * shape.values.padded_size;
    return prompt_block_rows * key_bytes + prompt_stages * tile_keys * (key_bytes + value_bytes) + 256;
}

// Absent when the heads are too large for attend_prompt.cu; attend_split_keys.cu then takes every sequence.
std::optional<int64_t> prompt_tile_keys(const AttentionShape& shape, const Target& target) {
    const int64_t registers = target.has_wgmma() ? 176 : 128;  // for sums, scores and weights
    for (const int64_t tile_keys : {128, 64}) {
        if (shape.values.padded_size / 2 + tile_keys * 3 / 4 <= registers &&
            prompt_shared_bytes(shape, tile_keys) <= target.shared_bytes)
            return tile_keys;
    }
    return std::nullopt;
}

Launch prompt_launch(const AttentionShape& shape, int64_t tile_keys, const Target& target) {
    Source source = shape.source();
    if (target.has_wgmma()) {
        source.line(print_wgmma_from_shared(static_cast<int>(tile_keys), shape.keys.format == Format::bf16));
        source.line(print_wgmma_from_registers(static_cast<int>(shape.values.padded_size),
                                               shape.values.format == Format::bf16, true));
    }
    source.set("TILE_KEYS", tile_keys).set("STAGES", prompt_stages);
    Launch launch = source.launch("attend_prompt", 384, prompt_shared_bytes(shape, tile_keys));
    const int64_t sequences = std::min(shape.sequences, shape.tokens / (shape.split_key_tokens + 1));
    launch.blocks[0] = (ceil_div(shape.tokens * shape.group, prompt_block_rows) + sequences - 1) * shape.keys.heads;
    shape.add_operands(launch);
    launch.parameters.insert(launch.parameters.end(), {input(Attention::sinks), output(0)});
    return launch;
}

constexpr int64_t split_keys_stages = 2;

struct SplitKeysShape {
    int64_t row_tiles, tile_groups, warps, blocks_per_sm, shared_bytes;
};

int64_t record_bytes(const AttentionShape& shape) { return (shape.values.padded_size + 4) * 4; }

std::optional<SplitKeysShape> fit_split_keys(const AttentionShape& shape, const Target& target) {
    SplitKeysShape fit = {};
    // A tile of eight rows takes a register for every four elements of a value.
    const int64_t rows = std::min(shape.sequence_tokens, shape.split_key_tokens) * shape.group;
    const auto wanted_tiles = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(ceil_div(rows, 8))));
    // Up to 64 rows, two tiles with more keys in each turn are faster, although the keys are unpacked more often.
    const int64_t most_tiles = std::min<int64_t>(wanted_tiles, wanted_tiles <= 8 ? 2 : 4);
    fit.row_tiles = std::clamp<int64_t>(512 / shape.values.padded_size, 1, most_tiles);
    const int64_t group_bytes = shape.keys.group_bytes + (shape.op.latent_size ? 0 : shape.values.group_bytes);
    fit.tile_groups = group_bytes <= 4096 && fit.row_tiles <= 2 ? 2 : 1;
    const int64_t stage_bytes = fit.tile_groups * group_bytes,
                  query_bytes = fit.row_tiles * shape.keys.padded_size * 16;
    const bool few_registers = fit.row_tiles * shape.values.padded_size <= 128;

    // With half of the shared memory, the next block or kernel starts loading beside this one.
    for (fit.blocks_per_sm = few_registers ? 2 : 1; fit.blocks_per_sm > 0; fit.blocks_per_sm--) {
        const int64_t budget =
            (fit.blocks_per_sm == 2 ? target.half_shared_bytes() : target.shared_bytes) - query_bytes;
        for (fit.warps = 8; fit.warps >= (fit.blocks_per_sm == 2 ? 8 : 1); fit.warps /= 2) {
            const int64_t warp_budget = budget / fit.warps - 32;

            const int64_t warp_bytes =
                std::max(split_keys_stages * stage_bytes, 8 * fit.row_tiles * record_bytes(shape));
            fit.shared_bytes = fit.warps * (warp_bytes + 32) + query_bytes;
            if (warp_bytes <= warp_budget) return fit;
        }
    }
    return std::nullopt;
}

// Appends the two launches, and gives the size of the records between them.
int64_t add_split_keys(std::vector<Launch>& launches, const AttentionShape& shape, const SplitKeysShape& fit,
                       const Target& target) {
    const int64_t chunk_rows = 8 * fit.row_tiles,
                  sequence_tokens = std::min(shape.sequence_tokens, shape.split_key_tokens);
    const int64_t tokens = std::min(shape.tokens, shape.sequences * sequence_tokens);
    const int64_t chunks = std::min(shape.sequences * ceil_div(sequence_tokens * shape.group, chunk_rows),
                                    ceil_div(tokens * shape.group, chunk_rows) + shape.sequences - 1);
    const int64_t target_items = std::max<int64_t>(target.multiprocessors / shape.keys.heads, 1);
    const int64_t items = shape.sequences == 1 ? std::max(target_items, chunks) : target_items + chunks;
    const int64_t tile_keys = fit.tile_groups * group_tokens;

    Source common = shape.source();
    common.set("ROW_TILES", fit.row_tiles)
        .set("TARGET_ITEMS", target_items)
        .set("MIN_SPLIT_KEYS", fit.warps * tile_keys);
    Source source = common;
    source.set("LATENT", shape.op.latent_size > 0)
        .set("WARPS", fit.warps)
        .set("STAGES", split_keys_stages)
        .set("TILE_GROUPS", fit.tile_groups);
    source.set("BLOCKS_PER_SM", fit.blocks_per_sm);
    Launch attend = source.launch("attend_split_keys", static_cast<int>(32 * fit.warps), fit.shared_bytes);
    attend.blocks[0] = items * shape.keys.heads;
    shape.add_operands(attend);
    attend.parameters.push_back(scratch(0));

    Launch merge = common.set("THREADS", small_block_threads).launch("merge_key_splits", small_block_threads);
    merge.blocks[0] = ceil_div(tokens * shape.heads, small_block_warps);
    merge.parameters = {counts(), input(Attention::sequences), scratch(0), input(Attention::sinks), output(0)};
    merge.read_early = {Attention::sequences};
    launches.insert(launches.end(), {attend, merge});
    return attend.blocks[0] * chunk_rows * record_bytes(shape);
}

}  // namespace

Kernel select_cache_write(const Node& node, const Bounds& bounds) {
    // A lone write is a PrepareAttention with keys only, and nothing to do to them or to their guides.
    const Prepare* fused = node.as<Prepare>();
    const Prepare steps = fused ? *fused : Prepare{};
    const auto slot_of = [&](int slot) -> int {
        if (fused) return slot;
        if (slot == Prepare::queries) return node.inputs[op::CacheWrite::queries] ? op::CacheWrite::queries : -1;
        if (slot == Prepare::keys) return op::CacheWrite::x;
        if (slot == Prepare::slots) return op::CacheWrite::slots;
        return slot == Prepare::key_cache ? op::CacheWrite::cache : -1;
    };
    const auto operand = [&](int slot) { return slot_of(slot) >= 0 ? node.inputs[slot_of(slot)] : Value{}; };

    Source source;
    CachePages(operand(Prepare::key_cache).type).define(source, "KeyPages");
    CachePages(operand(fused ? Prepare::value_cache : Prepare::key_cache).type).define(source, "ValuePages");
    const Value queries = operand(Prepare::queries), prepared = fused ? queries : Value{};
    define_steps(source, "Query", steps.query, prepared);
    define_steps(source, "Guide", steps.query, !fused || fused->guided ? queries : Value{});
    source.set("MAX_GUIDES", CacheRounding::max_guides).set("GUIDE_LIMIT", CacheRounding::guide_limit);
    source.set("PLAIN_WEIGHT", CacheRounding::plain_weight).set("MOVES", CacheRounding::moves);
    source.set("IGNORED_GAIN_BITS", CacheRounding::ignored_gain_bits);
    source.set("FINENESS", CacheRounding{*block_traits(Format::q4_0)}.fineness());
    define_steps(source, "Key", steps.key, operand(Prepare::keys));
    define_steps(source, "Value", steps.value, operand(Prepare::values));
    const Value frequencies = operand(Prepare::frequencies);
    source.set("ROPE_PAIRS", frequencies ? frequencies.type.size(0) : 1);
    source.set("ROPE_AXES", frequencies ? frequencies.type.width() : 1);
    const Dim tokens = operand(Prepare::keys).type.shape[0];
    source.count("token_count", tokens).set("THREADS", small_block_threads);

    Launch launch = source.launch("prepare_attention", small_block_threads);
    int64_t heads = 0;
    for (const Value& x : {prepared, operand(Prepare::keys), operand(Prepare::values)})
        if (x) heads += x.type.size(1);
    launch.blocks[0] = ceil_div(tokens.bound(bounds) * heads, small_block_warps);
    launch.parameters = {counts()};
    for (int slot = 0; slot < Prepare::input_count; slot++) {
        launch.parameters.push_back(slot_of(slot) >= 0 ? input(slot_of(slot)) : number(0));
        if (slot >= Prepare::slots && slot_of(slot) >= 0) launch.read_early.push_back(slot_of(slot));
    }
    launch.parameters.push_back(output(0));
    return {std::string(op_name(node.op)), 0, std::vector{launch}};
}

std::optional<Kernel> select_attention(const Node& node, const Bounds& bounds, const Target& target) {
    const TensorType& queries = node.inputs[Attention::queries].type;
    const Attention& op = *node.as<Attention>();
    AttentionShape shape = {node, op, CachePages(node.inputs[Attention::keys].type),
                            CachePages(node.inputs[op.value_slot()].type, op.value_size(node.inputs)), queries.size(1)};
    shape.group = shape.heads / shape.keys.heads;
    shape.tokens = queries.shape[0].bound(bounds);
    shape.sequences = node.inputs[Attention::sequences].type.shape[0].bound(bounds);
    shape.sequence_tokens =
        queries.shape[0].is_symbol() ? std::min(bounds.sequence_tokens, shape.tokens) : shape.tokens;
    // The kernels rotate what they hold, which must be whole blocks.
    if (op.output_rotation && shape.values.head_size % op.output_rotation->block != 0) return std::nullopt;

    std::vector<Launch> launches;
    const std::optional<int64_t> tile_keys = prompt_tile_keys(shape, target);
    // Until a sequence's rows fill a quarter of the multiprocessors, splitting its keys is faster.
    if (tile_keys)
        shape.split_key_tokens =
            std::clamp<int64_t>(target.multiprocessors / 4 * prompt_block_rows / shape.heads, 32, 128);
    const std::optional<SplitKeysShape> fit = fit_split_keys(shape, target);
    if (!fit) return std::nullopt;
    const int64_t scratch_bytes = add_split_keys(launches, shape, *fit, target);
    if (shape.sequence_tokens <= shape.split_key_tokens) return Kernel{"attend_split_keys", scratch_bytes, launches};
    launches.push_back(prompt_launch(shape, *tile_keys, target));
    return Kernel{"attend_prompt", scratch_bytes, launches};
}

}  // namespace skiff::cuda
