#pragma once

#include "text/jinja/scope.h"
#include "text/jinja/syntax.h"

namespace skiff::jinja {

Value evaluate(const Expression& expression, Scope& scope);

// `arguments` may already hold some, such as a call block's `caller`.
Value evaluate_call(const Expression& call, Scope& scope, Arguments arguments = {});

}  // namespace skiff::jinja
