// Sizes matvec.cu and expert_matvec.cu.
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
    // With more slots than this, many would read the same expert.
    const int64_t pairs = product.tokens * product.slots;
    const bool mixed = is_present(product.mix);
    if (pairs > std::max(2 * product.slots, product.experts / 2) || (mixed && product.slots > 32)) return std::nullopt;
    const int64_t outputs = mixed ? product.tokens : pairs;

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

}  // namespace skiff::cuda
