// Sizes matvec.cu, expert_matvec.cu and matvec_in_order.cu.
#include <algorithm>
#include <bit>

#include "backends/cuda/product.h"
#include "base/numeric.h"

namespace skiff::cuda {
namespace {

constexpr int64_t operand_bytes = 512, barrier_bytes = 8, most_tokens = 8;

// Requests beyond what keeps memory busy only queue up ahead of the activations' loads.
int64_t ring_stages(int64_t warps, int64_t unit_bytes, int64_t free_bytes) {
    constexpr int64_t bytes_in_flight = 112 << 10;
    const int64_t wanted = std::max<int64_t>(2, bytes_in_flight / (warps * unit_bytes));
    return std::min(wanted, free_bytes / (warps * (unit_bytes + barrier_bytes)));
}

// Blocks that start early would otherwise pair up on some multiprocessors and leave others idle.
int64_t enough_to_stay_alone(int64_t bytes, const Target& target) {
    return std::max<int64_t>(bytes, target.half_shared_bytes() + 1024);
}

// With more slots than this, many would read the same expert.
bool slots_read_alone(const Product& product) {
    return product.tokens * product.slots <= std::max(2 * product.slots, product.experts / 2) &&
           (!is_present(product.mix) || product.slots <= 32);
}

}  // namespace

std::optional<Kernel> select_matvec(const Product& product, const Target& target) {
    if (product.tokens > most_tokens) return std::nullopt;
    const auto tokens = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(product.tokens)));
    int64_t block_tiles = 1;
    while (product.blocks(block_tiles) > std::max(target.multiprocessors, product.outputs)) block_tiles++;

    for (int64_t warps = tokens > 4 ? 8 : 16; warps >= 4; warps /= 2) {
        // Sums take at most a quarter of the memory, and a thread finishes at most two outputs in a round.
        const int64_t tile_bytes = warps * product.matrices_per_output() * tokens * tile_rows * 4;
        const int64_t most_tiles =
            std::max<int64_t>(1, std::min(target.shared_bytes / 4 / tile_bytes, 4 * warps / tokens));
        const int64_t rounds = ceil_div(block_tiles, most_tiles), tiles = ceil_div(block_tiles, rounds);
        const int64_t fixed_bytes = tiles * tile_bytes + warps * tokens * (operand_bytes + 4) + 16;
        const int64_t stages = ring_stages(warps, product.unit_bytes(), target.shared_bytes - fixed_bytes);
        if (stages < 2) continue;

        Source source = product.source();
        source.set("TOKENS", tokens).set("TILES", tiles).set("ROUNDS", rounds).set("WARPS", warps);
        source.set("STAGES", stages).set("STAGE_BYTES", product.unit_bytes());
        const int64_t bytes = fixed_bytes + stages * warps * (product.unit_bytes() + barrier_bytes);
        Launch launch = source.launch("matvec", static_cast<int>(32 * warps), enough_to_stay_alone(bytes, target));
        launch.blocks[0] = product.blocks(tiles * rounds);
        launch.parameters = {counts(), product.x, product.norm_weight};
        product.add_operands(launch);
        return Kernel{"matvec", 0, std::vector{launch}};
    }
    return std::nullopt;
}

std::optional<Kernel> select_expert_matvec(const Product& product, const Target& target) {
    if (!slots_read_alone(product)) return std::nullopt;
    const bool mixed = is_present(product.mix);
    const int64_t outputs = product.tokens * (mixed ? 1 : product.slots);

    for (int64_t warps = 16; warps >= 4; warps /= 2) {
        int64_t tiles = 1;
        while (product.blocks(tiles) > 1 && outputs * product.blocks(tiles) > target.multiprocessors &&
               tiles < 2 * warps)
            tiles++;
        const int64_t fixed_bytes =
            warps * (product.matrices_per_output() * tiles * tile_rows * 4 + operand_bytes + 4) + 16;
        const int64_t stages = ring_stages(warps, product.unit_bytes(), target.shared_bytes - fixed_bytes);
        if (stages < 2) continue;

        Source source = product.source();
        source.set("TOKENS", 1).set("MIXED", mixed).set("TILES", tiles).set("WARPS", warps).set("STAGES", stages);
        const int64_t bytes = fixed_bytes + stages * warps * (product.unit_bytes() + barrier_bytes);
        Launch launch =
            source.launch("expert_matvec", static_cast<int>(32 * warps), enough_to_stay_alone(bytes, target));
        launch.blocks = {product.blocks(tiles), outputs, 1};
        launch.parameters = {counts(), product.x, product.norm_weight, product.ids, product.mix};
        product.add_operands(launch);
        return Kernel{"expert_matvec", 0, std::vector{launch}};
    }
    return std::nullopt;
}

std::optional<Kernel> select_matvec_in_order(const Product& product, const Target& target) {
    constexpr int64_t warps = 16, piece_columns = 512, most_warp_pieces = 4;
    if (product.experts ? !slots_read_alone(product) : product.tokens > most_tokens) return std::nullopt;
    const bool mixed = is_present(product.mix);
    const auto tokens = static_cast<int64_t>(product.experts ? 1 : std::bit_ceil<uint64_t>(product.tokens));
    const int64_t outputs = !product.experts ? 1 : product.tokens * (mixed ? 1 : product.slots);
    const int64_t parts = mixed ? product.slots : parts_for_any_batch(product, target);
    const int64_t rows = mixed ? product.slots : tokens, columns = round_up(product.columns(), column_step);
    const int64_t pieces = rows * ceil_div(columns, piece_columns);
    if (pieces > warps * most_warp_pieces) return std::nullopt;

    int64_t tiles = 1;
    while (product.blocks(tiles) > product.outputs && outputs * product.blocks(tiles) > target.multiprocessors) tiles++;
    const int64_t chains = tiles * product.matrices_per_output() * parts, rings = std::min(chains, warps);
    const int64_t fixed_bytes = rows * (2 * columns + 4) + 8 * pieces + chains * tokens * tile_rows * 4 + 16;
    const int64_t stages = ring_stages(rings, product.unit_bytes(), target.shared_bytes - fixed_bytes);
    if (stages < 2) return std::nullopt;

    Source source = product.source();
    source.set("PADDED_COLUMNS", columns).set("MIXED", mixed).set("TOKENS", tokens).set("PARTS", parts);
    source.set("TILES", tiles).set("WARPS", warps).set("STAGES", stages).set("STAGE_BYTES", product.unit_bytes());
    const int64_t bytes = fixed_bytes + stages * rings * (product.unit_bytes() + barrier_bytes);
    Launch launch = source.launch("matvec_in_order", 32 * warps, enough_to_stay_alone(bytes, target));
    launch.blocks = {product.blocks(tiles), outputs, 1};
    launch.parameters = {counts(), product.x, product.norm_weight, product.ids, product.mix};
    product.add_operands(launch);
    return Kernel{"matvec_in_order", 0, std::vector{launch}};
}

}  // namespace skiff::cuda
