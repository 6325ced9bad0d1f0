// Jinja's tests: `value is name`.
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace skiff::jinja {
namespace {

template <Kind kind>
Value is_kind(const Call& call) {
    return Value::boolean(call.self.is(kind));
}

template <Operator op>
Value holds(const Call& call) {
    return apply_operator(op, call.self, call[0]);
}

template <bool expected>
Value is_boolean(const Call& call) {
    return Value::boolean(call.self.is(Kind::boolean) && call.self.truthy() == expected);
}

template <LetterCase letter_case>
Value has_case(const Call& call) {
    return Value::boolean(is_in_case(to_string(call.self).bytes(), letter_case));
}

Value leaves_remainder(const Value& value, const Value& divisor, int64_t remainder) {
    return Value::boolean(equal(apply_operator(Operator::modulo, value, divisor), Value::integer(remainder)));
}

// Jinja asks only for a length and indexing, which dicts and undefined have too.
bool is_sequence(const Value& value) {
    return value.is_indexable() || value.is(Kind::string) || value.is(Kind::dict) || !value.is_defined();
}

Value is_callable(const Call& call) {
    return Value::boolean(!call.self.is_defined() || (call.self.is(Kind::object) && call.self.as_object().callable()));
}

Value is_same(const Call& call) {
    const Value& a = call.self;
    const Value& b = call[0];
    if (a.kind() != b.kind()) return Value::boolean(false);
    if (a.has_items()) return Value::boolean(&a.items() == &b.items());
    return Value::boolean(a.is(Kind::dict) ? &a.entries() == &b.entries() : equal(a, b));
}

Value names_filter(const Call& call) {
    return Value::boolean(find_scalar_filter(call.self.bytes()) || find_sequence_filter(call.self.bytes()));
}

constexpr Builtin tests[] = {
    {"defined", "", [](const Call& call) { return Value::boolean(call.self.is_defined()); }},
    {"undefined", "", is_kind<Kind::undefined>},
    {"none", "", is_kind<Kind::none>},
    {"string", "", is_kind<Kind::string>},
    {"mapping", "", is_kind<Kind::dict>},
    {"boolean", "", is_kind<Kind::boolean>},
    {"integer", "", is_kind<Kind::integer>},
    {"float", "", is_kind<Kind::floating>},
    {"true", "", is_boolean<true>},
    {"false", "", is_boolean<false>},
    {"number", "", [](const Call& call) { return Value::boolean(call.self.is_number()); }},
    {"sequence", "", [](const Call& call) { return Value::boolean(is_sequence(call.self)); }},
    {"iterable", "", [](const Call& call) { return Value::boolean(is_sequence(call.self) || call.self.has_items()); }},
    {"callable", "", is_callable},
    {"escaped", "", [](const Call& call) { return Value::boolean(call.self.is_markup()); }},
    {"lower", "", has_case<LetterCase::lower>},
    {"upper", "", has_case<LetterCase::upper>},
    {"even", "", [](const Call& call) { return leaves_remainder(call.self, Value::integer(2), 0); }},
    {"odd", "", [](const Call& call) { return leaves_remainder(call.self, Value::integer(2), 1); }},
    {"divisibleby", "num", [](const Call& call) { return leaves_remainder(call.self, call[0], 0); }},
    {"filter", "", names_filter},
    {"test", "", [](const Call& call) { return Value::boolean(find_test(call.self.bytes()) != nullptr); }},
    {"sameas", "other", is_same},
    {"in", "seq", holds<Operator::in>},
    {"==", "other", holds<Operator::equal>},
    {"eq", "other", holds<Operator::equal>},
    {"equalto", "other", holds<Operator::equal>},
    {"!=", "other", holds<Operator::not_equal>},
    {"ne", "other", holds<Operator::not_equal>},
    {"<", "other", holds<Operator::less>},
    {"lt", "other", holds<Operator::less>},
    {"lessthan", "other", holds<Operator::less>},
    {"<=", "other", holds<Operator::less_equal>},
    {"le", "other", holds<Operator::less_equal>},
    {">", "other", holds<Operator::greater>},
    {"gt", "other", holds<Operator::greater>},
    {"greaterthan", "other", holds<Operator::greater>},
    {">=", "other", holds<Operator::greater_equal>},
    {"ge", "other", holds<Operator::greater_equal>},
};

}  // namespace

const Builtin* find_test(std::string_view name) { return find_builtin(tests, name); }

}  // namespace skiff::jinja
