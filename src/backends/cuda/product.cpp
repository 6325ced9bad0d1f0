#include "backends/cuda/product.h"

#include <algorithm>
#include <set>

#include "backends/cuda/select.h"
#include "base/numeric.h"

namespace skiff::cuda {

std::optional<Product> Product::describe(const Node& node, const Bounds& bounds) {
    Product product;
    product.token_axis = node.outputs[0].type.shape[0];
    product.tokens = product.token_axis.bound(bounds);
    product.outputs = static_cast<int>(node.outputs.size());
    const auto operand = [&](int slot) { return node.inputs[slot] ? input(slot) : number(0); };
    bool all_tiled = true;
    const auto add_weight = [&](int slot, const Parameter& bias) {
        if (!node.inputs[slot]) return;
        all_tiled &= node.inputs[slot].type.layout == tiles_layout;
        if (all_tiled) product.matrices.emplace_back(node.inputs[slot].type);
        product.weights.push_back(input(slot));
        product.biases.push_back(bias);
    };

    if (const auto* matmul = node.as<op::MatMul>()) {
        using Op = op::MatMul;
        // The mean would have to be known before the first column is multiplied.
        if (matmul->norm && (matmul->norm->centered || node.inputs[Op::norm_bias])) return std::nullopt;
        product.norm = matmul->norm, product.activation = matmul->activation;
        product.x = input(Op::x), product.norm_weight = operand(Op::norm_weight),
        product.residual = operand(Op::residual);
        for (int i = 0; i < Op::max_weights; i++) add_weight(Op::weight + i, operand(Op::bias + i));
    } else if (const auto* experts = node.as<op::ExpertMatMul>()) {
        using Op = op::ExpertMatMul;
        product.norm = experts->norm, product.activation = experts->activation;
        product.x = input(Op::x), product.norm_weight = operand(Op::norm_weight),
        product.residual = operand(Op::residual);
        product.ids = input(Op::ids), product.mix = operand(Op::mix);
        product.experts = node.inputs[Op::weight].type.size(0), product.slots = node.inputs[Op::ids].type.width();
        if (node.inputs[Op::x].type.rank() == 3) product.rows_per_token = product.slots;
        add_weight(Op::weight, operand(Op::bias));
        add_weight(Op::up_weight, operand(Op::up_bias));
    } else if (node.as<op::HeadMatMul>()) {
        product.x = input(op::HeadMatMul::x);
        product.experts = product.slots = product.rows_per_token = node.inputs[op::HeadMatMul::weight].type.size(0);
        add_weight(op::HeadMatMul::weight, number(0));
    } else {
        return std::nullopt;
    }
    if (product.experts > max_experts) return std::nullopt;
    if (!all_tiled || (product.gated() && product.matrices[0].format != product.matrices[1].format))
        return std::nullopt;
    return product;
}

int64_t Product::unit_bytes() const { return std::ranges::max(matrices, {}, &WeightTiles::unit_bytes).unit_bytes; }

int64_t Product::table_bytes() const {
    std::set<Format> formats;
    int64_t bytes = 0;
    for (const WeightTiles& matrix : matrices)
        if (formats.insert(matrix.format).second) bytes += find_tile_format(matrix.format)->table_bytes;
    return bytes;
}

int64_t Product::blocks(int64_t block_tiles) const {
    int64_t count = 0;
    for (int i = 0; i < outputs; i++) count += ceil_div(matrices[i].tiles, block_tiles);
    return count;
}

Source Product::input_source() const {
    Source source;
    source.count("token_count", token_axis).set("COLUMNS", columns());
    source.set("EXPERTS", experts).set("SLOTS", slots).set("ROWS_PER_TOKEN", rows_per_token);
    source.set("NORM", norm.has_value()).set("NORM_WEIGHT", is_present(norm_weight));
    return source.set_float("EPSILON", norm ? norm->epsilon : 0);
}

Source Product::source() const {
    Source source = input_source();
    int bias_bits = 0;
    for (size_t i = 0; i < op::MatMul::max_weights; i++) {
        matrices[i < matrices.size() ? i : 0].define_matrix(source, fmt::format("Matrix{}", i));
        if (i < biases.size() && is_present(biases[i])) bias_bits |= 1 << i;
    }
    source.set("PRODUCTS", outputs)
        .set("GATED", gated())
        .set("BIASES", bias_bits)
        .set("RESIDUAL", is_present(residual));
    source.set_float("LIMIT", activation ? activation->limit : 0)
        .set_float("ALPHA", activation ? activation->alpha : 0);
    return source.set("ACTIVATION", activation ? static_cast<int>(activation->kind) : -1);
}

void Product::add_operands(Launch& launch) const {
    launch.parameters.push_back(residual);
    for (const auto* operands : {&weights, &biases})
        for (size_t i = 0; i < op::MatMul::max_weights; i++)
            launch.parameters.push_back(i < operands->size() ? (*operands)[i] : number(0));
    for (int i = 0; i < op::MatMul::max_weights; i++) launch.parameters.push_back(i < outputs ? output(i) : number(0));
}

std::optional<Kernel> select_product(const Node& node, const Bounds& bounds, const Target& target) {
    const std::optional<Product> product = Product::describe(node, bounds);
    if (!product) return std::nullopt;
    const Target rest = target.beside_static(product->table_bytes());
    if (target.deterministic) {
        // A fusion rounds in its own way, so it is claimed for any number of tokens or for none.
        const std::optional<Kernel> gemm = select_gemm(*product, rest);
        const std::optional<Kernel> matvec = gemm ? select_matvec_in_order(*product, rest) : std::nullopt;
        return matvec ? matvec : gemm;
    }
    const std::optional<Kernel> kernel =
        product->experts ? select_expert_matvec(*product, rest) : select_matvec(*product, rest);
    return kernel ? kernel : select_gemm(*product, rest);
}

Kernel select_gather(const Node& node, const Bounds& bounds) {
    constexpr int threads = 64;
    const WeightTiles table(node.inputs[op::Gather::table].type);
    const Dim& tokens = node.outputs[0].type.shape[0];
    Source source;
    table.define_matrix(source, "Matrix");
    source.count("token_count", tokens).set("COLUMNS", table.columns).set("THREADS", threads);
    Launch launch = source.launch("gather", threads);
    launch.blocks[0] = tokens.bound(bounds);
    launch.parameters = {counts(), input(op::Gather::table), input(op::Gather::indices), output(0)};
    return {"gather", 0, std::vector{launch}};
}

}  // namespace skiff::cuda
