#include "text/jinja/operators.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <compare>
#include <numeric>

#include "base/numeric.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace skiff::jinja {
namespace {

[[noreturn]] void reject_operands(Operator op, const Value& a, const Value& b) {
    if (!a.is_defined()) a.reject_as_not("an operand");
    if (!b.is_defined()) b.reject_as_not("an operand");
    reject("'{}' does not apply to {} and {}", spelling(op), a.type_name(), b.type_name());
}

[[noreturn]] void reject_overflow() { reject("an integer does not fit in 64 bits"); }

bool is_list_or_tuple(const Value& value) { return value.is(Kind::list) || value.is(Kind::tuple); }

int64_t integer_power(int64_t base, int64_t exponent) {
    int64_t result = 1;
    for (; exponent > 0; exponent /= 2) {
        if (exponent % 2 != 0 && __builtin_mul_overflow(result, base, &result)) reject_overflow();
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) reject_overflow();
    }
    return result;
}

int64_t integer_arithmetic(Operator op, int64_t a, int64_t b) {
    __int128_t result = a;
    switch (op) {
        case Operator::add: result += b; break;
        case Operator::subtract: result -= b; break;
        case Operator::multiply: result *= b; break;
        case Operator::power: return integer_power(a, b);
        default: {
            // Python's quotient rounds down, so its remainder has the divisor's sign.
            __int128_t remainder = result % b;
            if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
            result = op == Operator::modulo ? remainder : (result - remainder) / b;
        }
    }
    if (result < INT64_MIN || result > INT64_MAX) reject_overflow();
    return static_cast<int64_t>(result);
}

double float_arithmetic(Operator op, double a, double b) {
    switch (op) {
        case Operator::add: return a + b;
        case Operator::subtract: return a - b;
        case Operator::multiply: return a * b;
        case Operator::divide: return a / b;
        case Operator::power: return std::pow(a, b);
        default: {
            double remainder = std::fmod(a, b);
            if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
            return op == Operator::modulo ? std::copysign(remainder, b) : std::round((a - remainder) / b);
        }
    }
}

Value arithmetic(Operator op, const Value& a, const Value& b) {
    const bool divides = op == Operator::divide || op == Operator::floor_divide || op == Operator::modulo;
    const bool inverts = op == Operator::power && b.as_float() < 0;
    if ((divides && !b.truthy()) || (inverts && !a.truthy())) reject("division by zero");
    if (a.is_integral() && b.is_integral() && op != Operator::divide && !inverts) {
        return Value::integer(integer_arithmetic(op, a.as_integer(), b.as_integer()));
    }
    return Value::floating(float_arithmetic(op, a.as_float(), b.as_float()));
}

Value add(const Value& a, const Value& b) {
    if (a.is(Kind::string) && b.is(Kind::string)) {
        const bool markup = a.is_markup() || b.is_markup();
        Text sum = markup && !a.is_markup() ? escape_html(a.text()) : a.text();
        sum.append(markup && !b.is_markup() ? escape_html(b.text()) : b.text());
        return markup ? Value::markup(std::move(sum)) : Value(std::move(sum));
    }
    if (!is_list_or_tuple(a) || a.kind() != b.kind()) reject_operands(Operator::add, a, b);
    const Allocation room((a.items().size() + b.items().size()) * sizeof(Value));
    Items sum = a.items();
    sum.insert(sum.end(), b.items().begin(), b.items().end());
    return Value::sequence(a.kind(), std::move(sum)).with_trust(a.trusted() && b.trusted());
}

Value repeat(const Value& sequence, const Value& times) {
    if (!times.is_integral() || !(sequence.is(Kind::string) || is_list_or_tuple(sequence))) {
        reject_operands(Operator::multiply, sequence, times);
    }
    if (sequence.is(Kind::string)) return sequence.text().repeated(times.as_integer());
    const Items& items = sequence.items();
    const int64_t count = items.empty() ? 0 : std::max<int64_t>(times.as_integer(), 0);
    const Allocation room(checked_multiply(std::ssize(items) * int64_t{sizeof(Value)}, count).value_or(INT64_MAX));
    Items result;
    result.reserve(items.size() * count);
    for (int64_t i = 0; i < count; ++i) result.insert(result.end(), items.begin(), items.end());
    return Value::sequence(sequence.kind(), std::move(result)).with_trust(sequence.trusted());
}

std::partial_ordering compare(Operator op, const Value& a, const Value& b) {
    Sandbox::spend(1);
    if (a.is_integral() && b.is_integral()) return a.as_integer() <=> b.as_integer();
    if (a.is_number() && b.is_number()) return a.as_float() <=> b.as_float();
    if (a.is(Kind::string) && b.is(Kind::string)) {
        Sandbox::spend(std::min(a.text().size(), b.text().size()) / 64);
        return a.bytes() <=> b.bytes();  // UTF-8 sorts as its code points do
    }
    if (!is_list_or_tuple(a) || a.kind() != b.kind()) reject_operands(op, a, b);
    const auto [x, y] = std::mismatch(a.items().begin(), a.items().end(), b.items().begin(), b.items().end(), equal);
    if (x == a.items().end() || y == b.items().end()) return a.items().size() <=> b.items().size();
    return compare(op, *x, *y);
}

bool contains(const Value& container, const Value& part) {
    if (container.is(Kind::string)) return !find_matches(container.bytes(), part.bytes(), 1).empty();
    if (container.is(Kind::dict)) return container.find(part) != nullptr;
    const Items items = container.iterate();
    return std::any_of(items.begin(), items.end(), [&](const Value& item) { return equal(item, part); });
}

std::optional<Value> own_item(const Value& owner, const Value& key) {
    if (owner.is(Kind::dict)) {
        if (const Value* value = owner.find(key)) return *value;
    } else if (key.is_integral() && (owner.is_indexable() || owner.is(Kind::string))) {
        const int64_t length = owner.length();
        const int64_t index = key.as_integer() + (key.as_integer() < 0 ? length : 0);
        if (index < 0 || index >= length) return std::nullopt;
        if (owner.is_indexable()) return owner.items()[index];
        const Character character = character_at(owner.bytes(), character_offset(owner.bytes(), index));
        return owner.text().slice(character.begin, character.end);
    }
    return std::nullopt;
}

std::optional<Value> own_attribute(const Value& owner, const Value& name) {
    if (!owner.is_defined()) owner.reject_as_not("a value with attributes or items");
    if (!name.is(Kind::string)) return std::nullopt;
    if (owner.is(Kind::object)) return owner.as_object().attribute(name.bytes());
    if (const Builtin* method = find_method(owner, name.bytes())) return bind_builtin(*method, owner);
    if (is_mutating_method(owner, name.bytes())) return Value::undefined(name);
    return std::nullopt;
}

}  // namespace

std::string_view spelling(Operator op) {
    static constexpr std::array<std::string_view, 16> spellings{"+",  "-",  "*", "/",  "//", "%",  "**", "~",
                                                                "==", "!=", "<", "<=", ">",  ">=", "in", "not in"};
    return spellings[static_cast<size_t>(op)];
}

Value apply_operator(Operator op, const Value& a, const Value& b) {
    switch (op) {
        case Operator::equal: return Value::boolean(equal(a, b));
        case Operator::not_equal: return Value::boolean(!equal(a, b));
        case Operator::less: return Value::boolean(std::is_lt(compare(op, a, b)));
        case Operator::less_equal: return Value::boolean(std::is_lteq(compare(op, a, b)));
        case Operator::greater: return Value::boolean(std::is_gt(compare(op, a, b)));
        case Operator::greater_equal: return Value::boolean(std::is_gteq(compare(op, a, b)));
        case Operator::in: return Value::boolean(contains(b, a));
        case Operator::not_in: return Value::boolean(!contains(b, a));
        case Operator::concatenate: {
            Text both;
            print(a, both);
            print(b, both);
            return both;
        }
        default: break;
    }
    if (a.is_number() && b.is_number()) return arithmetic(op, a, b).with_trust(a.trusted() && b.trusted());
    if (op == Operator::add) return add(a, b);
    if (op == Operator::multiply) return a.is_integral() ? repeat(b, a) : repeat(a, b);
    if (op == Operator::modulo && a.is(Kind::string)) return format_percent(a.text(), b);
    reject_operands(op, a, b);
}

Value negate(const Value& number) {
    if (number.is_integral()) return apply_operator(Operator::subtract, Value::integer(0), number);
    return Value::floating(-number.as_float()).with_trust(number.trusted());
}

Value truncate_to_integer(const Value& number) {
    if (number.is_integral()) return Value::integer(number.as_integer()).with_trust(number.trusted());
    if (!(std::fabs(number.as_float()) < 0x1p63)) reject_overflow();
    return Value::integer(static_cast<int64_t>(number.as_float())).with_trust(number.trusted());
}

Value get_attribute(const Value& owner, const Value& name) {
    if (auto attribute = own_attribute(owner, name)) return *std::move(attribute);
    if (auto item = own_item(owner, name)) return *std::move(item);
    return Value::undefined(name);
}

Value get_item(const Value& owner, const Value& key) {
    if (auto item = own_item(owner, key)) return *std::move(item);
    if (auto attribute = own_attribute(owner, key)) return *std::move(attribute);
    return Value::undefined(key);
}

Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step) {
    if (!owner.is_indexable() && !owner.is(Kind::string)) owner.reject_as_not("a list or string to slice");
    const int64_t length = owner.length();
    // A longer stride than this picks the same items, and could overflow.
    const int64_t stride = step.is(Kind::none) ? 1 : std::clamp(step.as_integer(), -length - 1, length + 1);
    if (stride == 0) reject("a slice's step cannot be zero");
    const int64_t lowest = stride > 0 ? 0 : -1;
    const int64_t highest = lowest + length;
    const auto resolve = [&](const Value& bound, int64_t fallback) {
        if (bound.is(Kind::none)) return fallback;
        return std::clamp(bound.as_integer() + (bound.as_integer() < 0 ? length : 0), lowest, highest);
    };
    const int64_t begin = resolve(start, stride > 0 ? lowest : highest);
    const int64_t end = resolve(stop, stride > 0 ? highest : lowest);

    const bool is_string = owner.is(Kind::string);
    if (is_string && stride == 1) {
        return owner.text().slice(character_offset(owner.bytes(), begin),
                                  character_offset(owner.bytes(), std::max(begin, end)));
    }
    const Items characters = is_string ? owner.iterate() : Items();
    const Items& all = is_string ? characters : owner.items();
    Items picked;
    for (int64_t i = begin; stride > 0 ? i < end : i > end; i += stride) picked.push_back(all[i]);
    if (is_string) return join(picked, {});
    return Value::sequence(owner.kind(), std::move(picked)).with_trust(owner.trusted());
}

Items entry_pairs(const Value& dict) {
    Items pairs;
    for (const auto& [key, value] : dict.entries()) {
        pairs.push_back(Value::tuple({key, value}).with_trust(dict.trusted()));
    }
    return pairs;
}

Items sorted_by(const Items& items, const Items& keys, bool reverse) {
    std::vector<size_t> order(items.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) {
        const auto ordering = compare(Operator::less, keys[reverse ? b : a], keys[reverse ? a : b]);
        if (ordering == std::partial_ordering::unordered) reject("cannot sort a NaN");
        return std::is_lt(ordering);
    });
    Items result;
    for (const size_t index : order) result.push_back(items[index]);
    return result;
}

}  // namespace skiff::jinja
