// Filters on strings and numbers, and those that take any value.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/strings.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace skiff::jinja {
namespace {

Value with_default(const Call& call) {
    const bool missing = !call.self.is_defined() || (call.flag(1) && !call.self.truthy());
    return missing ? call.value_or(0, Text()) : call.self;
}

// An indentation is given as a string or as a number of spaces.
Text indentation(const Value& width) {
    return width.is(Kind::string) ? width.text() : Text(" ", true).repeated(width.as_integer());
}

Value json(const Call& call) {
    JsonStyle style{.ensure_ascii = call.flag(0), .sort_keys = call.flag(3)};
    if (call.has(1)) {
        style.indent = indentation(call[1]);
        style.item_separator = ",";
    }
    if (call.has(2)) {
        const Items separators = call[2].iterate();
        if (separators.size() != 2) reject("tojson needs two separators");
        style.item_separator = separators[0].bytes();
        style.key_separator = separators[1].bytes();
        style.trusted = separators[0].trusted() && separators[1].trusted();
    }
    return to_json(call.self, style);
}

Value trimmed(const Call& call) { return strip(to_string(call.self).text(), call.value_or_none(0), Side::both); }

template <LetterCase letter_case>
Value in_case(const Call& call) {
    return change_case(to_string(call.self).text(), letter_case);
}

Value titled(const Call& call) {
    return capitalize_words(to_string(call.self).text(), LetterCase::upper, [](char32_t code) {
        return is_space(code) || std::u32string_view(U"-({[<").find(code) != std::u32string_view::npos;
    });
}

Value replaced(const Call& call) {
    return replace(to_string(call.self).text(), to_string(call[0]).bytes(), to_string(call[1]).text(),
                   call.integer_or(2, -1));
}

Value indented(const Call& call) {
    const Text prefix = indentation(call.value_or(0, Value::integer(4)));
    Text text = call.self.text();
    text.append("\n", true);
    const Items lines = split_lines(text, false);
    Text result;
    size_t offset = 0;
    for (const Value& line : lines) {
        const bool first = &line == lines.data();
        if (!first) {
            result.append("\n", text.trusted_at(offset));
            offset = text.bytes().substr(offset, 2) == "\r\n" ? offset + 2 : character_at(text.bytes(), offset).end;
        }
        if (first ? call.flag(1) : call.flag(2) || line.truthy()) result.append(prefix);
        result.append(line.text());
        offset += line.text().size();
    }
    return result;
}

Value centered(const Call& call) {
    return pad(to_string(call.self).text(), call.integer_or(0, 80), Text(" ", true), Side::both);
}

Value truncated(const Call& call) {
    const int64_t length = call.integer_or(0, 255);
    const Value ending = call.value_or(2, Value::literal("..."));
    if (length < ending.length()) reject("truncate's length is shorter than its ending");
    if (call.self.length() - length <= call.integer_or(3, 5)) return call.self;
    const Text& text = call.self.text();
    size_t end = character_offset(text.bytes(), length - ending.length());
    if (!call.flag(1)) end = std::min(end, text.bytes().substr(0, end).rfind(' '));
    Text result = text.slice(0, end);
    result.append(ending.text());
    return result;
}

Value word_count(const Call& call) {
    const Value string = to_string(call.self);
    Sandbox::spend(string.text().size());
    int64_t count = 0;
    bool inside = false;
    for (size_t offset = 0; offset < string.text().size();) {
        const Character next = character_at(string.bytes(), offset);
        const bool was_inside = std::exchange(inside, is_alphanumeric(next.code) || next.code == '_');
        count += inside && !was_inside;
        offset = next.end;
    }
    return Value::integer(count);
}

Value formatted(const Call& call) {
    const Value values = call.rest.named.empty() ? Value::tuple(call.rest.positional) : Value::dict(call.rest.named);
    return format_percent(to_string(call.self).text(), values);
}

Value force_escaped(const Call& call) { return Value::markup(escape_html(to_string(call.self).text())); }
Value escaped(const Call& call) { return call.self.is_markup() ? call.self : force_escaped(call); }

// A string without the white space, plus sign and digit separators that Python's int() and float() allow.
std::string bare_number(const Value& string) {
    Sandbox::spend_scanning(string.text().size());
    std::string text(strip(string.text(), Value::none(), Side::both).bytes());
    if (text.starts_with('+')) text.erase(0, 1);
    if (!text.starts_with('_') && !text.ends_with('_')) std::erase(text, '_');
    return text;
}

std::optional<Value> read_float(const Value& value) {
    if (!value.is_defined()) value.reject_as_not("a number");
    if (value.is_number()) return Value::floating(value.as_float()).with_trust(value.trusted());
    if (!value.is(Kind::string)) return std::nullopt;
    const std::optional<double> number = parse_double(bare_number(value));
    if (!number) return std::nullopt;
    return Value::floating(*number).with_trust(value.trusted());
}

Value as_int(const Call& call) {
    if (call.self.is_integral()) return truncate_to_integer(call.self);
    if (call.self.is(Kind::string)) {
        const int64_t base = call.integer_or(1, 10);
        if (base < 2 || base > 36) reject("a base must be between 2 and 36");
        std::string text = bare_number(call.self);
        const std::string_view prefix = base == 16 ? "0x" : base == 8 ? "0o" : base == 2 ? "0b" : "";
        if (text.starts_with(prefix)) text.erase(0, prefix.size());
        int64_t number = 0;
        const auto [end, error] =
            std::from_chars(text.data(), text.data() + text.size(), number, static_cast<int>(base));
        if (error == std::errc() && end == text.data() + text.size()) {
            return Value::integer(number).with_trust(call.self.trusted());
        }
    }
    const std::optional<Value> real = read_float(call.self);
    return real && std::isfinite(real->as_float()) ? truncate_to_integer(*real) : call.value_or(0, Value::integer(0));
}

Value as_float(const Call& call) { return read_float(call.self).value_or(call.value_or(0, Value::floating(0))); }

Value rounded(const Call& call) {
    const int64_t digits = std::clamp<int64_t>(call.integer_or(0, 0), -308, 308);
    const Value method = call.value_or(1, Value::literal("common"));
    const double number = call.self.as_float();
    const double scale = std::pow(10.0, static_cast<double>(std::abs(digits)));
    const double scaled = digits < 0 ? number / scale : number * scale;
    const auto unscaled = [&](double whole) {
        return Value::floating(digits < 0 ? whole * scale : whole / scale).with_trust(call.self.trusted());
    };
    if (method.bytes() == "ceil") return unscaled(std::ceil(scaled));
    if (method.bytes() == "floor") return unscaled(std::floor(scaled));
    if (method.bytes() != "common") reject("round's method must be common, ceil or floor");
    if (call.self.is_integral()) return truncate_to_integer(digits < 0 ? unscaled(std::nearbyint(scaled)) : call.self);
    if (digits < 0) return unscaled(std::nearbyint(scaled));
    // Printing rounds the exact value, where scaling would round twice.
    return *read_float(Text(fmt::format("{:.{}f}", number, digits), call.self.trusted()));
}

Value attribute(const Call& call) {
    if (call.self.is(Kind::dict) && !find_method(call.self, call[0].bytes())) return Value::undefined(call[0]);
    return get_attribute(call.self, call[0]);
}

constexpr Builtin scalar_filters[] = {
    {"trim", "chars", trimmed},
    {"tojson", "ensure_ascii indent separators sort_keys", json},
    {"default", "default_value boolean", with_default},
    {"d", "default_value boolean", with_default},
    {"string", "", [](const Call& call) { return to_string(call.self); }},
    {"safe", "", [](const Call& call) { return Value::markup(to_string(call.self).text()); }},
    {"escape", "", escaped},
    {"e", "", escaped},
    {"forceescape", "", force_escaped},
    {"lower", "", in_case<LetterCase::lower>},
    {"upper", "", in_case<LetterCase::upper>},
    {"title", "", titled},
    {"capitalize", "", [](const Call& call) { return Value(capitalize(to_string(call.self).text())); }},
    {"replace", "old new count", replaced},
    {"indent", "width first blank", indented},
    {"center", "width", centered},
    {"truncate", "length killwords end leeway", truncated},
    {"wordcount", "", word_count},
    {"format", "*", formatted},
    {"int", "default base", as_int},
    {"float", "default", as_float},
    {"round", "precision method", rounded},
    {"abs", "", [](const Call& call) { return std::signbit(call.self.as_float()) ? negate(call.self) : call.self; }},
    {"attr", "name", attribute},
};

}  // namespace

const Builtin* find_scalar_filter(std::string_view name) { return find_builtin(scalar_filters, name); }

}  // namespace skiff::jinja
