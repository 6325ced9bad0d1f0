// Products, and other linear algebra.
#include <algorithm>
#include <bit>
#include <cmath>

#include "tensor/ops/call.h"

namespace skiff::tensor {
namespace {

// a[.., M, K] by b[.., K, N]. The other axes broadcast.
Array product_of(const Array& a, const Array& b) {
    if (b.rank() == 2) return arrays::linear(a, b.swap_axes(0, 1));
    Sizes batch(std::max(a.rank(), b.rank()) - 2, 1);
    for (const Array* factor : {&a, &b})
        for (int back = 3; back <= factor->rank(); back++)
            batch.end()[2 - back] = std::max(batch.end()[2 - back], factor->size(-back));
    const auto batched = [&](int64_t rows, int64_t columns) {
        Sizes sizes = batch;
        sizes.insert(sizes.end(), {rows, columns});
        return sizes;
    };
    const auto stack = [&](const Array& factor) {
        return factor.broadcast(batched(factor.size(-2), factor.size(-1)))
            .reshape({arrays::count_of(batch), factor.size(-2), factor.size(-1)});
    };
    return linear_by_head(stack(a).swap_axes(0, 1), stack(b).swap_axes(1, 2))
        .swap_axes(0, 1)
        .reshape(batched(a.size(-2), b.size(-1)));
}

Results matmul(Call& call) {
    const Array a = call.input(0), b = call.input(1);
    if (b.rank() < 2 || a.size(-1) != b.size(-2)) return fail("it needs matrices of [M, K] and [K, N]");
    return one(product_of(a, b));
}

Results linear(Call& call) {
    const Array x = call.input(0), weight = call.stored(1), bias = call.input(2);
    if (weight.rank() != 2 || weight.size(1) != x.size(-1)) return fail("the weight is not [N, {}]", x.size(-1));
    if (bias && bias.sizes() != Sizes{weight.size(0)}) return fail("the bias is not [{}]", weight.size(0));
    const Array product = arrays::linear(x.rows(), weight);
    return one((bias ? map(in0 + in1, {product, bias}) : product).reshape(x.sizes_with(-1, weight.size(0))));
}

Results expert_linear(Call& call) {
    const Array x = call.input(0), weight = call.stored(1);
    if (weight.rank() != 3 || call.stored(2).rank() != 2)
        return fail("it needs a weight of [E, N, K] and ids of [T, U]");
    const Array ids = to_integers(call.indices(2, weight.size(0)));
    return one(arrays::apply(call.graph(), op::ExpertMatMul{}, {x, weight, ids, call.input(3)},
                             {ids.size(0), ids.size(1), weight.size(1)}));
}

Results outer(Call& call) {
    const Array a = call.input(0), b = call.input(1);
    if (b.rank() == 0) return fail("the second input needs at least 1 axis");
    Sizes column = a.sizes(), row = b.sizes();
    column.push_back(1);
    row.insert(row.end() - 1, 1);
    return one(map(in0 * in1, {a.reshape(column), b.reshape(row)}));
}

// X holds the inverses of the blocks on the diagonal, which double in size each round: where C is what joins two of
// them, that of the joined block is X - X C X.
Results solve_triangular(Call& call) {
    const Array a = call.input(0), b = call.input(1);
    const int64_t size = a.size(-1);
    if (a.size(-2) != size || b.rank() < 2 || b.size(-2) != size) return fail("it needs matrices of [N, N] and [N, K]");
    const Array columns = arrays::iota(call.graph(), size), rows = columns.reshape({size, 1});
    const bool is_upper = call.flag("upper");
    const std::vector<Array> operands = {a, is_upper ? columns : rows, is_upper ? rows : columns};
    Array inverse = map(where(equal(in1, in2), 1 / in0, 0), operands);
    for (int64_t block = 1; block < size; block *= 2) {
        const Expression row = floor(in1 / static_cast<float>(block)), column = floor(in2 / static_cast<float>(block));
        const Array joints = map(where(equal(row, column + 1) * equal(floor(row / 2), column / 2), in0, 0), operands);
        inverse = map(in0 - in1, {inverse, product_of(product_of(inverse, joints), inverse)});
    }
    return one(product_of(inverse, b));
}

// The cache's kernel takes the shorter distances, where the rows are long enough for it.
Results hadamard(Call& call) {
    constexpr int64_t least_block = 32, largest_block = 512;
    const Array given = call.input(0);
    const int64_t width = given.size(-1);
    if (!std::has_single_bit(static_cast<uint64_t>(width))) return fail("the last axis is not a power of two");
    const int64_t block = width < least_block ? 1 : std::min(width, largest_block);
    Array x =
        block == 1 ? given : arrays::apply(call.graph(), op::Hadamard{block, width}, {given.rows()}, given.sizes());
    for (int64_t distance = block; distance < width; distance *= 2) {
        const Array pairs = x.reshape({x.elements() / (2 * distance), 2, distance});
        const Array signs = arrays::iota(call.graph(), 2).map(1 - 2 * in0).reshape({2, 1});
        x = map((in0 + in1 * in2) * std::sqrt(0.5f), {pairs.slice(1, 0, 1), pairs.slice(1, 1, 1), signs});
    }
    return one(x.reshape(given.sizes()));
}

constexpr Definition linear_definitions[] = {
    {"matmul", 2, 2, 2, matmul},
    {"linear", 2, 3, 1, linear},
    {"expert_linear", 3, 4, 2, expert_linear},
    {"outer", 2, 2, 1, outer},
    {"solve_triangular", 2, 2, 2, solve_triangular},
    {"hadamard", 1, 1, 1, hadamard},
};

}  // namespace

std::span<const Definition> linear_ops() { return linear_definitions; }

}  // namespace skiff::tensor
