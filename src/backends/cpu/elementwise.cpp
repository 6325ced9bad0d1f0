// Interprets an expression on a chunk of a row at a time, so that each term is a tight loop.
#include "backends/cpu/elementwise.h"

#include <cmath>

#include "backends/cpu/call.h"

namespace skiff::cpu {
namespace {

using Function = Expression::Function;

constexpr int64_t chunk_elements = 512;
using Chunk = float[chunk_elements];

int64_t stack_depth(const Expression& expression) {
    int64_t depth = 0, deepest = 0;
    for (const Expression::Term& term : expression.terms()) deepest = std::max(deepest, depth += 1 - term.arguments());
    return deepest;
}

// Reads the operand's elements for the output's `row`, from `column` on.
void load_operand(const Call& call, int operand, int64_t row, int64_t column, int64_t count, float* values) {
    const Shape &own = call.input_type(operand).shape, &full = call.output_type().shape;
    int64_t offset = 0, stride = call.size(own.back());
    for (size_t back = 2; back <= own.size(); back++) {
        const int64_t own_size = call.size(own[own.size() - back]), full_size = call.size(full[full.size() - back]);
        if (own_size > 1) offset += row % full_size * stride;
        row /= full_size;
        stride *= own_size;
    }
    const float* source = call.input(operand) + offset;
    if (own.back() == Dim(1))
        std::fill_n(values, count, *source);
    else
        std::copy_n(source + column, count, values);
}

// Leaves the result in stack[0].
void evaluate(const Call& call, int64_t row, int64_t column, int64_t count, Chunk* stack) {
    int64_t depth = 0;
    const auto unary = [&](auto function) {
        float* top = stack[depth - 1];
        for (int64_t i = 0; i < count; i++) top[i] = function(top[i]);
    };
    const auto binary = [&](auto function) {
        depth--;
        float *left = stack[depth - 1], *right = stack[depth];
        for (int64_t i = 0; i < count; i++) left[i] = function(left[i], right[i]);
    };
    for (const Expression::Term& term : call.op<op::Elementwise>().expression.terms()) {
        switch (term.function) {
            case Function::operand: load_operand(call, term.operand, row, column, count, stack[depth++]); break;
            case Function::constant: std::fill_n(stack[depth++], count, term.constant); break;
            case Function::add: binary(std::plus()); break;
            case Function::subtract: binary(std::minus()); break;
            case Function::multiply: binary(std::multiplies()); break;
            case Function::divide: binary(std::divides()); break;
            case Function::exp: unary([](float x) { return std::exp(x); }); break;
            case Function::sqrt: unary([](float x) { return std::sqrt(x); }); break;
            case Function::log: unary([](float x) { return std::log(x); }); break;
            case Function::tanh: unary([](float x) { return std::tanh(x); }); break;
            case Function::sigmoid: unary([](float x) { return 1 / (1 + std::exp(-x)); }); break;
            case Function::softplus: unary([](float x) { return x > 20 ? x : std::log1p(std::exp(x)); }); break;
            case Function::abs: unary([](float x) { return std::abs(x); }); break;
            case Function::sign: unary([](float x) { return static_cast<float>((x > 0) - (x < 0)); }); break;
            case Function::sin: unary([](float x) { return std::sin(x); }); break;
            case Function::cos: unary([](float x) { return std::cos(x); }); break;
            case Function::floor: unary([](float x) { return std::floor(x); }); break;
            case Function::detach: break;
            case Function::less: binary(std::less()); break;
            case Function::less_equal: binary(std::less_equal()); break;
            case Function::equal: binary(std::equal_to()); break;
            case Function::where:
                depth -= 2;
                for (int64_t i = 0; i < count; i++)
                    stack[depth - 1][i] = stack[depth - 1][i] != 0 ? stack[depth][i] : stack[depth + 1][i];
                break;
            case Function::min: binary([](float a, float b) { return b < a || std::isnan(a) ? b : a; }); break;
            case Function::max: binary([](float a, float b) { return b > a || std::isnan(a) ? b : a; }); break;
        }
    }
}

}  // namespace

Kernel elementwise_kernel(const Node& node, int threads) {
    const int64_t depth = stack_depth(node.as<op::Elementwise>()->expression);
    const auto run = [depth](const Call& call) {
        const int64_t width = call.size(call.output_type().shape.back());
        call.for_rows(call.rows(call.output_type()), width, [&](int64_t row, int thread) {
            Chunk* stack = call.scratch<Chunk>() + thread * depth;
            for (int64_t column = 0; column < width; column += chunk_elements) {
                const int64_t count = std::min(chunk_elements, width - column);
                evaluate(call, row, column, count, stack);
                std::copy_n(stack[0], count, call.output() + row * width + column);
            }
        });
    };
    return make_kernel("elementwise", run, threads * depth * sizeof(Chunk));
}

}  // namespace skiff::cpu
