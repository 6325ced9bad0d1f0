#include "kernels/portable/flash.h"

#include <algorithm>
#include <limits>

namespace skiff::portable {
namespace {

constexpr int chunk_width =
    flash_keys;  // columns in workgroup memory at a time; a tile's weights then take their place
constexpr int staged_stride = chunk_width + 4;  // the padding spreads rows over memory banks

// Fills `rows` rows of a chunk with load(row, column within the chunk).
void stage(const Shared<F32>& destination, int rows, const std::function<Run(U32, U32)>& load) {
    constexpr int runs = chunk_width / run_length;
    loop(invocation(), rows * runs, flash_group_size, [&](U32 item) {
        const U32 row = item / runs, offset = item % runs * run_length;
        const Run values = load(row, offset);
        for (int i = 0; i < run_length; i += 4)
            destination.store4(row * staged_stride + offset + i, four_of(values, i));
    });
}

}  // namespace

F32 shift_for(F32 maximum) { return choose(maximum == minus_infinity, 0, maximum); }

int64_t value_width(const Job& job) {
    const auto* attention = job.node.as<op::Attention>();
    return attention ? attention->value_size(job.node.inputs) : job.output().width();
}

int most_team_rows(const Job& job) {
    constexpr int most_rows = 8, most_accumulators = 72;
    const int64_t reduction_bytes = 2 * 4 * most_rows * flash_group_size / job.gpu.subgroup_size;
    const int64_t spare_rows = (job.gpu.workgroup_memory_bytes - reduction_bytes) / (4 * staged_stride) - flash_keys;
    const int64_t most = std::min<int64_t>(
        {most_rows, most_accumulators / (4 * ceil_div(value_width(job), chunk_width)), spare_rows / flash_teams});
    return static_cast<int>(std::bit_floor<uint64_t>(std::max<int64_t>(most, 1)));
}

FlashBand::FlashBand(Launch& launch, const Job& job, const FlashSizes& sizes, int query_slot, int sink_slot)
    : sizes_(sizes),
      heads_(job.output().size(1)),
      value_chunks_(static_cast<int>(ceil_div(value_width(job), chunk_width))),
      head_parts_(std::clamp(sizes.head_parts, 1, job.gpu.subgroup_size)),
      queries_(launch, job, query_slot),
      output_(launch, job, sizes.merges(job), sink_slot),
      by_row_(sizes.band_rows() * staged_stride),
      by_key_(flash_keys * staged_stride),
      team_(invocation() / flash_team_size),
      member_(invocation() % flash_team_size),
      maxima_(sizes.team_rows, minus_infinity),
      sums_(sizes.team_rows, 0),
      columns_(sizes.team_rows * value_chunks_ * 4, 0) {}

void FlashBand::attend(const std::function<FlashRow(U32)>& row_at, const std::function<void(const Meet&)>& walk) const {
    std::vector<FlashRow> rows;
    rows.reserve(sizes_.team_rows);
    for (int r = 0; r < sizes_.team_rows; r++) rows.push_back(row_at(own_place(r)));
    walk([&](const FlashTile& tile) {
        const Array<F32> scores(sizes_.team_rows * 4 * head_parts_, 0);
        loop(0, queries_.width(), chunk_width, [&](U32 first_column) {
            stage(by_row_, sizes_.band_rows(), [&](U32 place, U32 offset) {
                return queries_.load_or_zeros(true, tensor_row(row_at(place)), first_column + offset);
            });
            stage(by_key_, flash_keys, [&](U32 key, U32 offset) { return tile.load_key(key, first_column + offset); });
            barrier();
            add_products(scores, min(queries_.width() - first_column, chunk_width));
            barrier();
        });
        if (head_parts_ > 1) join_parts(scores);
        weigh(rows, tile, scores);
        for (int value_chunk = 0; value_chunk < value_chunks_; value_chunk++) {
            stage(by_key_, flash_keys,
                  [&](U32 key, U32 offset) { return tile.load_value(key, offset + value_chunk * chunk_width); });
            barrier();
            add_values(value_chunk, tile.key_count);
            barrier();
        }
    });
    write_rows(rows);
}

// `parts` has the sums for each neighbour in turn.
void FlashBand::add_products(const Array<F32>& parts, U32 width) const {
    const U32 part = head_parts_ > 1 ? member_ % head_parts_ : 0;
    loop(part * 4, width, 4 * head_parts_, [&](U32 offset) {
        for (int neighbour = 0; neighbour < head_parts_; neighbour++) {
            const auto load_key = [&](int k) {
                return by_key_.load4((own_key(k) - part + neighbour) * staged_stride + offset);
            };
            const Four<Four<F32>> keys = {load_key(0), load_key(1), load_key(2), load_key(3)};
            for (int r = 0; r < sizes_.team_rows; r++) {
                const Four<F32> query = by_row_.load4(own_place(r) * staged_stride + offset);
                for (int k = 0; k < 4; k++) {
                    const Ref<F32> sum = parts[(neighbour * sizes_.team_rows + r) * 4 + k];
                    F32 score = sum;
                    for (int i = 0; i < 4; i++) score = fma(query[i], keys[k][i], score);
                    sum = score;
                }
            }
        }
    });
}

// Leaves the whole products of the invocation's own keys at the start.
void FlashBand::join_parts(const Array<F32>& parts) const {
    const int count = sizes_.team_rows * 4;
    for (int i = 0; i < count * head_parts_; i++) {
        const F32 whole = team_reduce(Reduction::sum, head_parts_, parts[i]);
        parts[i % count] = i < count ? whole : choose(member_ % head_parts_ == i / count, whole, parts[i % count]);
    }
}

// One step of the online softmax. It leaves the tile's weights in by_row_.
void FlashBand::weigh(const std::vector<FlashRow>& rows, const FlashTile& tile, const Array<F32>& scores) const {
    std::vector<F32> maxima;
    for (int r = 0; r < sizes_.team_rows; r++) {
        maxima.push_back(maxima_[r]);
        for (int k = 0; k < 4; k++) {
            scores[r * 4 + k] = tile.score(rows[r], own_key(k), scores[r * 4 + k]);
            maxima[r] = max(maxima[r], scores[r * 4 + k]);
        }
    }
    team_reduce(Reduction::max, flash_team_size, maxima);
    for (int r = 0; r < sizes_.team_rows; r++) {
        const F32 shift = shift_for(maxima[r]), kept = exp(maxima_[r] - shift);
        maxima_[r] = maxima[r];
        sums_[r] *= kept;
        for (int value_chunk = 0; value_chunk < value_chunks_; value_chunk++)
            for (int i = 0; i < 4; i++) column(r, value_chunk, i) *= kept;
        for (int k = 0; k < 4; k++) {
            const F32 weight = exp(scores[r * 4 + k] - shift);
            sums_[r] += weight;
            by_row_[own_place(r) * staged_stride + own_key(k)] = weight;
        }
    }
}

void FlashBand::add_values(int value_chunk, U32 key_count) const {
    loop(0, key_count, 4, [&](U32 key) {
        const auto load_value = [&](int k) { return by_key_.load4((key + k) * staged_stride + member_ * 4); };
        const Four<Four<F32>> values = {load_value(0), load_value(1), load_value(2), load_value(3)};
        for (int r = 0; r < sizes_.team_rows; r++) {
            const Four<F32> weights = by_row_.load4(own_place(r) * staged_stride + key);
            for (int i = 0; i < 4; i++) {
                F32 sum = column(r, value_chunk, i);
                for (int k = 0; k < 4; k++) sum = fma(weights[k], values[k][i], sum);
                column(r, value_chunk, i) = sum;
            }
        }
    });
}

void FlashBand::write_rows(const std::vector<FlashRow>& rows) const {
    std::vector<F32> sums;
    sums.reserve(sizes_.team_rows);
    for (int r = 0; r < sizes_.team_rows; r++) sums.push_back(sums_[r]);
    team_reduce(Reduction::sum, flash_team_size, sums);
    for (int r = 0; r < sizes_.team_rows; r++) {
        const FlashOutput::Write write = output_.begin_row(rows[r], maxima_[r], sums[r], member_ == 0);
        for (int value_chunk = 0; value_chunk < value_chunks_; value_chunk++)
            for (int i = 0; i < 4; i++) write(member_ * 4 + (value_chunk * chunk_width + i), column(r, value_chunk, i));
    }
}

}  // namespace skiff::portable
