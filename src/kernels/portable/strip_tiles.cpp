// Many tokens times weights in strips, on matrix tiles. A first launch leaves x in the scratch as f16, each token in
// its unit. Then a workgroup computes a square of 128 tokens by 128 rows, which for a gated pair are 64 of each weight.
#include <algorithm>

#include "kernels/portable/strip_product.h"
#include "kernels/tile.h"

namespace skiff::portable {
namespace {

using op::MatMul;

constexpr int side = 128, tile_group_size = 2 * side;
// A step takes the same run of two chunks. The padding spreads rows over memory banks.
constexpr int side_stride = 2 * run_words + 4, step_words = 2 * side * side_stride;
// Subgroups lie in this many columns. Each has one tile of rows from each half of the square.
constexpr int subgroup_columns = side / 2 / tile_size;

int64_t chunk_pairs(const Job& job) { return ceil_div(Strips(job.input(MatMul::weight)).chunks, 2); }
int64_t padded_runs(const Job& job) { return 2 * chunk_pairs(job) * chunk_runs; }

// The scratch has each token's factor, and then for each 128 tokens each run of them all.
constexpr Argument factors_place = {Argument::scratch};
Argument halves_place(const Job& job) { return {Argument::scratch, 0, 4 * round_up(job.token_bound(), side)}; }
Index run_position(const Job& job, U32 token, U32 run) {
    return ((Index(token / side) * padded_runs(job) + run) * side + token % side) * run_words;
}

int result_words(const GpuTraits& gpu) { return tile_group_size / gpu.subgroup_size * tile_elements; }

PortableLaunch stage_tokens(const Job& job) {
    Launch launch(job, "stage_tokens", tile_group_size);
    const FusedInput x(launch, job);
    const auto factors = launch.bind<Output<F32>>(factors_place);
    const auto halves = launch.bind<Output<U32>>(halves_place(job));
    const U32 token = workgroup_index();
    when(token < launch.real_size(job.output().shape[0]), [&] {
        Var<F32> largest(0), squares(0);
        loop(invocation() * run_length, x.width(), tile_group_size * run_length, [&](U32 column) {
            const auto [values, own_squares] = x.load(token, column);
            squares += own_squares;
            for (const F32 value : values) largest = max(largest, abs(value));
        });
        const F32 unit = unit_for(team_reduce(Reduction::max, tile_group_size, largest));
        const F32 factor =
            x.has_norm() ? unit * x.norm_factor(team_reduce(Reduction::sum, tile_group_size, squares)) : unit;
        when(invocation() == 0, [&] { factors[token] = factor; });
        loop(invocation(), padded_runs(job), tile_group_size, [&](U32 run) {
            const U32 column = run * run_length;
            const F32 scale = choose(column < x.width(), inverse_of_unit(unit), 0);
            Run values = x.load(token, min(column, x.width() - run_length)).first;
            for (F32& value : values) value = value * scale;
            const Halves words = to_halves(values);
            for (int i = 0; i < run_words; i += 4) halves.store4(run_position(job, token, run) + i, four_of(words, i));
        });
    });
    return launch.finish(job.token_bound());
}

class StripTileKernel {
public:
    StripTileKernel(const Job& job, int output_index)
        : job_(job),
          strips_(job.input(MatMul::weight + output_index)),
          buffers_(job.gpu.workgroup_memory_bytes >= 2 * 4 * step_words ? 2 : 1),
          token_tiles_(side / tile_size * subgroup_columns * job.gpu.subgroup_size / tile_group_size),
          launch_(job, "strip_matmul", tile_group_size),
          product_(launch_, job, output_index),
          is_gated_(product_.weights().size() == 2),
          factors_(launch_.bind<Input<F32>>(factors_place)),
          halves_(launch_.bind<Input<U32>>(halves_place(job))),
          staged_(std::max(buffers_ * step_words, result_words(job.gpu))),
          tokens_(launch_.real_size(job.output().shape[0])),
          subgroup_(invocation() / subgroup_size()),
          own_token_(subgroup_ / subgroup_columns * (token_tiles_ * tile_size)),
          own_row_(subgroup_ % subgroup_columns * tile_size) {}

    PortableLaunch record() {
        const int square_rows = is_gated_ ? side / 2 : side;
        const int64_t row_squares = ceil_div(product_.rows(), square_rows);
        const U32 token_squares = ceil_div(tokens_, side);
        when(workgroup_index() < token_squares * row_squares, [&] {
            const U32 first_token = workgroup_index() % token_squares * side;
            const U32 first_row = workgroup_index() / token_squares * square_rows;
            const std::vector<SumTile> sums(2 * token_tiles_);
            accumulate(first_token, first_row + invocation() % square_rows, sums);
            write(first_token, first_row, sums);
        });
        return launch_.finish(ceil_div(job_.token_bound(), side) * row_squares);
    }

private:
    // Calls visit() with the weight whose row this invocation decodes.
    void with_own_weight(const std::function<void(const Matrix&)>& visit) const {
        const std::vector<Matrix>& weights = product_.weights();
        if (!is_gated_) return visit(weights[0]);
        when(invocation() % side < side / 2, [&] { visit(weights[0]); }, [&] { visit(weights[1]); });
    }

    // An invocation holds a chunk of one row, and decodes a run of it for each step. Loads run ahead of their use.
    void accumulate(U32 first_token, U32 wanted_row, const std::vector<SumTile>& sums) const {
        constexpr int refill_step = chunk_runs - 4;  // by when most of a chunk's registers are free
        const int chunk_words = static_cast<int>(4 * strips_.pieces);
        const U32 row = min(wanted_row, product_.rows() - 1), half = invocation() / side;
        const Array<U32> next_chunk(chunk_words, 0), next_x(2 * 4, 0);
        const auto fetch_chunk = [&](U32 pair) {
            with_own_weight([&](const Matrix& weight) {
                const HeldBlocks held = weight.fetch_chunk(row, min(pair * 2 + half, strips_.chunks - 1));
                for (int i = 0; i < chunk_words; i++) next_chunk[i] = held.words[i];
            });
        };
        // Eight neighbours take different tokens, and so different banks.
        const U32 token = invocation() / 16 * 8 + invocation() % 8, x_word = invocation() / 8 % 2 * 4;
        const Index x_start = run_position(job_, first_token + token, 0) + x_word;
        const auto fetch_x = [&](U32 pair, int step) {
            const Index start = x_start + Index(pair) * (2 * chunk_runs * side * run_words);
            for (int h = 0; h < 2; h++) {
                const Four<U32> words = halves_.load4(start + (h * chunk_runs + step) * side * run_words);
                for (int i = 0; i < 4; i++) next_x[4 * h + i] = words[i];
            }
        };
        Var<F32> bound(0);
        with_own_weight([&](const Matrix& weight) { bound = weight.magnitude_bound(row); });
        const F32 inverse_unit = inverse_of_unit(unit_for(bound));
        const U32 x_place = token * side_stride + x_word,
                  row_place = (invocation() % side + side) * side_stride + half * run_words;

        fetch_x(0, 0);
        fetch_chunk(0);
        loop(0, chunk_pairs(job_), 1, [&](U32 pair) {
            HeldBlocks held = {product_.weights()[0].format()};
            for (int i = 0; i < chunk_words; i++) held.words.push_back(next_chunk[i]);
            const U32 next_pair = min(pair + 1, chunk_pairs(job_) - 1);
            for (int step = 0; step < chunk_runs; step++) {
                const int buffer = step % buffers_ * step_words;
                for (int h = 0; h < 2; h++)
                    staged_.store4(x_place + (buffer + h * run_words),
                                   {next_x[4 * h], next_x[4 * h + 1], next_x[4 * h + 2], next_x[4 * h + 3]});
                fetch_x(step + 1 < chunk_runs ? pair : next_pair, (step + 1) % chunk_runs);
                const Halves words = to_halves(held.coded(step).rough_values(inverse_unit));
                for (int i = 0; i < run_words; i += 4) staged_.store4(row_place + (buffer + i), four_of(words, i));
                if (step == refill_step) fetch_chunk(next_pair);
                barrier();
                multiply(buffer, sums);
                if (buffers_ == 1) barrier();
            }
        });
    }

    void multiply(int buffer, const std::vector<SumTile>& sums) const {
        const U32 tokens = own_token_ * side_stride, rows = (own_row_ + side) * side_stride;
        for (int start = buffer; start < buffer + 2 * run_words; start += run_words) {
            const std::array right = {
                FactorTile(FactorTile::right, staged_, rows + start, side_stride),
                FactorTile(FactorTile::right, staged_, rows + (start + side / 2 * side_stride), side_stride)};
            for (int t = 0; t < token_tiles_; t++) {
                const FactorTile left(FactorTile::left, staged_, tokens + (start + t * tile_size * side_stride),
                                      side_stride);
                for (int h = 0; h < 2; h++) sums[2 * t + h].multiply_add(left, right[h]);
            }
        }
    }

    // A lane takes the same four rows for several of a tile's tokens.
    int lane_tokens() const { return tile_elements / 4 / subgroup_size(); }

    Run take_sums(const SumTile& tile) const {
        barrier();
        tile.store(staged_, subgroup_ * tile_elements, tile_size);
        barrier();
        Run sums;
        const U32 first = subgroup_ * tile_elements + invocation() % subgroup_size() * 4;
        for (int i = 0; i < lane_tokens(); i++)
            for (const U32 bits : staged_.load4(first + 4 * i * subgroup_size())) sums.push_back(float_from_bits(bits));
        return sums;
    }

    void write(U32 first_token, U32 first_row, const std::vector<SumTile>& tiles) const {
        std::vector<Run> sums;
        std::ranges::transform(tiles, std::back_inserter(sums), [&](const SumTile& tile) { return take_sums(tile); });
        const U32 lane = invocation() % subgroup_size(), lane_row = first_row + own_row_ + lane % 4 * 4;
        const auto row_of = [&](int half) { return is_gated_ ? lane_row : lane_row + half * side / 2; };
        std::array<std::vector<U32>, 2> rows;
        std::array<Run, 2> units;
        for (int h = 0; h < 2; h++) {
            for (int r = 0; r < 4; r++) {
                rows[h].push_back(min(row_of(h) + r, product_.rows() - 1));
                units[h].push_back(unit_for(product_.weights()[is_gated_ ? h : 0].magnitude_bound(rows[h][r])));
            }
        }
        // Stores come last, so that no load waits behind one.
        std::vector<std::tuple<U32, U32, Run>> results;
        for (int i = 0; i < token_tiles_ * lane_tokens(); i++) {
            const U32 token = first_token + own_token_ + lane / 4 + i * subgroup_size() / 4;
            const U32 real_token = min(token, tokens_ - 1);
            const F32 factor = factors_[real_token];
            const auto product = [&](int h, int r) {
                return sums[i / lane_tokens() * 2 + h][i % lane_tokens() * 4 + r] * units[h][r] * factor;
            };
            for (int h = 0; h < (is_gated_ ? 1 : 2); h++) {
                Run values;
                for (int r = 0; r < 4; r++)
                    values.push_back(product_.result(
                        real_token, rows[h][r], is_gated_ ? Run{product(0, r), product(1, r)} : Run{product(h, r)}));
                results.emplace_back(token, row_of(h), values);
            }
        }
        for (const auto& [token, row, values] : results) store_four(token, row, values);
    }

    void store_four(U32 token, U32 row, const Run& values) const {
        const int64_t rows = product_.rows();
        const Index position = Index(token) * rows + row;
        if (rows % 4 == 0)
            return when(token < tokens_ && row < rows, [&] { product_.output().store4(position, four_of(values, 0)); });
        for (int r = 0; r < 4; r++)
            when(token < tokens_ && row + r < rows, [&] { product_.output()[position + r] = values[r]; });
    }

    const Job& job_;
    Strips strips_;
    int buffers_;      // with two, a step needs one barrier
    int token_tiles_;  // of a subgroup
    Launch launch_;
    FusedProduct product_;
    bool is_gated_;
    Input<F32> factors_;
    Input<U32> halves_;
    Shared<U32> staged_;  // a step's tokens and then its rows; at the end, a tile of sums for each subgroup
    U32 tokens_, subgroup_, own_token_, own_row_;
};

}  // namespace

bool can_multiply_strips_on_tiles(const GpuTraits& gpu) {
    return gpu.matrix_tiles && gpu.subgroup_size >= 8 &&
           4 * std::max(step_words, result_words(gpu)) <= gpu.workgroup_memory_bytes;
}

int64_t staged_token_bytes(const Job& job) {
    return halves_place(job).offset + 4 * round_up(job.token_bound(), side) * padded_runs(job) * run_words;
}

Launches multiply_strips_on_tiles(const Job& job) {
    Launches launches = {stage_tokens(job)};
    for (int i = 0; i < std::ssize(job.node.outputs); i++) launches.push_back(StripTileKernel(job, i).record());
    return launches;
}

}  // namespace skiff::portable
