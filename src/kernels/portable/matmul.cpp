#include <algorithm>

#include "kernels/portable/kernels.h"
#include "kernels/portable/matrix.h"
#include "kernels/tile.h"

namespace skiff::portable {
namespace {

using op::MatMul;

constexpr int64_t most_vector_tokens = 16;

int64_t token_bound(const Job& job) { return job.output().shape[0].bound(job.bounds); }

// HeadMatMul runs the same kernels, with a layer of workgroups for each head.
static_assert(int{op::HeadMatMul::x} == MatMul::x && int{op::HeadMatMul::weight} == MatMul::weight);
int head_count(const Job& job) { return static_cast<int>(rows_per_index(job.output())); }

// The rows of a factor that one head has, and where one of them lies. The output's rows lie as those of x.
Dim head_rows(const Job& job, int slot) { return slot == MatMul::x ? job.output().shape[0] : job.output().width(); }
Index place_of(const Job& job, int slot, Index row) {
    if (head_count(job) == 1) return row;
    if (slot == MatMul::x) return row * head_count(job) + workgroup_id(2);
    return Index(workgroup_id(2)) * job.output().width() + row;
}

// The invocations that share a row, each taking every so-manyth run.
int team_size_for(int64_t width) { return std::clamp<int>(std::bit_floor<uint64_t>(width / (2 * run_length)), 8, 64); }

// All in f32. A team multiplies a few rows of the weight by a few tokens.
PortableLaunch vector_product(const Job& job) {
    constexpr int group_size = 128, team_rows = 4;
    const int team_tokens = token_bound(job) == 1 ? 1 : 4;
    Launch launch(job, "matvec", group_size);
    const Matrix x(launch, job, MatMul::x), weight(launch, job, MatMul::weight);
    const Output<F32> output = launch.output();
    const int team_size = team_size_for(x.width()), group_rows = group_size / team_size * team_rows;
    const int64_t rows = job.output().width(), row_groups = ceil_div(rows, group_rows);
    const U32 tokens = launch.real_size(job.output().shape[0]), token_groups = ceil_div(tokens, team_tokens);

    // Workgroups with the same rows are neighbours, so that the weight comes from memory once.
    when(workgroup_index() < token_groups * row_groups, [&] {
        const U32 member = invocation() % team_size, first_token = workgroup_index() % token_groups * team_tokens;
        const U32 first_row = workgroup_index() / token_groups * group_rows + invocation() / team_size * team_rows;
        const Array<F32> sums(team_tokens * team_rows, 0);
        loop(member * run_length, x.width(), team_size * run_length, [&](U32 column) {
            std::array<Run, team_rows> weights;
            for (int r = 0; r < team_rows; r++)
                weights[r] = weight.load(place_of(job, MatMul::weight, min(first_row + r, rows - 1)), column);
            for (int t = 0; t < team_tokens; t++) {
                const Run values = x.load(place_of(job, MatMul::x, min(first_token + t, tokens - 1)), column);
                for (int r = 0; r < team_rows; r++) {
                    F32 sum = 0;
                    for (int i = 0; i < run_length; i++) sum = fma(values[i], weights[r][i], sum);
                    sums[t * team_rows + r] += sum;
                }
            }
        });
        std::vector<F32> totals;
        totals.reserve(team_tokens * team_rows);
        for (int i = 0; i < team_tokens * team_rows; i++) totals.push_back(sums[i]);
        team_reduce(Reduction::sum, team_size, totals);
        for (int i = 0; i < team_tokens * team_rows; i++) {
            const U32 token = first_token + i / team_rows, row = first_row + i % team_rows;
            when(member == 0 && token < tokens && row < rows,
                 [&] { output[place_of(job, MatMul::x, token) * rows + row] = totals[i]; });
        }
    });
    return launch.finish(ceil_div(token_bound(job), team_tokens) * row_groups, head_count(job));
}

// Tiles take f16, whose range is too narrow. So each row of both factors gets a unit: the power of two in which its
// largest magnitude lies between 2^14 and 2^15. The scratch holds the weight's units, then those of x.
Argument units_of(const Job& job, int slot) {
    return {Argument::scratch, 0, slot == MatMul::weight ? 0 : round_up(4 * job.output().inner_elements(), 256)};
}

PortableLaunch find_units(const Job& job, int slot) {
    constexpr int group_size = 128;
    Launch launch(job, "matmul_units", group_size);
    const Matrix matrix(launch, job, slot);
    const auto units = launch.bind<Output<F32>>(units_of(job, slot));
    const int team_size = team_size_for(matrix.width()), group_rows = group_size / team_size;
    const U32 rows = launch.real_size(head_rows(job, slot)) * head_count(job),
              first_row = workgroup_index() * group_rows;
    when(first_row < rows && launch.real_size(job.output().shape[0]) > 0, [&] {
        const U32 member = invocation() % team_size, row = first_row + invocation() / team_size;
        Var<F32> largest(0);
        loop(member * run_length, matrix.width(), team_size * run_length, [&](U32 column) {
            for (const F32 value : matrix.load(min(row, rows - 1), column)) largest = max(largest, abs(value));
        });
        const U32 exponent = bits_of(team_reduce(Reduction::max, team_size, largest)) >> 23;
        when(member == 0 && row < rows, [&] { units[row] = float_from_bits((max(exponent, 15) - 14) << 23); });
    });
    return launch.finish(ceil_div(head_rows(job, slot).bound(job.bounds) * head_count(job), group_rows));
}

// A workgroup of 2 x 2 subgroups, with 2 x 2 tiles each, computes a square of the result.
constexpr int square = 4 * tile_size, step_columns = 2 * tile_size;

// One factor's rows for a square, passing through workgroup memory as f16. A second part holds what rounding the
// first one left over.
class StagedFactor {
public:
    StagedFactor(Launch& launch, const Job& job, int slot, int parts)
        : job_(job),
          slot_(slot),
          matrix_(launch, job, slot),
          units_(launch.bind<Input<F32>>(units_of(job, slot))),
          rows_(launch.real_size(head_rows(job, slot))),
          parts_(parts),
          words_(parts * square * stride) {}

    U32 rows() const { return rows_; }
    F32 unit(U32 row) const { return units_[place_of(job_, slot_, row)]; }
    int parts() const { return parts_; }

    // Rows past the end repeat the last one.
    void stage(U32 first_row, U32 first_column) const {
        constexpr int runs = step_columns / run_length;
        loop(invocation(), square * runs, workgroup_size(), [&](U32 item) {
            const U32 row = min(first_row + item / runs, rows_ - 1), column = first_column + item % runs * run_length;
            const Index stored = place_of(job_, slot_, row);
            Run values = matrix_.width() % step_columns == 0 ? matrix_.load(stored, column)
                                                             : matrix_.load_or_zeros(true, stored, column);
            const F32 inverse_unit = float_from_bits((254 << 23) - bits_of(unit(row)));
            for (F32& value : values) value = value * inverse_unit;
            const U32 place = item / runs * stride + item % runs * (run_length / 2);
            for (int part = 0; part < parts_; part++) {
                const auto take_pair = [&](int i) {
                    const U32 pair = pack_f16(values[i], values[i + 1]);
                    if (part + 1 < parts_)
                        for (int j = 0; j < 2; j++) values[i + j] = values[i + j] - unpack_f16(pair >> 16 * j);
                    return pair;
                };
                for (int i = 0; i < run_length; i += 8)
                    words_.store4(place + (part * square * stride + i / 2),
                                  {take_pair(i), take_pair(i + 2), take_pair(i + 4), take_pair(i + 6)});
            }
        });
    }

    std::array<FactorTile, 2> tiles(FactorTile::Side side, int part, U32 row, int column) const {
        const U32 place = (row + part * square) * stride + column / 2;
        return {FactorTile(side, words_, place, stride), FactorTile(side, words_, place + tile_size * stride, stride)};
    }

private:
    static constexpr int stride = step_columns / 2 + 4;  // the padding spreads rows over memory banks

    const Job& job_;
    int slot_;
    Matrix matrix_;
    Input<F32> units_;
    U32 rows_;
    int parts_;
    Shared<U32> words_;
};

PortableLaunch tiled_product(const Job& job) {
    constexpr int tile_elements = tile_size * tile_size;
    Launch launch(job, "matmul", 4 * job.gpu.subgroup_size);
    // Float weights keep nearly f32's precision. Beside quantization, one rounding to f16 is nothing.
    const Format format = job.input(MatMul::weight).format;
    const StagedFactor x(launch, job, MatMul::x, is_quantized(format) ? 1 : 2);
    const StagedFactor weight(launch, job, MatMul::weight, format == Format::f32 ? 2 : 1);
    const Output<F32> output = launch.output();
    const Shared<F32> finished(4 * tile_elements);
    const int64_t rows = job.output().width(), row_squares = ceil_div(rows, square);
    const U32 token_squares = ceil_div(x.rows(), square);

    when(workgroup_index() < token_squares * row_squares, [&] {
        const U32 first_token = workgroup_index() % token_squares * square;
        const U32 first_row = workgroup_index() / token_squares * square;
        const U32 subgroup = invocation() / subgroup_size();
        const U32 own_token = subgroup / 2 * (square / 2), own_row = subgroup % 2 * (square / 2);
        const std::array<SumTile, 4> sums;
        loop(0, job.input(MatMul::x).width(), step_columns, [&](U32 first_column) {
            x.stage(first_token, first_column);
            weight.stage(first_row, first_column);
            barrier();
            const auto multiply = [&](int x_part, int weight_part) {
                for (int column = 0; column < step_columns; column += tile_size) {
                    const auto left = x.tiles(FactorTile::left, x_part, own_token, column);
                    const auto right = weight.tiles(FactorTile::right, weight_part, own_row, column);
                    for (int i = 0; i < 4; i++) sums[i].multiply_add(left[i / 2], right[i % 2]);
                }
            };
            multiply(0, 0);
            if (x.parts() > 1) multiply(1, 0);
            if (weight.parts() > 1) multiply(0, 1);
            barrier();
        });
        for (int i = 0; i < 4; i++) {
            sums[i].store(finished, subgroup * tile_elements, tile_size);
            barrier();
            loop(invocation() % subgroup_size(), tile_elements, subgroup_size(), [&](U32 element) {
                const U32 token = first_token + own_token + i / 2 * tile_size + element / tile_size;
                const U32 row = first_row + own_row + i % 2 * tile_size + element % tile_size;
                when(token < x.rows() && row < rows, [&] {
                    output[place_of(job, MatMul::x, token) * rows + row] =
                        finished[subgroup * tile_elements + element] * weight.unit(row) * x.unit(token);
                });
            });
            barrier();
        }
    });
    return launch.finish(ceil_div(token_bound(job), square) * row_squares, head_count(job));
}

}  // namespace

int64_t scratch_bytes(const MatMul& /*op*/, const Job& job) {
    return token_bound(job) <= most_vector_tokens
               ? 0
               : units_of(job, MatMul::x).offset + 4 * token_bound(job) * head_count(job);
}

Launches build(const MatMul& /*op*/, const Job& job) {
    if (token_bound(job) <= most_vector_tokens) return {vector_product(job)};
    return {find_units(job, MatMul::weight), find_units(job, MatMul::x), tiled_product(job)};
}

int64_t scratch_bytes(const op::HeadMatMul& /*op*/, const Job& job) { return scratch_bytes(MatMul{}, job); }

Launches build(const op::HeadMatMul& /*op*/, const Job& job) { return build(MatMul{}, job); }

}  // namespace skiff::portable
