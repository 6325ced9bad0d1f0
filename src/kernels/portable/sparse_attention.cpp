// Chooses between SparseAttention's kernels, and holds the one that computes in f32.
#include <algorithm>
#include <cmath>

#include "kernels/portable/kernels.h"
#include "kernels/portable/key_lists.h"

namespace skiff::portable {
namespace {

using op::SparseAttention;

struct SparseSizes : SparseBands {
    bool tiled = false;

    FlashSizes flash() const { return {rows / flash_teams, splits}; }
};

int64_t most_keys(const SparseAttention& op, const Job& job) {
    const int64_t recent = job.has(op.recent) ? op.window : 0;
    if (job.has(op.chosen)) return recent + (job.input(op.chosen).width() + 1) * op.run - 1;
    if (!job.has(op.keys)) return recent;
    return recent + job.input(op.page_table).shape[0].bound(job.bounds) * page_tokens / op.tokens_per_entry;
}

SparseSizes sizes_for(const SparseAttention& op, const Job& job) {
    const TensorType& keys = job.input(job.has(op.keys) ? op.keys : op.recent);
    SparseSizes sizes = {{keys.size(1), job.output().size(1) / keys.size(1), flash_teams}};
    if (const std::optional<int> rows = tiled_band_rows(job, keys.format, sizes.sharing)) {
        sizes.tiled = true;
        sizes.rows = *rows;
    }
    while (!sizes.tiled && 2 * sizes.rows <= most_team_rows(job) * flash_teams && sizes.parts() > 1) sizes.rows *= 2;
    if (job.gpu.reference_attention) return sizes;

    // A workgroup on tiles takes most of a compute unit's registers.
    const int64_t bands = std::max<int64_t>(job.output().shape[0].bound(job.bounds), 1) * sizes.per_token();
    const int64_t wanted = (sizes.tiled ? 1 : 4) * job.gpu.compute_units / bands;
    const int64_t tiles = ceil_div(most_keys(op, job), sizes.tiled ? tiled_keys : flash_keys);
    sizes.splits = static_cast<int>(std::clamp<int64_t>(std::min(wanted, tiles), 1, 64));
    return sizes;
}

// `rows` holds the place in the planes of each key of a tile.
void meet_list(const FlashBand::Meet& meet, const KeyList& list, const Shared<U32>& rows, float scale) {
    loop(list.turn * flash_keys, list.items, workgroup_count(2) * flash_keys, [&](U32 first) {
        const U32 entry = choose(invocation() < flash_keys, list.entry_of(first + invocation()), KeyList::none);
        const F32 end = choose(entry != KeyList::none, F32(invocation() + 1), F32(0));
        const U32 key_count = U32(team_reduce(Reduction::max, flash_group_size, end));
        when(key_count > 0, [&] {
            when(invocation() < flash_keys, [&] { rows[invocation()] = entry; });
            when(entry != KeyList::none, [&] { rows[invocation()] = list.row_of(entry); });
            barrier();
            const auto load = [&](const Matrix& cache, U32 key, U32 column) {
                const U32 row = rows[key];
                return cache.load_or_zeros(row != KeyList::none, row, column);
            };
            meet({[&](U32 key, U32 column) { return load(list.keys, key, column); },
                  [&](U32 key, U32 column) { return load(list.values, key, column); },
                  [&](const FlashRow&, U32 key, F32 product) {
                      return choose(rows[key] != KeyList::none, product * scale, F32(-INFINITY));
                  },
                  key_count});
        });
    });
}

PortableLaunch attend_in_f32(const SparseAttention& op, const Job& job, const SparseSizes& sizes) {
    Launch launch(job, "sparse_attention", flash_group_size);
    const FlashBand band(launch, job, sizes.flash(), op.queries, op.sinks);
    const Shared<U32> rows(flash_keys);
    return KeyLists(op, job, sizes, launch).record([&](const KeyLists::RowAt& row_at, const KeyLists::Walk& walk) {
        band.attend(row_at, [&](const FlashBand::Meet& meet) {
            walk([&](const KeyList& list) { meet_list(meet, list, rows, op.scale); });
        });
    });
}

}  // namespace

int64_t scratch_bytes(const SparseAttention& op, const Job& job) {
    return sizes_for(op, job).flash().scratch_bytes(job);
}

Launches build(const SparseAttention& op, const Job& job) {
    const SparseSizes sizes = sizes_for(op, job);
    Launches launches = {sizes.tiled ? attend_on_tiles(op, job, sizes) : attend_in_f32(op, job, sizes)};
    if (sizes.splits > 1) launches.push_back(merge_splits(job, SparseAttention::sinks));
    return launches;
}

}  // namespace skiff::portable
