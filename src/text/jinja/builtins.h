// The filters, tests, methods and global functions, and how a call's arguments reach them.
#pragma once

#include <span>

#include "text/jinja/value.h"

namespace skiff::jinja {

// Arguments matched to parameters.
struct Call {
    Value self;  // what is filtered or tested, or a method's owner
    std::vector<std::optional<Value>> parameters;
    Arguments rest;

    // Rejects a parameter that was left out.
    const Value& operator[](size_t index) const;
    Value value_or(size_t index, const Value& fallback) const { return parameters[index].value_or(fallback); }
    Value value_or_none(size_t index) const { return value_or(index, Value::none()); }
    bool has(size_t index) const { return parameters[index] && !parameters[index]->is(Kind::none); }
    bool flag(size_t index) const { return parameters[index] && parameters[index]->truthy(); }
    int64_t integer_or(size_t index, int64_t fallback) const {
        return has(index) ? parameters[index]->as_integer() : fallback;
    }
};

// Arguments that match none of `names` go to the result's `rest`.
Call match_arguments(std::span<const std::string_view> names, const Arguments& arguments);

struct Builtin {
    std::string_view name;
    std::string_view signature;  // parameter names between spaces; a final * accepts any further arguments
    Value (*run)(const Call&);

    Value invoke(const Value& self, const Arguments& arguments) const;
};

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);
Value bind_builtin(const Builtin& builtin, const Value& self);

// Null for an unknown name.
const Builtin* find_scalar_filter(std::string_view name);
const Builtin* find_sequence_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_method(const Value& owner, std::string_view name);
const Builtin* find_global(std::string_view name);

// Such as list.append, which the sandbox hides.
bool is_mutating_method(const Value& owner, std::string_view name);

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& value, const Arguments& arguments);

}  // namespace skiff::jinja
