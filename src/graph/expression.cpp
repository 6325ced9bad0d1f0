#include "graph/expression.h"

#include <algorithm>

namespace skiff {
namespace {

using Function = Expression::Function;

// By argument `index` of `result`, which is the function of `in`. Nothing stands for zero.
std::optional<Expression> slope_of(Function function, std::span<const Expression> in, const Expression& result,
                                   size_t index) {
    switch (function) {
        case Function::exp: return result;
        case Function::log: return 1 / in[0];
        case Function::sqrt: return 0.5f / result;
        case Function::tanh: return 1 - result * result;
        case Function::sigmoid: return result * (1 - result);
        case Function::softplus: return sigmoid(in[0]);
        case Function::abs: return sign(in[0]);
        case Function::sin: return cos(in[0]);
        case Function::cos: return 0 - sin(in[0]);
        case Function::add: return Expression(1);
        case Function::subtract: return Expression(index == 0 ? 1 : -1);
        case Function::multiply: return in[1 - index];
        case Function::divide: return index == 0 ? 1 / in[1] : 0 - result / in[1];
        // Equal arguments share it.
        case Function::min: return 0.5f * (less(in[index], in[1 - index]) + less_equal(in[index], in[1 - index]));
        case Function::max: return 0.5f * (less(in[1 - index], in[index]) + less_equal(in[1 - index], in[index]));
        default: return std::nullopt;
    }
}

std::optional<Expression> chain(Function function, std::span<const Expression> in,
                                std::span<const std::optional<Expression>> slopes, const Expression& result) {
    // Not as a product, so that nothing comes through from the side that was not chosen.
    if (function == Function::where)
        return slopes[1] || slopes[2] ? std::optional(where(in[0], slopes[1].value_or(0), slopes[2].value_or(0)))
                                      : std::nullopt;
    std::optional<Expression> total;
    for (size_t i = 0; i < in.size(); i++) {
        const std::optional<Expression> outer = slopes[i] ? slope_of(function, in, result, i) : std::nullopt;
        if (!outer) continue;
        const Expression term = *outer == 1 ? *slopes[i] : *slopes[i] == 1 ? *outer : *outer * *slopes[i];
        total = total ? *total + term : term;
    }
    return total;
}

}  // namespace

Expression Expression::call(Function function, std::span<const Expression> arguments) {
    std::vector<Term> terms;
    for (const Expression& argument : arguments)
        terms.insert(terms.end(), argument.terms_.begin(), argument.terms_.end());
    return Expression(std::move(terms), {function});
}

std::optional<Expression> Expression::derivative(int operand) const {
    std::vector<Expression> values;
    std::vector<std::optional<Expression>> slopes;
    for (const Term& term : terms_) {
        const int count = term.arguments();
        const auto in = std::span(values).last(count);
        Expression value = count == 0 ? Expression({}, term) : call(term.function, in);
        std::optional<Expression> slope = chain(term.function, in, std::span(slopes).last(count), value);
        if (term.function == Function::operand && term.operand == operand) slope = 1;
        values.erase(values.end() - count, values.end());
        slopes.resize(values.size());
        values.push_back(std::move(value));
        slopes.push_back(std::move(slope));
    }
    return slopes[0];
}

Expression::Expression(std::vector<Term> arguments, Term last) : terms_(std::move(arguments)) {
    terms_.push_back(last);
}

Expression Expression::with(const Expression& right, Function function) const {
    std::vector<Term> arguments = terms_;
    arguments.insert(arguments.end(), right.terms_.begin(), right.terms_.end());
    return Expression(std::move(arguments), {function});
}

Expression Expression::substitute(const std::vector<Expression>& operands) const {
    Expression result = *this;
    result.terms_.clear();
    for (const Term& term : terms_) {
        if (term.function == Function::operand)
            result.terms_.insert(result.terms_.end(), operands[term.operand].terms_.begin(),
                                 operands[term.operand].terms_.end());
        else
            result.terms_.push_back(term);
    }
    return result;
}

int Expression::operand_count() const {
    int count = 0;
    for (const Term& term : terms_)
        if (term.function == Function::operand) count = std::max(count, term.operand + 1);
    return count;
}

}  // namespace skiff
