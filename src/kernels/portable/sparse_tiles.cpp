// SparseAttention on matrix tiles, for the many heads that share a key.
//
// Each 16 heads have four subgroups, the slices. A slice takes every fourth run of 16 columns: it keeps those of the
// queries and of the result in its tiles, and gives a partial sum of each score. For all other work the invocations
// form teams of 16. Member m has keys m and m + 16 of a tile: it loads its team's runs of them, once for both products
// where keys are their own values, and weighs them for its team's heads.
#include <algorithm>
#include <cmath>

#include "kernels/portable/key_lists.h"
#include "kernels/tile.h"

namespace skiff::portable {
namespace {

using op::SparseAttention;

constexpr int slices = 4, team_size = tiled_keys / 2;
static_assert(run_length == tile_size && team_size == tile_size);
// The padding spreads rows over memory banks.
constexpr int listed_pair_stride = team_size + 4, listed_score_stride = tiled_keys + 8;

struct Geometry {
    int rows, subgroup_size;

    int group_size() const { return rows / tile_size * slices * subgroup_size; }
    int teams() const { return group_size() / team_size; }  // also the runs in a chunk of columns
    int key_stride() const { return teams() * run_words + 4; }
    int chunk_words() const { return std::max(tiled_keys * key_stride(), teams() * run_length * listed_pair_stride); }
    int score_words() const { return slices * rows * listed_score_stride; }
    int words() const { return chunk_words() + score_words() + rows * listed_pair_stride + rows; }
};

// Every slice has as many.
int runs_of(int64_t width) { return static_cast<int>(round_up(ceil_div(width, run_length), slices)); }

// One run of a member's two keys.
using RunPair = std::array<Halves, 2>;

class SparseTileKernel {
public:
    SparseTileKernel(const SparseAttention& op, const Job& job, const SparseBands& bands, Launch& launch)
        : op_(op),
          shape_{bands.rows, job.gpu.subgroup_size},
          heads_(job.output().size(1)),
          queries_(launch, job, SparseAttention::queries),
          output_(launch, job, bands.splits > 1, SparseAttention::sinks),
          key_runs_(runs_of(queries_.width())),
          value_runs_(runs_of(op.value_size)),
          team_rows_(shape_.rows / shape_.teams()),
          chunk_(shape_.chunk_words()),
          weights_(shape_.rows * listed_pair_stride),
          scores_(shape_.score_words()),
          kept_(shape_.rows),
          team_(invocation() / team_size),
          member_(invocation() % team_size),
          slice_(invocation() / subgroup_size() % slices),
          tile_row_(invocation() / subgroup_size() / slices * tile_size),
          maxima_(team_rows_, -INFINITY),
          sums_(team_rows_, 0) {}

    void attend(const KeyLists::RowAt& row_at, const KeyLists::Walk& walk) const {
        const std::vector<FactorTile> queries = load_queries(row_at);
        const std::vector<SumTile> results(value_runs_ / slices);
        walk([&](const KeyList& list) { meet(list, queries, results); });
        write(row_at, results);
    }

private:
    U32 own_row(int r) const { return team_ + r * shape_.teams(); }
    int chunk_runs(int first_run, int runs) const { return std::min(shape_.teams(), runs - first_run); }

    // Leaves a row of the chunk for each key.
    void stage_rows(const RunPair& pair) const {
        for (int k = 0; k < 2; k++)
            for (int i = 0; i < run_words; i += 4)
                chunk_.store4((member_ + k * team_size) * shape_.key_stride() + team_ * run_words + i,
                              four_of(pair[k], i));
    }

    // Leaves a row for each column. Its word m has keys m and m + 16, as a row of weights has.
    void stage_columns(const RunPair& pair) const {
        for (int i = 0; i < run_words; i++) {
            const U32 at = (team_ * run_length + 2 * i) * listed_pair_stride + member_;
            chunk_[at] = (pair[0][i] & 0xffff) | pair[1][i] << 16;
            chunk_[at + listed_pair_stride] = pair[0][i] >> 16 | (pair[1][i] & 0xffff0000u);
        }
    }

    FactorTile staged_rows(FactorTile::Side side, U32 first_row, int run) const {
        return {side, chunk_, first_row * shape_.key_stride() + (slice_ + run) * run_words, shape_.key_stride()};
    }

    std::vector<FactorTile> load_queries(const KeyLists::RowAt& row_at) const {
        std::vector<FactorTile> tiles;
        for (int first = 0; first < key_runs_; first += shape_.teams()) {
            const auto load = [&](int k) {
                const FlashRow row = row_at(member_ + k * team_size);
                Run values =
                    queries_.load_or_zeros(true, Index(row.token) * heads_ + row.head, (team_ + first) * run_length);
                for (F32& value : values) value = value * op_.scale;
                return to_halves(values);
            };
            stage_rows({load(0), load(1)});
            barrier();
            for (int run = 0; run < chunk_runs(first, key_runs_); run += slices)
                tiles.push_back(staged_rows(FactorTile::left, tile_row_, run));
            barrier();
        }
        return tiles;
    }

    // One pair for each chunk. Past the width a run repeats: it meets zeros of the queries, or is not written.
    std::vector<RunPair> load_runs(const Matrix& plane, const std::array<U32, 2>& rows, int runs) const {
        std::vector<RunPair> pairs;
        for (int first = 0; first < runs; first += shape_.teams()) {
            const U32 column = min(team_ + first, ceil_div(plane.width(), run_length) - 1) * run_length;
            pairs.push_back({plane.load_halves(rows[0], column), plane.load_halves(rows[1], column)});
        }
        return pairs;
    }

    void meet(const KeyList& list, const std::vector<FactorTile>& queries, const std::vector<SumTile>& results) const {
        // Entries are read a tile ahead, so that the loads of keys wait for the page table alone.
        const U32 begin = list.turn * tiled_keys, step = workgroup_count(2) * tiled_keys;
        const Array<U32> next(2, 0);
        const auto read_entries = [&](U32 first) {
            for (int k = 0; k < 2; k++) next[k] = list.entry_of(first + member_ + k * team_size);
        };
        read_entries(begin);
        loop(begin, list.items, step, [&](U32 first) {
            const std::array<U32, 2> entries = {next[0], next[1]};
            const std::array<Bool, 2> seen = {entries[0] != KeyList::none, entries[1] != KeyList::none};
            read_entries(first + step);
            when(team_reduce(Reduction::max, team_size, choose(seen[0] || seen[1], F32(1), F32(0))) > 0, [&] {
                // A stand-in for a missing key is finite, so a weight of zero cancels it.
                const auto row = [&](int k) { return list.row_of(choose(seen[k], entries[k], list.any_entry)); };
                const std::array<U32, 2> rows = {row(0), row(1)};
                const std::vector<RunPair> keys = load_runs(list.keys, rows, key_runs_);
                const std::vector<RunPair> values =
                    &list.values == &list.keys ? keys : load_runs(list.values, rows, value_runs_);
                score(queries, keys);
                weigh(seen);
                add_values(values, results);
            });
        });
    }

    void score(const std::vector<FactorTile>& queries, const std::vector<RunPair>& keys) const {
        const std::array<SumTile, 2> sums;
        for (int first = 0; first < key_runs_; first += shape_.teams()) {
            if (first > 0) barrier();
            stage_rows(keys[first / shape_.teams()]);
            barrier();
            for (int run = 0; run < chunk_runs(first, key_runs_); run += slices)
                for (int k = 0; k < 2; k++)
                    sums[k].multiply_add(queries[(first + run) / slices],
                                         staged_rows(FactorTile::right, k * team_size, run));
        }
        for (int k = 0; k < 2; k++)
            sums[k].store(scores_, (slice_ * shape_.rows + tile_row_) * listed_score_stride + k * team_size,
                          listed_score_stride);
        barrier();
    }

    F32 stored_score(int slice, int r, int k) const {
        return scores_[(own_row(r) + slice * shape_.rows) * listed_score_stride + member_ + k * team_size];
    }

    // One step of the online softmax.
    void weigh(const std::array<Bool, 2>& seen) const {
        std::vector<F32> scores, maxima;
        for (int r = 0; r < team_rows_; r++) {
            maxima.push_back(maxima_[r]);
            for (int k = 0; k < 2; k++) {
                F32 sum = stored_score(0, r, k);
                for (int slice = 1; slice < slices; slice++) sum = sum + stored_score(slice, r, k);
                maxima[r] = max(maxima[r], scores.emplace_back(choose(seen[k], sum, F32(-INFINITY))));
            }
        }
        team_reduce(Reduction::max, team_size, maxima);
        auto score = scores.begin();
        for (int r = 0; r < team_rows_; r++) {
            const F32 shift = shift_for(maxima[r]), kept = exp(maxima_[r] - shift);
            const F32 low = exp(*score++ - shift), high = exp(*score++ - shift);
            maxima_[r] = maxima[r];
            sums_[r] = fma(sums_[r], kept, low + high);
            weights_[own_row(r) * listed_pair_stride + member_] = pack_f16(low, high);
            when(member_ == 0, [&] { kept_[own_row(r)] = kept; });
        }
    }

    void add_values(const std::vector<RunPair>& values, const std::vector<SumTile>& results) const {
        std::vector<FactorTile> weights;
        for (int first = 0; first < value_runs_; first += shape_.teams()) {
            stage_columns(values[first / shape_.teams()]);
            barrier();
            if (first == 0) {
                for (const SumTile& result : results) result.scale_rows(kept_, tile_row_);
                for (int k = 0; k < 2; k++)
                    weights.emplace_back(FactorTile::left, weights_, tile_row_ * listed_pair_stride + k * run_words,
                                         listed_pair_stride);
            }
            for (int run = 0; run < chunk_runs(first, value_runs_); run += slices) {
                const U32 columns = (slice_ + run) * (run_length * listed_pair_stride);
                for (int k = 0; k < 2; k++)
                    results[(first + run) / slices].multiply_add(
                        weights[k], {FactorTile::right, chunk_, columns + k * run_words, listed_pair_stride});
            }
            barrier();
        }
    }

    // The tiles pass through the scores' memory.
    void write(const KeyLists::RowAt& row_at, const std::vector<SumTile>& results) const {
        std::vector<F32> sums;
        sums.reserve(team_rows_);
        for (int r = 0; r < team_rows_; r++) sums.push_back(sums_[r]);
        team_reduce(Reduction::sum, team_size, sums);
        std::vector<FlashOutput::Write> writes;
        writes.reserve(team_rows_);
        for (int r = 0; r < team_rows_; r++)
            writes.push_back(output_.begin_row(row_at(own_row(r)), maxima_[r], sums[r], member_ == 0));
        for (int run = 0; run < value_runs_; run += slices) {
            results[run / slices].store(scores_, (slice_ * shape_.rows + tile_row_) * listed_score_stride,
                                        listed_score_stride);
            barrier();
            for (int r = 0; r < team_rows_; r++)
                for (int slice = 0; slice < slices; slice++)
                    writes[r](member_ + (run + slice) * run_length, stored_score(slice, r, 0));
            barrier();
        }
    }

    const SparseAttention& op_;
    Geometry shape_;
    int64_t heads_;
    Matrix queries_;
    FlashOutput output_;
    int key_runs_, value_runs_, team_rows_;
    Shared<U32> chunk_, weights_;
    Shared<F32> scores_, kept_;
    U32 team_, member_, slice_, tile_row_;
    Array<F32> maxima_, sums_;  // a sum covers only this member's keys
};

}  // namespace

std::optional<int> tiled_band_rows(const Job& job, Format keys, int64_t sharing) {
    const auto fits_f16 = [](Format format) { return format != Format::f32 && format != Format::bf16; };
    if (!job.gpu.matrix_tiles || job.gpu.reference_attention || job.gpu.subgroup_size < team_size ||
        sharing < tile_size / 2 || !fits_f16(keys) ||
        (job.has(SparseAttention::values) && !fits_f16(job.input(SparseAttention::values).format)))
        return std::nullopt;
    for (int rows = sharing > tile_size ? 2 * tile_size : tile_size; rows > 0; rows -= tile_size)
        if (Geometry{rows, job.gpu.subgroup_size}.words() <= job.gpu.workgroup_memory_bytes / 4) return rows;
    return std::nullopt;
}

PortableLaunch attend_on_tiles(const SparseAttention& op, const Job& job, const SparseBands& bands) {
    Launch launch(job, "sparse_attention_tiles", Geometry{bands.rows, job.gpu.subgroup_size}.group_size());
    const SparseTileKernel kernel(op, job, bands, launch);
    return KeyLists(op, job, bands, launch).record([&](const KeyLists::RowAt& row_at, const KeyLists::Walk& walk) {
        kernel.attend(row_at, walk);
    });
}

}  // namespace skiff::portable
