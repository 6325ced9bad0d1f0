// Cases for Gather, MatMul and the patterns that fuse with it.
#include <algorithm>
#include <cmath>

#include "base/numeric.h"
#include "check/sweep_builder.h"

namespace skiff::checks {
namespace {

using enum SweepSize;
using enum Format;

struct Weight {
    Format format;
    int64_t rows;
    bool bias = false;
};

enum class Activations { even, outliers, extremes };

struct Product {
    int64_t tokens;
    int64_t width;
    std::vector<Weight> weights;
    std::optional<op::Norm> norm;  // a centered one has a bias
    std::optional<op::Activation> activation;
    bool residual = false;
    Activations activations = Activations::even;
    Symbol symbol = Symbol::tokens;
};

// Uniform values lose 0.4% in 8 bits, whatever the block size, which leaves room for a gate to amplify the loss.
std::vector<float> activations(const Product& product, int64_t tokens, Random& random) {
    std::vector<float> x = random.uniform(tokens * product.width, -1.7f, 1.7f);
    for (int64_t t = 0; t < tokens; t++) {
        const std::span row = std::span(x).subspan(t * product.width, product.width);
        // Models have both: a channel that is always large, and a massive value in some tokens.
        if (product.activations == Activations::outliers) row[random.below(product.width)] = t % 3 == 1 ? -2e4f : 8;
        if (product.activations == Activations::extremes)
            for (float& value : row) value *= (t + tokens) % 2 ? 1e6f : 1e-6f;
        if (product.norm)
            for (float& value : row) value = (value + 0.2f) * (1 + t % 5);
    }
    return x;
}

// A lone product may cancel to nearly nothing, and then has no meaningful relative error. This prevents that.
void align_with_first_row(std::vector<float>& x, Format format, const SharedBytes& weight, int64_t width) {
    std::vector<float> row(width);
    decode(format, weight.bytes.data(), row);
    for (size_t at = 0; at < x.size(); at++)
        if (at % 4 != 0) x[at] = std::copysign(x[at], row[at % width]);
}

Problem product_problem(const Product& product, Random& random) {
    Problem problem = token_problem(product.tokens, 0);
    problem.bounds.outputs = product.tokens;
    Graph& graph = problem.graph;
    const int64_t width = product.width;
    const Value input = problem.step_input(f32, {product.symbol, width});
    Value x = input;
    if (product.norm) {
        const Value weight = problem.constant({width}, random.uniform(width, 0.8f, 1.2f));
        const Value bias = product.norm->centered ? problem.constant({width}, random.bell(width, 0.1f)) : Value{};
        x = graph.apply(*product.norm, {x, weight, bias});
    }
    std::vector<Value> results;
    std::vector<SharedBytes> matrices;
    for (const auto& [format, rows, bias] : product.weights) {
        matrices.push_back(random.stored(format, rows * width, 1 / std::sqrt(static_cast<float>(width))));
        const Value result = graph.matmul(x, problem.constant(format, {rows, width}, matrices.back(), Use::matrix));
        results.push_back(bias ? graph.add(result, problem.constant({rows}, random.bell(rows, 0.5f))) : result);
        problem.tolerance = std::max(problem.tolerance, tolerance_for(format));
    }
    if (product.activation) results = {graph.apply(*product.activation, results)};
    const Value residual = product.residual ? problem.step_input(f32, results[0].type.shape) : Value{};
    if (residual) results = {graph.add(residual, results[0])};
    for (const Value& result : results) graph.add_output(result);

    const Weight& first = product.weights[0];
    for (const int32_t count : counts_up_to(product.tokens)) {
        // The symbol that the graph does not use has another count, to show a kernel that reads the wrong one.
        Counts counts = {static_cast<int32_t>(product.tokens), 1, 0};
        counts[static_cast<int>(product.symbol)] = count;
        problem.add_launch(counts);
        std::vector<float> values = activations(product, count, random);
        if (first.rows < 16) align_with_first_row(values, first.format, matrices[0], width);
        problem.feed(input, std::move(values));
        if (residual) problem.feed(residual, random.bell(count * first.rows, 0.5f));
    }
    return problem;
}

void add_product(SweepBuilder& sweep, SweepSize size, std::string_view kind, const Product& product) {
    std::string formats, rows;
    for (const Weight& weight : product.weights) {
        formats += fmt::format("{}{}", formats.empty() ? "" : "+", info(weight.format).name);
        rows += fmt::format("{}{}", rows.empty() ? "" : "+", weight.rows);
    }
    sweep.add(size, fmt::format("matmul/{}/{}/{}x{}/t{}", kind, formats, rows, product.width, product.tokens),
              [product](Random& random) { return product_problem(product, random); });
}

int64_t whole_blocks(Format format, int64_t width) { return round_up(width, info(format).block_elements); }

// Kernels change at these counts. The formats that most files use meet them all, and the others take turns.
void add_thresholds(SweepBuilder& sweep, Format format, size_t turn) {
    constexpr int64_t thresholds[] = {1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 600};
    constexpr int64_t row_counts[] = {64, 17, 200, 136, 255, 384, 48};
    const int64_t widths[] = {576, 96, 896, 32, 1024, is_quantized(format) ? 1312 : 100};
    const bool common = format == q4_k || format == q6_k || format == q8_0 || format == q4_0 || format == f16;
    for (const int64_t tokens : thresholds) {
        turn++;
        if (!common && tokens > 1 && turn % 2 != 0) continue;
        const Weight weight = {format, row_counts[turn % std::size(row_counts)]};
        const int64_t width = whole_blocks(format, widths[(turn + turn / 6) % std::size(widths)]);
        add_product(sweep, tokens <= 129 && (common || turn % 4 == 0) ? quick : full, "plain",
                    {tokens, width, {weight}});
    }
}

void add_plain_products(SweepBuilder& sweep) {
    size_t turn = 0;
    for (const Format format : thoroughly_swept_formats) {
        const int64_t narrow = whole_blocks(format, is_quantized(format) ? 96 : 100);
        add_product(sweep, small, "tiny", {1, narrow, {{format, 19}}});
        add_product(sweep, small, "tiny", {turn % 2 ? 3 : 10, narrow, {{format, 19}}});
        add_thresholds(sweep, format, turn);
        add_product(sweep, quick, "one_row", {turn % 2 ? 1 : 40, whole_blocks(format, 576), {{format, 1}}});
        turn++;
    }
    for (const Format format : {f16, bf16, q8_0, q4_k, q6_k}) {
        for (const int64_t tokens : {1, 6, 70})
            add_product(
                sweep, tokens == 6 ? full : quick, "extremes",
                {.tokens = tokens, .width = 512, .weights = {{format, 72}}, .activations = Activations::extremes});
        add_product(sweep, quick, "outliers",
                    {.tokens = format == q4_k || format == f16 ? 40 : 4,
                     .width = 4096,
                     .weights = {{format, 96}},
                     .activations = Activations::outliers});
    }
    for (const int64_t tokens : {1, 6}) add_product(sweep, quick, "plain", {tokens, 4100, {{f32, 15}}});
    add_product(sweep, full, "real", {1, 16384, {{f32, 24}}});
    add_product(sweep, small, "logits", {.tokens = 3, .width = 64, .weights = {{q8_0, 21}}, .symbol = Symbol::outputs});
    add_product(sweep, quick, "logits",
                {.tokens = 1, .width = 256, .weights = {{q6_k, 50257}}, .symbol = Symbol::outputs});
    add_product(sweep, full, "logits",
                {.tokens = 20, .width = 96, .weights = {{f16, 50257}}, .symbol = Symbol::outputs});
    add_product(sweep, full, "logits",
                {.tokens = 70, .width = 64, .weights = {{q8_0, 151937}}, .symbol = Symbol::outputs});
    for (const int64_t tokens : {1, 8, 130}) {
        add_product(sweep, full, "real", {tokens, 4096, {{q4_k, 4096}}});
        add_product(sweep, full, "real", {tokens, 14336, {{q6_k, 1024}}});
    }
    for (const Format format : {f16, q4_0, q8_0, q5_k}) add_product(sweep, full, "real", {1, 4096, {{format, 4096}}});
    add_product(sweep, full, "real", {32, 14336, {{q4_k, 1024}}});
    add_product(sweep, full, "real", {512, 2048, {{q4_k, 1024}}});
}

void add_fused_products(SweepBuilder& sweep, SweepSize size, int64_t tokens) {
    constexpr op::Norm rms = {1e-5f}, layer = {1e-5f, true};
    constexpr op::Activation silu = {op::Activation::silu}, gelu = {op::Activation::gelu};
    // K formats need whole blocks of 256; the others get widths that are not.
    const int64_t wide = size == small ? 256 : 768, odd = size == small ? 96 : 576, rows = size == small ? 20 : 200;
    const auto add = [&](std::string_view kind, const Product& product) { add_product(sweep, size, kind, product); };
    add("bias", {tokens, odd, {{q8_0, rows + 1, true}}});
    add("residual", {.tokens = tokens, .width = wide, .weights = {{q6_k, rows}}, .residual = true});
    add("bias_residual", {.tokens = tokens, .width = odd, .weights = {{f16, rows - 3, true}}, .residual = true});
    add("rms", {tokens, wide, {{q6_k, rows + 3}}, rms});
    add("siblings", {tokens, odd, {{q5_0, rows - 1}, {bf16, 17, true}}});
    add("rms_qkv", {tokens, wide, {{q4_k, 2 * rows}, {q4_k, 32}, {q6_k, 32}}, rms});
    add("rms_qkv_bias", {tokens, odd, {{q4_0, rows, true}, {q8_0, 17, true}, {f16, 24, true}}, rms});
    add("rms_silu_gated", {tokens, wide, {{q4_k, 3 * rows}, {q4_k, 3 * rows}}, rms, silu});
    add("gelu_gated_bias", {tokens, odd, {{q8_0, 3 * rows + 1, true}, {q5_1, 3 * rows + 1, true}}, {}, gelu});
    add("clamped_bias",
        {tokens, odd, {{f16, 3 * rows, true}, {f16, 3 * rows, true}}, {}, {{op::Activation::swiglu_oai, 1, 1.702f}}});
    add("layer_gelu_bias", {tokens, odd + 4, {{f32, 3 * rows, true}}, layer, gelu});
    add("everything", {tokens, wide, {{q5_k, 3 * rows, true}, {q4_0, 3 * rows}}, layer, silu, true});
}

void add_head_product(SweepBuilder& sweep, SweepSize size, Format format, int64_t tokens, int64_t heads, int64_t rows,
                      int64_t width) {
    const std::string name = fmt::format("head_matmul/{}/{}x{}x{}/t{}", info(format).name, heads, rows, width, tokens);
    sweep.add(size, name, [=](Random& random) {
        Problem problem = token_problem(tokens, tolerance_for(format));
        const Value x = problem.step_input(f32, {Symbol::tokens, heads, width});
        const Value weight =
            problem.constant(format, {heads, rows, width}, random.stored(format, heads * rows * width, 1), Use::heads);
        problem.graph.add_output(problem.graph.apply(op::HeadMatMul{}, {x, weight}));
        for (const int32_t count : counts_up_to(tokens)) {
            problem.add_launch({count});
            problem.feed(x, random.uniform(count * heads * width, -1.7f, 1.7f));
        }
        return problem;
    });
}

void add_head_products(SweepBuilder& sweep) {
    add_head_product(sweep, small, f16, 3, 3, 19, 20);
    add_head_product(sweep, small, q8_0, 17, 2, 32, 32);
    for (const Format format : thoroughly_swept_formats)
        add_head_product(sweep, quick, format, 29, 3, 64, whole_blocks(format, 72));
    for (const int64_t tokens : {1, 70}) {
        add_head_product(sweep, full, q5_0, tokens, 16, 512, 128);
        add_head_product(sweep, full, q4_k, tokens, 16, 128, 512);
    }
}

void add_gather(SweepBuilder& sweep, SweepSize size, Format format, Use use, int64_t tokens, int64_t rows,
                int64_t width) {
    const std::string name = fmt::format("gather/{}/{}/{}x{}/t{}", use == Use::matrix ? "matrix" : "table",
                                         info(format).name, rows, width, tokens);
    sweep.add(size, name, [=](Random& random) {
        Problem problem = token_problem(tokens, f32_tolerance);
        const Value table = problem.constant(format, {rows, width}, random.stored(format, rows * width, 1), use);
        const Value indices = problem.step_input(i32, {Symbol::tokens});
        problem.graph.add_output(problem.graph.gather(table, indices));
        for (const int32_t count : counts_up_to(tokens)) {
            std::vector<int32_t> chosen = random.indices(count, rows);
            if (count > 0) chosen.front() = static_cast<int32_t>(rows) - 1;
            if (count > 1) chosen.back() = 0;
            problem.add_launch({count});
            problem.feed(indices, std::move(chosen));
        }
        return problem;
    });
}

void add_brief_cases(SweepBuilder& sweep) {
    for (const Format format : briefly_swept_formats()) {
        add_gather(sweep, small, format, Use::matrix, 3, 37, whole_blocks(format, 288));
        add_product(sweep, small, "tiny", {1, whole_blocks(format, 96), {{format, 19}}});
        add_product(sweep, quick, "plain", {7, whole_blocks(format, 576), {{format, 136}}});
        add_product(sweep, quick, "plain", {67, whole_blocks(format, 288), {{format, 72}}});
    }
    for (const Format format : {q3_k, iq2_xs, nvfp4}) add_head_product(sweep, quick, format, 29, 3, 64, 256);
    constexpr op::Norm rms = {1e-5f};
    for (const int64_t tokens : {1, 40}) {
        add_product(sweep, quick, "rms_qkv", {tokens, 512, {{iq2_xxs, 128}, {q2_k, 32}, {q4_k, 32}}, rms});
        add_product(sweep, quick, "rms_silu_gated",
                    {tokens, 512, {{iq3_s, 300}, {iq3_s, 300}}, rms, op::Activation{op::Activation::silu}});
    }
}

}  // namespace

std::vector<Format> briefly_swept_formats() {
    std::vector<Format> formats;
    for (const FormatInfo& format : all_formats())
        if (can_decode(format.format) && std::ranges::count(thoroughly_swept_formats, format.format) == 0)
            formats.push_back(format.format);
    return formats;
}

void add_matrix_cases(SweepBuilder& sweep) {
    for (const Format format : thoroughly_swept_formats) {
        add_gather(sweep, small, format, Use::table, 3, 11, whole_blocks(format, is_quantized(format) ? 96 : 100));
        add_gather(sweep, small, format, Use::matrix, 9, 37, whole_blocks(format, 288));
    }
    add_gather(sweep, full, q6_k, Use::matrix, 257, 50257, 768);
    add_gather(sweep, quick, q4_k, Use::matrix, 65, 1024, 2048);
    add_plain_products(sweep);
    add_head_products(sweep);
    add_brief_cases(sweep);
    add_fused_products(sweep, small, 2);
    for (const int64_t tokens : {1, 40}) add_fused_products(sweep, quick, tokens);
    for (const int64_t tokens : {7, 150}) add_fused_products(sweep, full, tokens);
    add_product(sweep, full, "real_qkv", {1, 4096, {{q4_k, 4096}, {q4_k, 1024}, {q6_k, 1024}}, op::Norm{1e-5f}});
    add_product(sweep, full, "real_gated",
                {1, 4096, {{q4_k, 14336}, {q4_k, 14336}}, op::Norm{1e-5f}, op::Activation{op::Activation::silu}});
    add_product(sweep, full, "real_residual",
                {.tokens = 1, .width = 14336, .weights = {{q6_k, 4096}}, .residual = true});
}

}  // namespace skiff::checks
