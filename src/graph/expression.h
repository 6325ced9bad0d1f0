// The scalar f32 formula of an elementwise op.
#pragma once

#include <optional>
#include <span>
#include <vector>

namespace skiff {

class Expression {
public:
    // In order of their number of arguments.
    enum class Function {
        operand,
        constant,
        exp,
        log,
        sqrt,
        tanh,
        sigmoid,
        softplus,
        abs,
        sign,
        sin,
        cos,
        floor,
        detach,
        add,
        subtract,
        multiply,
        divide,
        min,
        max,
        less,
        less_equal,
        equal,
        where
    };

    struct Term {
        Function function;
        int operand = 0;
        float constant = 0;
        int arguments() const {
            return (function >= Function::exp) + (function >= Function::add) + (function >= Function::where);
        }
        bool operator==(const Term&) const = default;
    };

    Expression(float constant) : terms_{{Function::constant, 0, constant}} {}
    static Expression operand(int index) { return Expression({}, {Function::operand, index}); }
    static Expression call(Function function, std::span<const Expression> arguments);

    // In postfix order: each term pops its arguments from a stack and pushes its result.
    const std::vector<Term>& terms() const { return terms_; }
    int operand_count() const;
    // With operands[i] in place of operand i.
    Expression substitute(const std::vector<Expression>& operands) const;
    // By that operand. Nothing stands for zero.
    std::optional<Expression> derivative(int operand) const;
    bool operator==(const Expression&) const = default;

    friend Expression operator+(const Expression& a, const Expression& b) { return a.with(b, Function::add); }
    friend Expression operator-(const Expression& a, const Expression& b) { return a.with(b, Function::subtract); }
    friend Expression operator*(const Expression& a, const Expression& b) { return a.with(b, Function::multiply); }
    friend Expression operator/(const Expression& a, const Expression& b) { return a.with(b, Function::divide); }
    friend Expression exp(const Expression& a) { return Expression(a.terms_, {Function::exp}); }
    friend Expression sqrt(const Expression& a) { return Expression(a.terms_, {Function::sqrt}); }
    friend Expression log(const Expression& a) { return Expression(a.terms_, {Function::log}); }
    friend Expression tanh(const Expression& a) { return Expression(a.terms_, {Function::tanh}); }
    friend Expression sigmoid(const Expression& a) { return Expression(a.terms_, {Function::sigmoid}); }
    friend Expression softplus(const Expression& a) { return Expression(a.terms_, {Function::softplus}); }
    friend Expression abs(const Expression& a) { return Expression(a.terms_, {Function::abs}); }
    friend Expression sign(const Expression& a) { return Expression(a.terms_, {Function::sign}); }
    friend Expression sin(const Expression& a) { return Expression(a.terms_, {Function::sin}); }
    friend Expression cos(const Expression& a) { return Expression(a.terms_, {Function::cos}); }
    friend Expression floor(const Expression& a) { return Expression(a.terms_, {Function::floor}); }
    // The same value, with a derivative of zero.
    friend Expression detach(const Expression& a) { return Expression(a.terms_, {Function::detach}); }
    // Comparisons give 1 or 0.
    friend Expression less(const Expression& a, const Expression& b) { return a.with(b, Function::less); }
    friend Expression less_equal(const Expression& a, const Expression& b) { return a.with(b, Function::less_equal); }
    friend Expression equal(const Expression& a, const Expression& b) { return a.with(b, Function::equal); }
    friend Expression where(const Expression& condition, const Expression& a, const Expression& otherwise) {
        return call(Function::where, std::vector{condition, a, otherwise});
    }
    // Of a number and NaN, these give the number.
    friend Expression min(const Expression& a, const Expression& b) { return a.with(b, Function::min); }
    friend Expression max(const Expression& a, const Expression& b) { return a.with(b, Function::max); }

private:
    Expression(std::vector<Term> arguments, Term last);
    Expression with(const Expression& right, Function function) const;

    std::vector<Term> terms_;
};

}  // namespace skiff
