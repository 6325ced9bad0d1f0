#include "text/jinja/statements.h"

#include "text/jinja/builtins.h"
#include "text/jinja/expressions.h"
#include "text/jinja/loop.h"
#include "text/jinja/printing.h"

namespace skiff::jinja {
namespace {

enum class Flow { onward, break_loop, continue_loop };

Flow execute(const Body& body, Scope& scope, Text& out);

// A macro, or the body of a call block.
class Macro : public Object {
public:
    Macro(const Statement& definition, Scope& scope) : definition_(definition), scope_(scope.shared_from_this()) {}

    std::string_view type_name() const override { return "macro"; }
    bool callable() const override { return true; }

    Value call(const Arguments& arguments) override {
        const Nesting nesting;
        const std::shared_ptr<Scope> scope = scope_->inner();
        bind(arguments, *scope);
        return render_body(definition_.body, *scope);
    }

private:
    std::string_view name() const {
        return definition_.targets.empty() ? "caller" : definition_.targets[0].value.bytes();
    }

    void bind(const Arguments& arguments, Scope& scope) const {
        std::vector<std::string_view> names;
        names.reserve(definition_.parameters.size());
        for (const Parameter& parameter : definition_.parameters) names.emplace_back(parameter.name);
        Call call = match_arguments(names, arguments);
        Entries keywords;
        for (const auto& [key, value] : call.rest.named) {
            if (key.bytes() == "caller") {
                scope.set("caller", value);
            } else if (definition_.takes_kwargs) {
                keywords.emplace_back(key, value);
            } else {
                reject("the macro '{}' has no parameter '{}'", name(), key.bytes());
            }
        }
        if (definition_.takes_kwargs) scope.set("kwargs", Value::dict(std::move(keywords)));
        if (definition_.takes_varargs) {
            scope.set("varargs", Value::tuple(call.rest.positional));
        } else if (!call.rest.positional.empty()) {
            reject("too many arguments for the macro '{}'", name());
        }
        for (size_t i = 0; i < call.parameters.size(); ++i) {
            const Parameter& parameter = definition_.parameters[i];
            if (call.parameters[i]) {
                scope.set(parameter.name, *call.parameters[i]);
            } else if (parameter.fallback) {
                scope.set(parameter.name, evaluate(*parameter.fallback, scope));
            } else {
                scope.set(parameter.name, Value::undefined(Value::literal(parameter.name)));
            }
        }
    }

    const Statement& definition_;
    std::shared_ptr<Scope> scope_;
};

void assign(const Expression& target, const Value& value, Scope& scope) {
    if (target.form == Form::variable) return scope.set(target.value.bytes(), value);
    if (target.form == Form::attribute) {
        const Value owner = evaluate(target.operands[0], scope);
        if (!owner.is(Kind::object)) owner.reject_as_not("a namespace");
        return owner.as_object().set_attribute(target.value, value);
    }
    const size_t count = target.operands.size();
    const Items items = value.iterate(count + 1);
    if (items.size() != count)
        reject("too {} values to unpack into {} names", items.size() < count ? "few" : "many", count);
    for (size_t i = 0; i < count; ++i) assign(target.operands[i], items[i], scope);
}

Flow execute_if(const Statement& statement, Scope& scope, Text& out) {
    for (const Branch& branch : statement.branches) {
        if (evaluate(branch.condition, scope).truthy()) return execute(branch.body, scope, out);
    }
    return execute(statement.otherwise, scope, out);
}

Flow execute_for(const Statement& statement, const Value& iterable, int depth, Scope& scope, Text& out) {
    const auto scope_for = [&](const Value& item) {
        std::shared_ptr<Scope> inner = scope.inner();
        assign(statement.targets[0], item, *inner);
        return inner;
    };
    Loop::Source source{iterable.is_indexable() ? iterable : Value::list(iterable.iterate())};
    if (statement.loop_filter) {
        source.filter = [&](const Value& item) { return evaluate(*statement.loop_filter, *scope_for(item)).truthy(); };
    }
    if (statement.recursive) {
        source.recurse = [&](const Value& items) {
            const Nesting nesting;
            Text text;
            execute_for(statement, items, depth + 1, scope, text);
            return Value(std::move(text));
        };
    }
    const Value loop_value = Value::object(std::make_unique<Loop>(std::move(source), depth));
    auto& loop = static_cast<Loop&>(loop_value.as_object());
    bool completed_a_pass = false;  // Jinja runs `else` also when break or continue cut every pass short
    while (const std::optional<Value> item = loop.next()) {
        const std::shared_ptr<Scope> inner = scope_for(*item);
        inner->set("loop", loop_value);
        const Flow flow = execute(statement.body, *inner, out);
        if (flow == Flow::break_loop) break;
        completed_a_pass = completed_a_pass || flow == Flow::onward;
    }
    loop.finish();
    return completed_a_pass ? Flow::onward : execute(statement.otherwise, *scope.inner(), out);
}

// A set or filter block: renders the body aside, passes it through the filters, and assigns or prints the result.
Flow execute_captured(const Statement& statement, Scope& scope, Text& out) {
    const std::shared_ptr<Scope> inner = scope.inner();
    Text captured;
    if (const Flow flow = execute(statement.body, *inner, captured); flow != Flow::onward) return flow;
    inner->set(block_variable, std::move(captured));
    const Value result = evaluate(statement.values[0], *inner);
    if (statement.tag == Tag::set) {
        assign(statement.targets[0], result, scope);
    } else {
        print(result, out);
    }
    return Flow::onward;
}

Flow execute_with(const Statement& statement, Scope& scope, Text& out) {
    const std::shared_ptr<Scope> inner = scope.inner();
    for (size_t i = 0; i < statement.targets.size(); ++i) {
        assign(statement.targets[i], evaluate(statement.values[i], scope), *inner);
    }
    return execute(statement.body, *inner, out);
}

Value make_macro(const Statement& definition, Scope& scope) {
    return Value::object(std::make_unique<Macro>(definition, scope));
}

void execute_call_block(const Statement& statement, Scope& scope, Text& out) {
    Arguments arguments;
    arguments.named.emplace_back(Value::literal("caller"), make_macro(statement, scope));
    print(evaluate_call(statement.values[0], scope, std::move(arguments)), out);
}

Flow execute(const Statement& statement, Scope& scope, Text& out) try {
    const Nesting nesting;
    switch (statement.tag) {
        case Tag::output: print(evaluate(statement.values[0], scope), out); break;
        case Tag::if_chain: return execute_if(statement, scope, out);
        case Tag::for_loop: return execute_for(statement, evaluate(statement.values[0], scope), 0, scope, out);
        case Tag::set:
            if (statement.captures_body) return execute_captured(statement, scope, out);
            assign(statement.targets[0], evaluate(statement.values[0], scope), scope);
            break;
        case Tag::filter: return execute_captured(statement, scope, out);
        case Tag::with:
        case Tag::generation: return execute_with(statement, scope, out);
        case Tag::macro: assign(statement.targets[0], make_macro(statement, scope), scope); break;
        case Tag::call: execute_call_block(statement, scope, out); break;
        case Tag::break_loop: return Flow::break_loop;
        case Tag::continue_loop: return Flow::continue_loop;
    }
    return Flow::onward;
} catch (TemplateError& error) {
    if (error.line == 0) error.line = statement.line;
    throw;
}

Flow execute(const Body& body, Scope& scope, Text& out) {
    for (const Statement& statement : body) {
        if (const Flow flow = execute(statement, scope, out); flow != Flow::onward) return flow;
    }
    return Flow::onward;
}

}  // namespace

Text render_body(const Body& body, Scope& scope) {
    Text out;
    execute(body, scope, out);
    return out;
}

}  // namespace skiff::jinja
