#include "text/jinja/expressions.h"

#include "text/jinja/builtins.h"

namespace skiff::jinja {
namespace {

Value evaluate_variable(const Expression& variable, Scope& scope) {
    if (const Value* value = scope.find(variable.value.bytes())) return *value;
    if (const Builtin* global = find_global(variable.value.bytes())) return bind_builtin(*global, {});
    return Value::undefined(variable.value);
}

Items evaluate_operands(const Expression& expression, Scope& scope) {
    const Allocation pending(expression.operands.size() * sizeof(Value));
    Items values;
    values.reserve(expression.operands.size());
    for (const Expression& operand : expression.operands) values.push_back(evaluate(operand, scope));
    return values;
}

Value evaluate_dict(const Expression& dict, Scope& scope) {
    const Items values = evaluate_operands(dict, scope);
    Entries entries;
    for (size_t i = 0; i < values.size(); i += 2) set_entry(entries, values[i], values[i + 1]);
    return Value::dict(std::move(entries));
}

Arguments evaluate_arguments(const Expression& call, Scope& scope, Arguments arguments = {}) {
    for (const Expression& argument : std::span(call.operands).subspan(1)) {
        const Value value = evaluate(argument, scope);
        if (argument.form == Form::keyword) {
            set_entry(arguments.named, argument.value, value);
        } else if (argument.form == Form::spread_named) {
            for (const auto& entry : value.entries()) set_entry(arguments.named, entry.first, entry.second);
        } else if (argument.form == Form::spread) {
            for (const Value& item : value.iterate()) arguments.positional.push_back(item);
        } else {
            arguments.positional.push_back(value);
        }
        arguments.allocation = Allocation((arguments.positional.size() + 2 * arguments.named.size()) * sizeof(Value));
    }
    return arguments;
}

Value evaluate_filter_or_test(const Expression& expression, Scope& scope) {
    const Value subject = evaluate(expression.operands[0], scope);
    const Arguments arguments = evaluate_arguments(expression, scope);
    const std::string_view name = expression.value.bytes();
    if (expression.form == Form::filter) return apply_filter(name, subject, arguments);
    return Value::boolean(apply_test(name, subject, arguments));
}

Value evaluate_comparison(const Expression& chain, Scope& scope) {
    Value left = evaluate(chain.operands[0], scope);
    for (size_t i = 0; i < chain.operators.size(); ++i) {
        Value right = evaluate(chain.operands[i + 1], scope);
        if (!apply_operator(chain.operators[i], left, right).truthy()) return Value::boolean(false);
        left = std::move(right);
    }
    return Value::boolean(true);
}

// The forms that need the value of their first operand before anything else.
Value evaluate_with_first(const Expression& expression, const Value& first, Scope& scope) {
    const auto operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
    switch (expression.form) {
        case Form::attribute: return get_attribute(first, expression.value);
        case Form::item: return get_item(first, operand(1));
        case Form::slice: return get_slice(first, operand(1), operand(2), operand(3));
        case Form::negative: return negate(first);
        case Form::positive: return apply_operator(Operator::add, Value::integer(0), first);
        case Form::logical_not: return Value::boolean(!first.truthy());
        case Form::logical_and: return first.truthy() ? operand(1) : first;
        case Form::logical_or: return first.truthy() ? first : operand(1);
        case Form::conditional: return operand(first.truthy() ? 1 : 2);
        case Form::binary: return apply_operator(expression.operators[0], first, operand(1));
        default: return first;  // a keyword or spread argument
    }
}

}  // namespace

Value evaluate_call(const Expression& call, Scope& scope, Arguments arguments) {
    // Builtins are called directly, since a function Object would last until the rendering ends.
    const Expression& callee = call.operands[0];
    const Builtin* builtin = nullptr;
    Value owner;
    if (callee.form == Form::attribute) {
        owner = evaluate(callee.operands[0], scope);
        builtin = find_method(owner, callee.value.bytes());
    } else if (callee.form == Form::variable && !scope.find(callee.value.bytes())) {
        builtin = find_global(callee.value.bytes());
    }
    if (builtin) return builtin->invoke(owner, evaluate_arguments(call, scope, std::move(arguments)));

    const Value function =
        callee.form == Form::attribute ? get_attribute(owner, callee.value) : evaluate(callee, scope);
    if (callee.form == Form::attribute && !function.is_defined()) {
        const std::string_view name = callee.value.bytes();
        if (is_mutating_method(owner, name))
            reject("'{}' would change a {}, which is immutable", name, owner.type_name());
        reject("{} has no method '{}'", owner.type_name(), name);
    }
    return function.as_object().call(evaluate_arguments(call, scope, std::move(arguments)));
}

Value evaluate(const Expression& expression, Scope& scope) try {
    const Nesting nesting;
    switch (expression.form) {
        case Form::constant: return expression.value;
        case Form::variable: return evaluate_variable(expression, scope);
        case Form::list: return Value::list(evaluate_operands(expression, scope));
        case Form::tuple: return Value::tuple(evaluate_operands(expression, scope));
        case Form::dict: return evaluate_dict(expression, scope);
        case Form::call: return evaluate_call(expression, scope);
        case Form::filter:
        case Form::test: return evaluate_filter_or_test(expression, scope);
        case Form::comparison: return evaluate_comparison(expression, scope);
        default: return evaluate_with_first(expression, evaluate(expression.operands[0], scope), scope);
    }
} catch (TemplateError& error) {
    if (error.line == 0) error.line = expression.line;
    throw;
}

}  // namespace skiff::jinja
