// The methods of strings, lists and dicts.
#include <algorithm>

#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace skiff::jinja {
namespace {

template <Side side>
Value stripped(const Call& call) {
    return strip(call.self.text(), call.value_or_none(0), side);
}

template <Side side>
Value split_from(const Call& call) {
    return Value::list(split(call.self.text(), call.value_or_none(0), call.integer_or(1, -1), side));
}

template <Side side>
Value partitioned(const Call& call) {
    const Text& text = call.self.text();
    if (call[0].text().empty()) reject("cannot split at an empty separator");
    const auto matches = find_matches(text.bytes(), call[0].bytes(), 1, side);
    const size_t begin = !matches.empty() ? matches[0] : side == Side::left ? text.size() : 0;
    const size_t end = matches.empty() ? begin : begin + call[0].text().size();
    return Value::tuple({text.slice(0, begin), text.slice(begin, end), text.slice(end, text.size())});
}

// The part of the string between the optional second and third arguments.
Value searched_part(const Call& call) {
    if (!call.has(1) && !call.has(2)) return call.self;
    return get_slice(call.self, call.value_or_none(1), call.value_or_none(2), Value::none());
}

bool has_affix(std::string_view text, std::string_view affix, Side side) {
    Sandbox::spend(1 + affix.size() / 64);
    return side == Side::left ? text.starts_with(affix) : text.ends_with(affix);
}

template <Side side>
Value matches_at(const Call& call) {
    const Value part = searched_part(call);
    for (const Value& affix : call[0].is(Kind::tuple) ? call[0].iterate() : Items{call[0]}) {
        if (has_affix(part.bytes(), affix.bytes(), side)) return Value::boolean(true);
    }
    return Value::boolean(false);
}

template <Side side>
Value without_affix(const Call& call) {
    const Text& text = call.self.text();
    const size_t size = has_affix(text.bytes(), call[0].bytes(), side) ? call[0].text().size() : 0;
    return side == Side::left ? text.slice(size, text.size()) : text.slice(0, text.size() - size);
}

template <Side side>
Value position(const Call& call) {
    const Value part = searched_part(call);
    const auto matches = find_matches(part.bytes(), call[0].bytes(), 1, side);
    if (matches.empty()) return Value::integer(-1);
    const int64_t skipped =
        call.has(1) ? get_slice(call.self, Value::none(), call[1], Value::none()).length() : int64_t{0};
    return Value::integer(skipped + count_characters(part.bytes().substr(0, matches[0])));
}

template <Side side>
Value required_position(const Call& call) {
    Value index = position<side>(call);
    if (index.as_integer() < 0) reject("the string does not contain '{}'", call[0].bytes());
    return index;
}

Value count_matches(const Call& call) {
    return Value::integer(std::ssize(find_matches(searched_part(call).bytes(), call[0].bytes(), -1)));
}

Value string_replaced(const Call& call) {
    return replace(call.self.text(), call[0].bytes(), call[1].text(), call.integer_or(2, -1));
}

template <Side side>
Value padded(const Call& call) {
    return pad(call.self.text(), call[0].as_integer(), call.value_or(1, Value::literal(" ")).text(), side);
}

Value zero_filled(const Call& call) {
    const Text& text = call.self.text();
    const size_t sign = text.bytes().starts_with('-') || text.bytes().starts_with('+') ? 1 : 0;
    const int64_t width = std::max<int64_t>(call[0].as_integer(), 0) - static_cast<int64_t>(sign);
    Text result = text.slice(0, sign);
    result.append(pad(text.slice(sign, text.size()), width, Text("0", true), Side::left));
    return result;
}

template <LetterCase letter_case>
Value string_in_case(const Call& call) {
    return change_case(call.self.text(), letter_case);
}

template <LetterCase letter_case>
Value string_has_case(const Call& call) {
    return Value::boolean(is_in_case(call.self.bytes(), letter_case));
}

Value string_titled(const Call& call) {
    return capitalize_words(call.self.text(), LetterCase::title, [](char32_t code) { return !is_cased(code); });
}

template <bool (*matches)(char32_t)>
Value all_characters(const Call& call) {
    const std::string_view text = call.self.bytes();
    Sandbox::spend(text.size());
    for (size_t offset = 0; offset < text.size();) {
        const Character next = character_at(text, offset);
        if (!matches(next.code)) return Value::boolean(false);
        offset = next.end;
    }
    return Value::boolean(!text.empty());
}

constexpr Builtin string_methods[] = {
    {"strip", "chars", stripped<Side::both>},
    {"lstrip", "chars", stripped<Side::left>},
    {"rstrip", "chars", stripped<Side::right>},
    {"split", "sep maxsplit", split_from<Side::left>},
    {"rsplit", "sep maxsplit", split_from<Side::right>},
    {"splitlines", "keepends",
     [](const Call& call) { return Value::list(split_lines(call.self.text(), call.flag(0))); }},
    {"partition", "sep", partitioned<Side::left>},
    {"rpartition", "sep", partitioned<Side::right>},
    {"startswith", "prefix start end", matches_at<Side::left>},
    {"endswith", "suffix start end", matches_at<Side::right>},
    {"removeprefix", "prefix", without_affix<Side::left>},
    {"removesuffix", "suffix", without_affix<Side::right>},
    {"find", "sub start end", position<Side::left>},
    {"rfind", "sub start end", position<Side::right>},
    {"index", "sub start end", required_position<Side::left>},
    {"rindex", "sub start end", required_position<Side::right>},
    {"count", "sub start end", count_matches},
    {"replace", "old new count", string_replaced},
    {"join", "iterable", [](const Call& call) { return Value(join(call[0].iterate(), call.self.text())); }},
    {"format", "*", [](const Call& call) { return Value(format_braces(call.self.text(), call.rest)); }},
    {"ljust", "width fillchar", padded<Side::right>},
    {"rjust", "width fillchar", padded<Side::left>},
    {"center", "width fillchar", padded<Side::both>},
    {"zfill", "width", zero_filled},
    {"lower", "", string_in_case<LetterCase::lower>},
    {"upper", "", string_in_case<LetterCase::upper>},
    {"title", "", string_titled},
    {"capitalize", "", [](const Call& call) { return Value(capitalize(call.self.text())); }},
    {"islower", "", string_has_case<LetterCase::lower>},
    {"isupper", "", string_has_case<LetterCase::upper>},
    {"isspace", "", all_characters<is_space>},
    {"isalpha", "", all_characters<is_letter>},
    {"isalnum", "", all_characters<is_alphanumeric>},
    {"isdigit", "", all_characters<is_digit>},
    {"isdecimal", "", all_characters<is_digit>},
};

Value index_of_item(const Call& call) {
    const Items& items = call.self.items();
    const auto found =
        std::find_if(items.begin(), items.end(), [&](const Value& item) { return equal(item, call[0]); });
    if (found == items.end()) reject("the {} does not contain the value", call.self.type_name());
    return Value::integer(found - items.begin());
}

Value count_items(const Call& call) {
    const Items& items = call.self.items();
    return Value::integer(
        std::count_if(items.begin(), items.end(), [&](const Value& item) { return equal(item, call[0]); }));
}

Value itself(const Call& call) { return call.self; }

constexpr Builtin list_methods[] = {
    {"index", "value", index_of_item},
    {"count", "value", count_items},
    {"copy", "", itself},
};

Value dict_get(const Call& call) {
    const Value* value = call.self.find(call[0]);
    return value ? *value : call.value_or_none(1);
}

Value dict_values(const Call& call) {
    Items values;
    for (const auto& entry : call.self.entries()) values.push_back(entry.second);
    return Value::sequence(Kind::view, std::move(values));
}

constexpr Builtin dict_methods[] = {
    {"get", "key default", dict_get},
    {"items", "", [](const Call& call) { return Value::sequence(Kind::view, entry_pairs(call.self)); }},
    {"keys", "", [](const Call& call) { return Value::sequence(Kind::view, call.self.iterate()); }},
    {"values", "", dict_values},
    {"copy", "", itself},
};

}  // namespace

const Builtin* find_method(const Value& owner, std::string_view name) {
    if (owner.is(Kind::string)) return find_builtin(string_methods, name);
    if (owner.is(Kind::dict)) return find_builtin(dict_methods, name);
    return owner.is_indexable() ? find_builtin(list_methods, name) : nullptr;
}

bool is_mutating_method(const Value& owner, std::string_view name) {
    const auto among = [&](std::initializer_list<std::string_view> names) {
        return std::find(names.begin(), names.end(), name) != names.end();
    };
    if (owner.is(Kind::dict)) return among({"clear", "pop", "popitem", "setdefault", "update"});
    return owner.is(Kind::list) && among({"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"});
}

}  // namespace skiff::jinja
