#include "kernels/portable/product.h"

#include <algorithm>

#include "kernels/portable/rounded_run.h"

namespace skiff::portable {
namespace {

using op::MatMul;

constexpr int square = SquareProduct::size, step_columns = 2 * tile_size;
constexpr int square_stride = step_columns / 2 + 4;  // the padding spreads rows over memory banks

int64_t unit_bytes_of(const Job& job, int slot) {
    return round_up(4 * (job.input(slot).elements(job.bounds) / job.input(slot).width()), 256);
}

Argument units_of(const Job& job, int slot) {
    return {Argument::scratch, 0, slot == MatMul::weight ? 0 : unit_bytes_of(job, MatMul::weight)};
}

// Rounds to f16's 11 bits in integers, since NVIDIA's Vulkan compiler drops a conversion to f16 and back.
F32 leading_bits(F32 value) { return float_from_bits((bits_of(value) + 0x1000u) & 0xffffe000u); }

void add_float_runs(const Array<F32>& sums, const Matrix& x, const std::vector<Index>& x_rows, const Matrix& weight,
                    const std::vector<Index>& weight_rows, const std::function<Run(const Matrix&, Index)>& load) {
    std::vector<Run> weights;
    weights.reserve(weight_rows.size());
    for (const Index row : weight_rows) weights.push_back(load(weight, row));
    int at = 0;
    for (const Index row : x_rows) {
        const Run values = load(x, row);
        for (const Run& run : weights) {
            F32 sum = 0;
            for (int i = 0; i < run_length; i++) sum = fma(values[i], run[i], sum);
            sums[at++] += sum;
        }
    }
}

void add_integer_runs(const Array<F32>& sums, const Matrix& x, const std::vector<Index>& x_rows, const Matrix& weight,
                      const std::vector<Index>& weight_rows, U32 column) {
    std::vector<CodedRun> weights;
    weights.reserve(weight_rows.size());
    for (const Index row : weight_rows) weights.push_back(weight.load_coded(row, column).with_signed_levels());
    int at = 0;
    for (const Index row : x_rows) {
        const RoundedRun rounded = round_to_bytes(x.load(row, column));
        for (const CodedRun& run : weights) {
            const Ref<F32> sum = sums[at++];
            sum = add_product(sum, run, rounded);
        }
    }
}

}  // namespace

int team_size_for(int64_t width) { return std::clamp<int>(std::bit_floor<uint64_t>(width / (2 * run_length)), 8, 64); }

std::vector<F32> team_products(const Job& job, int team_size, const Matrix& x, const std::vector<Index>& x_rows,
                               const Matrix& weight, const std::vector<Index>& weight_rows) {
    const int count = static_cast<int>(x_rows.size() * weight_rows.size());
    const Array<F32> sums(count, 0);
    const U32 member = invocation() % team_size;
    // A run of f32 takes four loads, which are whole lines only if the members' quads are neighbours.
    const bool spreads = weight.format() == Format::f32 && x.width() % (team_size * run_length) == 0;
    loop(member * (spreads ? 4 : run_length), x.width(), team_size * run_length, [&](U32 column) {
        if (is_quantized(weight.format()) && !job.gpu.plain_weights)
            return add_integer_runs(sums, x, x_rows, weight, weight_rows, column);
        add_float_runs(sums, x, x_rows, weight, weight_rows, [&](const Matrix& matrix, Index row) {
            return spreads ? matrix.load_spread(row, column, 4 * team_size) : matrix.load(row, column);
        });
    });
    std::vector<F32> totals;
    totals.reserve(count);
    for (int i = 0; i < count; i++) totals.push_back(sums[i]);
    team_reduce(Reduction::sum, team_size, totals);
    return totals;
}

int64_t unit_bytes(const Job& job) { return unit_bytes_of(job, MatMul::weight) + unit_bytes_of(job, MatMul::x); }

PortableLaunch find_units(const Job& job, int slot) {
    constexpr int group_size = 128;
    Launch launch(job, "matmul_units", group_size);
    const TensorType& type = job.input(slot);
    const Matrix matrix(launch, job, slot);
    const auto units = launch.bind<Output<F32>>(units_of(job, slot));
    const bool is_image = slot == MatMul::x && job.node.as<op::Convolution>() != nullptr;
    const int team_size = team_size_for(matrix.width()), group_rows = group_size / team_size;
    const U32 rows = launch.real_size(type.shape[0]) * rows_per_index(type), first_row = workgroup_index() * group_rows;
    when(first_row < rows && launch.real_size(job.output().shape[0]) > 0, [&] {
        const U32 member = invocation() % team_size, row = first_row + invocation() / team_size;
        Var<F32> largest(0);
        loop(member * run_length, matrix.width(), team_size * run_length, [&](U32 column) {
            for (const F32 value : matrix.load(min(row, rows - 1), column))
                largest = max(largest, is_image ? finite_magnitude(value) : abs(value));
        });
        const F32 unit = unit_for(team_reduce(Reduction::max, team_size, largest));
        when(member == 0 && row < rows, [&] { units[row] = unit; });
    });
    return launch.finish(ceil_div(type.shape[0].bound(job.bounds) * rows_per_index(type), group_rows));
}

SquareProduct::Factor::Factor(Launch& launch, const Job& job, int slot, int part_count)
    : matrix(launch, job, slot),
      units(launch.bind<Input<F32>>(units_of(job, slot))),
      parts(part_count),
      words(parts * square * square_stride) {}

void SquareProduct::Factor::stage(const RowOf& row_of, U32 first_column, const RunOf& run_of) const {
    constexpr int runs = step_columns / run_length;
    loop(invocation(), square * runs, workgroup_size(), [&](U32 item) {
        const Index row = row_of(item / runs);
        const U32 column = first_column + item % runs * run_length;
        Run values = run_of                               ? run_of(item / runs, column)
                     : matrix.width() % step_columns == 0 ? matrix.load(row, column)
                                                          : matrix.load_or_zeros(true, row, column);
        const F32 inverse_unit = inverse_of_unit(units[row]);
        for (F32& value : values) value = value * inverse_unit;
        const U32 place = item / runs * square_stride + item % runs * (run_length / 2);
        for (int part = 0; part < parts; part++) {
            const auto take_pair = [&](int i) {
                if (part + 1 == parts) return pack_f16(values[i], values[i + 1]);
                const std::array leading = {leading_bits(values[i]), leading_bits(values[i + 1])};
                for (int j = 0; j < 2; j++) values[i + j] = values[i + j] - leading[j];
                return pack_f16(leading[0], leading[1]);
            };
            for (int i = 0; i < run_length; i += 8)
                words.store4(place + (part * square * square_stride + i / 2),
                             {take_pair(i), take_pair(i + 2), take_pair(i + 4), take_pair(i + 6)});
        }
    });
}

std::array<FactorTile, 2> SquareProduct::Factor::tiles(FactorTile::Side side, int part, U32 row, int column) const {
    const U32 place = (row + part * square) * square_stride + column / 2;
    return {FactorTile(side, words, place, square_stride),
            FactorTile(side, words, place + tile_size * square_stride, square_stride)};
}

// Float weights keep nearly f32's precision. Beside quantization, one rounding to f16 is nothing.
SquareProduct::SquareProduct(Launch& launch, const Job& job)
    : x_(launch, job, MatMul::x, is_quantized(job.input(MatMul::weight).format) ? 1 : 2),
      weight_(launch, job, MatMul::weight, job.input(MatMul::weight).format == Format::f32 ? 2 : 1),
      finished_(subgroups * tile_elements) {}

void SquareProduct::compute(const RowOf& x_row, const RowOf& weight_row, const std::function<void(U32, U32, F32)>& emit,
                            const RunOf& x_run) const {
    const U32 subgroup = invocation() / subgroup_size();
    const U32 own_token = subgroup / 2 * (square / 2), own_row = subgroup % 2 * (square / 2);
    const std::array<SumTile, 4> sums;
    loop(0, weight_.matrix.width(), step_columns, [&](U32 first_column) {
        x_.stage(x_row, first_column, x_run);
        weight_.stage(weight_row, first_column);
        barrier();
        const auto multiply = [&](int x_part, int weight_part) {
            for (int column = 0; column < step_columns; column += tile_size) {
                const auto left = x_.tiles(FactorTile::left, x_part, own_token, column);
                const auto right = weight_.tiles(FactorTile::right, weight_part, own_row, column);
                for (int i = 0; i < 4; i++) sums[i].multiply_add(left[i / 2], right[i % 2]);
            }
        };
        multiply(0, 0);
        if (x_.parts > 1) multiply(1, 0);
        if (weight_.parts > 1) multiply(0, 1);
        barrier();
    });
    for (int i = 0; i < 4; i++) {
        sums[i].store(finished_, subgroup * tile_elements, tile_size);
        barrier();
        loop(invocation() % subgroup_size(), tile_elements, subgroup_size(), [&](U32 element) {
            const U32 token = own_token + i / 2 * tile_size + element / tile_size;
            const U32 row = own_row + i % 2 * tile_size + element % tile_size;
            emit(token, row,
                 finished_[subgroup * tile_elements + element] * weight_.units[weight_row(row)] *
                     x_.units[x_row(token)]);
        });
        barrier();
    }
}

}  // namespace skiff::portable
