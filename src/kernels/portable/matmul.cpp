#include "kernels/portable/kernels.h"
#include "kernels/portable/product.h"
#include "kernels/portable/strip_product.h"

namespace skiff::portable {
namespace {

using op::MatMul;

constexpr int64_t most_vector_tokens = 16;

// HeadMatMul runs the same kernels, with a layer of workgroups for each head.
static_assert(int{op::HeadMatMul::x} == MatMul::x && int{op::HeadMatMul::weight} == MatMul::weight);
int head_count(const Job& job) { return static_cast<int>(rows_per_index(job.output())); }

// Where one head's row of a factor lies. The output's rows lie as those of x.
Index place_of(const Job& job, int slot, Index row) {
    if (head_count(job) == 1) return row;
    if (slot == MatMul::x) return row * head_count(job) + workgroup_id(2);
    return Index(workgroup_id(2)) * job.output().width() + row;
}

// A team multiplies a few rows of the weight by a few tokens.
PortableLaunch vector_product(const Job& job) {
    constexpr int group_size = 128, long_row = 4096;
    const int team_tokens = job.token_bound() == 1 ? 1 : 4;
    // A few long rows, as hyper-connections have, get a workgroup each, or they would leave nearly all units idle.
    const int64_t width = job.input(MatMul::x).width();
    const bool spread = width >= long_row && job.output().inner_elements() <= 2 * job.gpu.compute_units;
    const int team_size = spread ? group_size : team_size_for(width), team_rows = spread ? 1 : 4;
    Launch launch(job, "matvec", group_size);
    const Matrix x(launch, job, MatMul::x), weight(launch, job, MatMul::weight);
    const Output<F32> output = launch.output();
    const int group_rows = group_size / team_size * team_rows;
    const int64_t rows = job.output().width(), row_groups = ceil_div(rows, group_rows);
    const U32 tokens = launch.real_size(job.output().shape[0]), token_groups = ceil_div(tokens, team_tokens);

    // Workgroups with the same rows are neighbours, so that the weight comes from memory once.
    when(workgroup_index() < token_groups * row_groups, [&] {
        const U32 member = invocation() % team_size, first_token = workgroup_index() % token_groups * team_tokens;
        const U32 first_row = workgroup_index() / token_groups * group_rows + invocation() / team_size * team_rows;
        const auto places = [&](int slot, U32 first, int count, U32 end) {
            std::vector<Index> all;
            all.reserve(count);
            for (int i = 0; i < count; i++) all.push_back(place_of(job, slot, min(first + i, end - 1)));
            return all;
        };
        const std::vector<Index> x_rows = places(MatMul::x, first_token, team_tokens, tokens);
        const std::vector<F32> totals =
            team_products(job, team_size, x, x_rows, weight, places(MatMul::weight, first_row, team_rows, rows));
        for (int i = 0; i < team_tokens * team_rows; i++) {
            const U32 token = first_token + i / team_rows, row = first_row + i % team_rows;
            when(member == 0 && token < tokens && row < rows,
                 [&] { output[x_rows[i / team_rows] * rows + row] = totals[i]; });
        }
    });
    return launch.finish(ceil_div(job.token_bound(), team_tokens) * row_groups, head_count(job));
}

PortableLaunch tiled_product(const Job& job) {
    constexpr int size = SquareProduct::size;
    Launch launch(job, "matmul", SquareProduct::subgroups * job.gpu.subgroup_size);
    const SquareProduct square(launch, job);
    const Output<F32> output = launch.output();
    const int64_t rows = job.output().width(), row_squares = ceil_div(rows, size);
    const U32 tokens = launch.real_size(job.output().shape[0]), token_squares = ceil_div(tokens, size);

    when(workgroup_index() < token_squares * row_squares, [&] {
        const U32 first_token = workgroup_index() % token_squares * size;
        const U32 first_row = workgroup_index() / token_squares * size;
        const auto x_row = [&](U32 t) { return place_of(job, MatMul::x, min(first_token + t, tokens - 1)); };
        const auto weight_row = [&](U32 r) { return place_of(job, MatMul::weight, min(first_row + r, rows - 1)); };
        square.compute(x_row, weight_row, [&](U32 t, U32 r, F32 product) {
            when(first_token + t < tokens && first_row + r < rows,
                 [&] { output[x_row(t) * rows + first_row + r] = product; });
        });
    });
    return launch.finish(ceil_div(job.token_bound(), size) * row_squares, head_count(job));
}

bool has_strips(const Job& job) { return job.input(MatMul::weight).layout == strips_layout; }

bool uses_tiles(const Job& job) {
    return job.token_bound() > most_vector_tokens &&
           (has_strips(job) ? can_multiply_strips_on_tiles(job.gpu) : SquareProduct::suits(job.gpu));
}

}  // namespace

int64_t scratch_bytes(const MatMul& /*op*/, const Job& job) {
    return !uses_tiles(job) ? 0 : has_strips(job) ? staged_token_bytes(job) : unit_bytes(job);
}

Launches build(const MatMul& /*op*/, const Job& job) {
    if (!has_strips(job)) {
        if (!uses_tiles(job)) return {vector_product(job)};
        return {find_units(job, MatMul::weight), find_units(job, MatMul::x), tiled_product(job)};
    }
    if (uses_tiles(job)) return multiply_strips_on_tiles(job);
    Launches launches;
    for (int i = 0; i < std::ssize(job.node.outputs); i++) launches.push_back(multiply_strips_in_integers(job, i));
    return launches;
}

int64_t scratch_bytes(const op::HeadMatMul& /*op*/, const Job& job) { return scratch_bytes(MatMul{}, job); }

Launches build(const op::HeadMatMul& /*op*/, const Job& job) { return build(MatMul{}, job); }

}  // namespace skiff::portable
