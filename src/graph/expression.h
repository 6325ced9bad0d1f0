// The scalar f32 formula of an elementwise op.
#pragma once

#include <vector>

namespace skiff {

class Expression {
public:
    enum class Function { operand, constant, add, subtract, multiply, divide, exp, sqrt };

    struct Term {
        Function function;
        int operand = 0;
        float constant = 0;
        bool operator==(const Term&) const = default;
    };

    Expression(float constant) : terms_{{Function::constant, 0, constant}} {}
    static Expression operand(int index) { return Expression({}, {Function::operand, index}); }

    // In postfix order: each term pops its arguments from a stack and pushes its result.
    const std::vector<Term>& terms() const { return terms_; }
    int operand_count() const;
    bool operator==(const Expression&) const = default;

    friend Expression operator+(const Expression& a, const Expression& b) { return a.with(b, Function::add); }
    friend Expression operator-(const Expression& a, const Expression& b) { return a.with(b, Function::subtract); }
    friend Expression operator*(const Expression& a, const Expression& b) { return a.with(b, Function::multiply); }
    friend Expression operator/(const Expression& a, const Expression& b) { return a.with(b, Function::divide); }
    friend Expression exp(const Expression& a) { return Expression(a.terms_, {Function::exp}); }
    friend Expression sqrt(const Expression& a) { return Expression(a.terms_, {Function::sqrt}); }

private:
    Expression(std::vector<Term> arguments, Term last);
    Expression with(const Expression& right, Function function) const;

    std::vector<Term> terms_;
};

}  // namespace skiff
