// Python's operators, and Jinja's rules for attributes and items.
#pragma once

#include "text/jinja/value.h"

namespace skiff::jinja {

enum class Operator {
    add,
    subtract,
    multiply,
    divide,
    floor_divide,
    modulo,
    power,
    concatenate,
    equal,
    not_equal,
    less,
    less_equal,
    greater,
    greater_equal,
    in,
    not_in,
};

std::string_view spelling(Operator op);
Value apply_operator(Operator op, const Value& a, const Value& b);
Value negate(const Value& number);
Value truncate_to_integer(const Value& number);

// `a.name` prefers a method to a dict's key, and `a[name]` the reverse. Both give undefined for what is missing.
Value get_attribute(const Value& owner, const Value& name);
Value get_item(const Value& owner, const Value& key);
// Each bound is an integer or none.
Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step);

// A dict's entries as (key, value) tuples.
Items entry_pairs(const Value& dict);
// A stable sort, with one key for each item.
Items sorted_by(const Items& items, const Items& keys, bool reverse);

}  // namespace skiff::jinja
