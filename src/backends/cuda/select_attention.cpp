// Sizes the kernels that attend to the cache.
#include <algorithm>
#include <bit>

#include "backends/cuda/layouts.h"
#include "backends/cuda/select.h"
#include "base/numeric.h"

namespace skiff::cuda {
namespace {

using op::Attention;

constexpr int merge_threads = 128, merge_warps = merge_threads / 32;

struct AttentionShape {
    const Node& node;
    const Attention& op;
    CachePages keys, values;
    int64_t heads, group;
    int64_t tokens, sequences, sequence_tokens, most_keys;  // bounds
    int64_t split_key_tokens = INT32_MAX;                   // sequences with more go to attend_prompt.cu
    int64_t segment_keys = 0;                               // of ordered_softmax.cuh

    int64_t group_bytes() const { return keys.group_bytes + (op.latent_size ? 0 : values.group_bytes); }
    // The tiles of eight rows that would hold a sequence with few queries, as a power of two.
    int64_t wanted_row_tiles() const {
        const int64_t rows = std::min(sequence_tokens, split_key_tokens) * group;
        return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(ceil_div(rows, 8))));
    }
    int64_t few_query_tokens() const {
        return std::min(tokens, sequences * std::min(sequence_tokens, split_key_tokens));
    }
    int64_t most_chunks(int64_t row_tiles) const {
        return std::min(sequences * ceil_div(std::min(sequence_tokens, split_key_tokens) * group, 8 * row_tiles),
                        ceil_div(few_query_tokens() * group, 8 * row_tiles) + sequences - 1);
    }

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
        source.set("SEGMENT_KEYS", segment_keys).set("LATENT", op.latent_size > 0);
        source.set("ROTATION", op.output_rotation ? op.output_rotation->block : 0);
        return source.set("OUTPUT_SIZE", node.outputs[0].type.width()).set("SPLIT_KEY_TOKENS", split_key_tokens);
    }

    // All attending kernels start with these.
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
    launch.parameters.insert(launch.parameters.end(), {input(Attention::sinks), output(0), scratch(0)});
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
    const int64_t wanted_tiles = shape.wanted_row_tiles();
    // Up to 64 rows, two tiles with more keys in each turn are faster, although the keys are unpacked more often.
    const int64_t most_tiles = std::min<int64_t>(wanted_tiles, wanted_tiles <= 8 ? 2 : 4);
    fit.row_tiles = std::clamp<int64_t>(512 / shape.values.padded_size, 1, most_tiles);
    const int64_t group_bytes = shape.group_bytes();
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

Launch merge_launch(const AttentionShape& shape, Source source) {
    Launch merge = source.set("THREADS", merge_threads).launch("merge_key_splits", merge_threads);
    merge.blocks[0] = ceil_div(shape.few_query_tokens() * shape.heads, merge_warps);
    merge.parameters = {counts(), input(Attention::sequences), scratch(0), input(Attention::sinks), output(0)};
    merge.read_early = {Attention::sequences};
    return merge;
}

// The launches for sequences with few queries, and the size of the records between them.
struct FewQueries {
    std::vector<Launch> launches;
    int64_t record_bytes;
};

std::optional<FewQueries> split_keys(const AttentionShape& shape, const Target& target) {
    const std::optional<SplitKeysShape> fit = fit_split_keys(shape, target);
    if (!fit) return std::nullopt;
    const int64_t chunks = shape.most_chunks(fit->row_tiles);
    // Blocks that start early pair up on some multiprocessors, which a long context then waits for. Two for each
    // share the work evenly, at a small cost to a short one.
    const bool is_long = shape.sequences == 1 && shape.most_keys * shape.keys.heads > 2048 * target.multiprocessors;
    const int64_t blocks = target.multiprocessors * (is_long ? fit->blocks_per_sm : 1);
    const int64_t target_items = std::max<int64_t>(blocks / shape.keys.heads, 1);
    const int64_t items = shape.sequences == 1 ? std::max(target_items, chunks) : target_items + chunks;

    Source common = shape.source();
    common.set("ROW_TILES", fit->row_tiles).set("TARGET_ITEMS", target_items);
    common.set("MIN_SPLIT_KEYS", fit->warps * fit->tile_groups * group_tokens);
    Source source = common;
    source.set("WARPS", fit->warps).set("STAGES", split_keys_stages).set("TILE_GROUPS", fit->tile_groups);
    source.set("BLOCKS_PER_SM", fit->blocks_per_sm);
    Launch attend = source.launch("attend_split_keys", static_cast<int>(32 * fit->warps), fit->shared_bytes);
    attend.blocks[0] = items * shape.keys.heads;
    shape.add_operands(attend);
    attend.parameters.push_back(scratch(0));
    return FewQueries{{attend, merge_launch(shape, common)},
                      attend.blocks[0] * 8 * fit->row_tiles * record_bytes(shape)};
}

std::optional<FewQueries> in_order(const AttentionShape& shape, int64_t tile_keys, const Target& target) {
    constexpr int64_t warps = 4, most_record_bytes = 32 << 20;
    // A tile of rows takes 16 registers for each span of a warp.
    const int64_t spans = ceil_div(shape.values.padded_size, 32 * warps), tile_groups = tile_keys / group_tokens;
    const int64_t row_tiles = std::clamp<int64_t>(4 / spans, 1, shape.wanted_row_tiles());
    const int64_t stage_bytes = tile_groups * shape.group_bytes() + 16;
    const int64_t fixed_bytes = row_tiles * (shape.keys.padded_size * 16 + tile_groups * 256 + 128);
    // Whether a head fits must not depend on the batch.
    if (stage_bytes + fixed_bytes / row_tiles * std::max<int64_t>(4 / spans, 1) > target.shared_bytes)
        return std::nullopt;
    const int64_t stages = std::min<int64_t>((target.shared_bytes - fixed_bytes) / stage_bytes, 2);
    const int64_t shared_bytes = fixed_bytes + stages * stage_bytes;
    const int64_t blocks_per_sm =
        std::min<int64_t>((target.shared_bytes + 1024) / (shared_bytes + 1024), row_tiles * spans == 1 ? 5 : 2);
    const int64_t item_bytes = shape.keys.heads * 8 * row_tiles * record_bytes(shape);
    const int64_t items = std::max(most_record_bytes / item_bytes, shape.most_chunks(row_tiles));

    Source common = shape.source();
    common.set("ROW_TILES", row_tiles)
        .set("TARGET_ITEMS", most_record_bytes / item_bytes)
        .set("MIN_SPLIT_KEYS", tile_keys);
    Source source = common;
    source.set("TILE_KEYS", tile_keys).set("STAGES", stages).set("BLOCKS_PER_SM", blocks_per_sm);
    Launch attend = source.launch("attend_in_order", 32 * warps, shared_bytes);
    attend.blocks[0] =
        std::max<int64_t>(blocks_per_sm * target.multiprocessors / shape.keys.heads, 1) * shape.keys.heads;
    shape.add_operands(attend);
    attend.parameters.push_back(scratch(0));
    return FewQueries{{attend, merge_launch(shape, common)}, items * item_bytes};
}

}  // namespace

std::optional<Kernel> select_attention(const Node& node, const Bounds& bounds, const Target& target) {
    const TensorType& queries = node.inputs[Attention::queries].type;
    const Attention& op = *node.as<Attention>();
    AttentionShape shape = {node, op, CachePages(node.inputs[Attention::keys].type),
                            CachePages(node.inputs[op.value_slot()].type, op.value_size(node.inputs)), queries.size(1)};
    shape.group = shape.heads / shape.keys.heads;
    shape.tokens = queries.shape[0].bound(bounds);
    shape.sequences = node.inputs[Attention::sequences].type.shape[0].bound(bounds);
    shape.most_keys = node.inputs[Attention::page_table].type.shape[0].bound(bounds) * page_tokens;
    shape.sequence_tokens =
        queries.shape[0].is_symbol() ? std::min(bounds.sequence_tokens, shape.tokens) : shape.tokens;
    // The kernels rotate what they hold, which must be whole blocks.
    if (op.output_rotation && shape.values.head_size % op.output_rotation->block != 0) return std::nullopt;

    const std::optional<int64_t> tile_keys = prompt_tile_keys(shape, target);
    // Until a sequence's rows fill a quarter of the multiprocessors, splitting its keys is faster.
    if (tile_keys)
        shape.split_key_tokens =
            std::clamp<int64_t>(target.multiprocessors / 4 * prompt_block_rows / shape.heads, 32, 128);
    // Longer segments make one sequence wait for one block, and shorter ones make prompts stop to fold.
    if (target.deterministic) shape.segment_keys = 512;
    std::optional<FewQueries> few =
        target.deterministic ? in_order(shape, tile_keys.value_or(page_tokens), target) : split_keys(shape, target);
    if (!few) return std::nullopt;
    if (shape.sequence_tokens <= shape.split_key_tokens)
        return Kernel{few->launches[0].entry, few->record_bytes, few->launches};
    const Launch& prompt = few->launches.emplace_back(prompt_launch(shape, *tile_keys, target));
    const int64_t parked_bytes =
        target.deterministic ? prompt.blocks[0] * prompt_block_rows * (shape.values.padded_size + 8) * 4 : 0;
    return Kernel{"attend_prompt", std::max(few->record_bytes, parked_bytes), few->launches};
}

}  // namespace skiff::cuda
