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

int Expression::operand_count() const {
    int count = 0;
    for (const Term& term : terms_)
        if (term.function == Function::operand) count = std::max(count, term.operand + 1);
    return count;
}

}  // namespace skiff
