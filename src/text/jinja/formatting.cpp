#include "text/jinja/formatting.h"

#include <algorithm>
#include <cmath>

#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace skiff::jinja {
namespace {

constexpr int max_field_number = 100'000;

struct Field {
    Text fill{" ", false};
    char align = 0;
    char sign = 0;
    bool zeros = false;
    bool thousands = false;
    int width = 0;
    std::optional<int> precision;
    char type = 0;
};

struct Reader {
    std::string_view text;
    size_t offset = 0;

    bool done() const { return offset == text.size(); }

    // The next character if it is one of `choices`, or else 0.
    char take(std::string_view choices) {
        return !done() && choices.find(text[offset]) != std::string_view::npos ? text[offset++] : '\0';
    }

    std::string_view take_until(std::string_view stops) {
        const size_t begin = offset;
        offset = std::min(text.find_first_of(stops, offset), text.size());
        return text.substr(begin, offset - begin);
    }

    std::optional<int> take_number() {
        std::optional<int> number;
        while (const char digit = take("0123456789")) {
            number = number.value_or(0) * 10 + (digit - '0');
            if (*number > max_field_number) reject("a number in a format is above {}", max_field_number);
        }
        return number;
    }
};

std::string unsigned_digits(const Value& number, const Field& field) {
    const double real = std::fabs(number.as_float());
    const int precision = field.precision.value_or(6);
    switch (field.type) {
        case 'e': return fmt::format("{:.{}e}", real, precision);
        case 'f': return fmt::format("{:.{}f}", real, precision);
        case 'g': return fmt::format("{:.{}g}", real, precision);
        case '%': return fmt::format("{:.{}f}%", real * 100, precision);
        default: break;
    }
    if (!field.type && number.is(Kind::floating)) {
        if (field.precision) return fmt::format("{:.{}}", real, precision);
        return std::string(repr(Value::floating(real)).bytes());
    }
    const auto bits = static_cast<uint64_t>(number.as_integer());
    const uint64_t magnitude = number.as_integer() < 0 ? 0 - bits : bits;
    return fmt::format(fmt::runtime(std::string("{:") + (field.type ? field.type : 'd') + "}"), magnitude);
}

Text format_number(const Value& number, const Field& field) {
    std::string digits = unsigned_digits(number, field);
    if (field.thousands) {
        size_t end = std::min(digits.find_first_not_of("0123456789"), digits.size());
        for (; end > 3; end -= 3) digits.insert(end - 3, ",");
    }
    std::string sign = std::signbit(number.as_float()) ? "-" : "";
    if (sign.empty() && (field.sign == '+' || field.sign == ' ')) sign = field.sign;
    const int64_t missing = field.width - std::ssize(sign) - std::ssize(digits);
    if (field.zeros && !field.align && missing > 0) sign.append(missing, '0');
    return {sign + digits, number.trusted()};
}

Text format_field(const Value& value, const Field& field) {
    const bool numeric = field.type ? field.type != 's' : value.is_number() && !value.is(Kind::boolean);
    Text text = numeric ? format_number(value, field) : to_string(value).text();
    if (!numeric && field.precision) text = text.slice(0, character_offset(text.bytes(), *field.precision));
    if (field.align == '^') {
        // Unlike str.center, a format always puts the odd character of fill on the right.
        const int64_t length = count_characters(text.bytes());
        text = pad(text, length + (field.width - length) / 2, field.fill, Side::left);
    }
    const bool fill_left = field.align == '>' || (!field.align && numeric);
    return pad(text, field.width, field.fill, fill_left ? Side::left : Side::right);
}

Field read_percent_field(Reader& reader) {
    Field field;
    while (const char flag = reader.take("-+ 0")) {
        if (flag == '-') field.align = '<';
        if (flag == '0') field.zeros = true;
        if (flag == '+' || flag == ' ') field.sign = flag;
    }
    field.width = reader.take_number().value_or(0);
    if (reader.take(".")) field.precision = reader.take_number().value_or(0);
    field.type = reader.take("srdiefgxXo");
    if (!field.type) reject("unsupported conversion in the format '{}'", reader.text);
    if (field.type == 'i') field.type = 'd';
    if (!field.align && (field.type == 's' || field.type == 'r')) field.align = '>';
    return field;
}

Field read_brace_field(Reader& reader, const Text& pattern) {
    Field field;
    if (!reader.take(":") || reader.done()) return field;
    Reader after_fill{reader.text, character_at(reader.text, reader.offset).end};
    if (reader.text[reader.offset] != '}') field.align = after_fill.take("<>^");
    if (field.align) {
        field.fill = pattern.slice(reader.offset, after_fill.offset - 1);
        reader = after_fill;
    } else {
        field.align = reader.take("<>^");
    }
    field.sign = reader.take("+- ");
    field.zeros = reader.take("0");
    field.width = reader.take_number().value_or(0);
    field.thousands = reader.take(",");
    if (reader.take(".")) field.precision = reader.take_number().value_or(0);
    field.type = reader.take("sdefgxXob%");
    return field;
}

const Value& positional(const Items& values, size_t index) {
    if (index >= values.size()) reject("too few values for the format");
    return values[index];
}

const Value& named(const Value& values, std::string_view name) {
    const Value* value = values.find(name);
    if (!value) reject("the format has no value for '{}'", name);
    return *value;
}

// Copies the pattern up to the next of `stops`, and returns that character or 0.
char copy_until(Reader& reader, std::string_view stops, const Text& pattern, Text& out) {
    const size_t begin = reader.offset;
    reader.take_until(stops);
    out.append(pattern, begin, reader.offset);
    return reader.take(stops);
}

}  // namespace

Text format_percent(const Text& pattern, const Value& values) {
    Sandbox::spend(pattern.size());
    const Items listed = values.is(Kind::tuple) ? values.iterate() : Items{values};
    size_t used = 0;
    Text out;
    for (Reader reader{pattern.bytes()}; copy_until(reader, "%", pattern, out);) {
        if (reader.take("%")) {
            out.append(pattern, reader.offset - 1, reader.offset);
            continue;
        }
        Value value = reader.take("(") ? named(values, reader.take_until(")")) : positional(listed, used++);
        reader.take(")");
        Field field = read_percent_field(reader);
        if (field.type == 'r') {
            value = repr(value);
            field.type = 's';
        }
        if (field.type == 'd') value = truncate_to_integer(value);
        out.append(format_field(value, field));
    }
    if (used < listed.size() && !values.is(Kind::dict)) reject("too many values for the format");
    return out;
}

Text format_braces(const Text& pattern, const Arguments& arguments) {
    Sandbox::spend(pattern.size());
    const Value keywords = Value::dict(arguments.named);
    size_t used = 0;
    Text out;
    Reader reader{pattern.bytes()};
    while (const char brace = copy_until(reader, "{}", pattern, out)) {
        if (reader.take({&brace, 1})) {
            out.append(pattern, reader.offset - 1, reader.offset);
            continue;
        }
        if (brace == '}') reject("a single '}}' in the format '{}'", reader.text);
        const std::optional<int> index = reader.take_number();
        const std::string_view name = index ? "" : reader.take_until("!:}");
        Value value = name.empty() ? positional(arguments.positional, index ? *index : used++) : named(keywords, name);
        if (reader.take("!")) value = reader.take("rs") == 'r' ? Value(repr(value)) : to_string(value);
        const Field field = read_brace_field(reader, pattern);
        if (!reader.take("}")) reject("unsupported field in the format '{}'", reader.text);
        out.append(format_field(value, field));
    }
    return out;
}

}  // namespace skiff::jinja
