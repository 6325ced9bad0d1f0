#include "graph/expression.h"

#include <algorithm>

namespace skiff {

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
