#include "text/jinja/builtins.h"

#include <algorithm>

namespace skiff::jinja {
namespace {

class BoundBuiltin : public Object {
public:
    BoundBuiltin(const Builtin& builtin, Value self) : builtin_(builtin), self_(std::move(self)) {}

    std::string_view type_name() const override { return "function"; }
    bool callable() const override { return true; }
    Value call(const Arguments& arguments) override { return builtin_.invoke(self_, arguments); }

private:
    const Builtin& builtin_;
    Value self_;
};

}  // namespace

const Value& Call::operator[](size_t index) const {
    if (!parameters[index]) reject("argument {} of a call is missing", index + 1);
    return *parameters[index];
}

Call match_arguments(std::span<const std::string_view> names, const Arguments& arguments) {
    Sandbox::spend(arguments.positional.size() + (1 + arguments.named.size()) * (1 + names.size()));
    Call call;
    call.parameters.resize(names.size());
    for (size_t i = 0; i < arguments.positional.size(); ++i) {
        if (i < names.size()) {
            call.parameters[i] = arguments.positional[i];
        } else {
            call.rest.positional.push_back(arguments.positional[i]);
        }
    }
    for (const auto& [name, value] : arguments.named) {
        const auto index = static_cast<size_t>(std::find(names.begin(), names.end(), name.bytes()) - names.begin());
        if (index == names.size()) {
            call.rest.named.emplace_back(name, value);
        } else if (call.parameters[index]) {
            reject("the argument '{}' is given twice", name.bytes());
        } else {
            call.parameters[index] = value;
        }
    }
    return call;
}

Value Builtin::invoke(const Value& self, const Arguments& arguments) const {
    const Nesting nesting;  // map and select call further builtins
    std::vector<std::string_view> names;
    for (std::string_view left = signature; !left.empty() && left != "*";) {
        names.push_back(left.substr(0, left.find(' ')));
        left.remove_prefix(std::min(names.back().size() + 1, left.size()));
    }
    Call call = match_arguments(names, arguments);
    if (!signature.ends_with('*')) {
        if (!call.rest.positional.empty()) reject("too many arguments for '{}'", name);
        if (!call.rest.named.empty()) reject("'{}' has no parameter '{}'", name, call.rest.named[0].first.bytes());
    }
    call.self = self;
    return run(call);
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
    for (const Builtin& builtin : table) {
        if (builtin.name == name) return &builtin;
    }
    return nullptr;
}

Value bind_builtin(const Builtin& builtin, const Value& self) {
    return Value::object(std::make_unique<BoundBuiltin>(builtin, self));
}

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments) {
    const Builtin* filter = find_scalar_filter(name);
    if (!filter) filter = find_sequence_filter(name);
    if (!filter) reject("there is no filter named '{}'", name);
    return filter->invoke(value, arguments);
}

bool apply_test(std::string_view name, const Value& value, const Arguments& arguments) {
    const Builtin* test = find_test(name);
    if (!test) reject("there is no test named '{}'", name);
    return test->invoke(value, arguments).truthy();
}

}  // namespace skiff::jinja
