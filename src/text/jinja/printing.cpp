#include "text/jinja/printing.h"

#include <cmath>

#include "text/jinja/operators.h"

namespace skiff::jinja {
namespace {

std::string number_repr(const Value& number) {
    if (number.is_integral()) return std::to_string(number.as_integer());
    if (const Text* digits = number.exact_digits()) return std::string(digits->bytes());
    if (std::isnan(number.as_float())) return "nan";
    // fmt, like Python, prints the shortest digits that read back, with an exponent outside [1e-4, 1e16).
    std::string text = fmt::format("{}", number.as_float());
    if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
    return text;
}

void write_string_repr(const Value& string, Text& out) {
    const auto has = [&](char c) { return string.bytes().find(c) != std::string_view::npos; };
    const std::string_view quote = has('\'') && !has('"') ? "\"" : "'";
    out.append(quote, string.trusted());
    out.append(string.text().rewritten([&](Character next, std::string& escape) {
        const auto code = static_cast<uint32_t>(next.code);
        if (code == '\\' || code == static_cast<uint32_t>(quote[0])) {
            escape = {'\\', static_cast<char>(code)};
        } else if (code == '\n' || code == '\r' || code == '\t') {
            escape = code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
        } else if (!is_printable(code)) {
            escape = code <= 0xFF     ? fmt::format("\\x{:02x}", code)
                     : code <= 0xFFFF ? fmt::format("\\u{:04x}", code)
                                      : fmt::format("\\U{:08x}", code);
        }
    }));
    out.append(quote, string.trusted());
}

void write_repr(const Value& value, Text& out) {
    const auto write = [&](std::string_view text) { out.append(text, value.trusted()); };
    switch (value.kind()) {
        case Kind::undefined: return write("Undefined");
        case Kind::none: return write("None");
        case Kind::boolean: return write(value.truthy() ? "True" : "False");
        case Kind::integer:
        case Kind::floating: return write(number_repr(value));
        case Kind::string: return write_string_repr(value, out);
        case Kind::list:
        case Kind::tuple:
            write(value.is(Kind::list) ? "[" : "(");
            for (const Value& item : value.items()) {
                if (&item != value.items().data()) write(", ");
                write_repr(item, out);
            }
            return write(value.is(Kind::list) ? "]" : value.items().size() == 1 ? ",)" : ")");
        case Kind::dict:
            write("{");
            for (const auto& entry : value.entries()) {
                if (&entry != value.entries().data()) write(", ");
                write_repr(entry.first, out);
                write(": ");
                write_repr(entry.second, out);
            }
            return write("}");
        default: return out.append(fmt::format("<{}>", value.type_name()), false);
    }
}

std::string json_scalar(const Value& value) {
    if (value.is(Kind::none)) return "null";
    if (value.is(Kind::boolean)) return value.truthy() ? "true" : "false";
    if (!value.is_number()) value.reject_as_not("a value that JSON can hold");
    if (std::isnan(value.as_float())) return "NaN";
    if (std::isinf(value.as_float())) return value.as_float() > 0 ? "Infinity" : "-Infinity";
    return number_repr(value);
}

void escape_for_json(uint32_t code, bool ensure_ascii, std::string& escape) {
    switch (code) {
        case '"': escape = "\\\""; return;
        case '\\': escape = "\\\\"; return;
        case '\b': escape = "\\b"; return;
        case '\f': escape = "\\f"; return;
        case '\n': escape = "\\n"; return;
        case '\r': escape = "\\r"; return;
        case '\t': escape = "\\t"; return;
        default: break;
    }
    if (code >= ' ' && (code <= '~' || !ensure_ascii)) return;
    if (code <= 0xFFFF) {
        escape = fmt::format("\\u{:04x}", code);
    } else {
        escape = fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
    }
}

struct JsonWriter {
    const JsonStyle& style;
    Text out;

    void write(const Value& value, int level) {
        if (value.is(Kind::string)) {
            out.append("\"", value.trusted());
            out.append(value.text().rewritten(
                [&](Character next, std::string& escape) { escape_for_json(next.code, style.ensure_ascii, escape); }));
            out.append("\"", value.trusted());
        } else if (value.is(Kind::list) || value.is(Kind::tuple) || value.is(Kind::dict)) {
            write_container(value, level);
        } else {
            out.append(json_scalar(value), value.trusted());
        }
    }

    void write_container(const Value& container, int level) {
        const bool is_dict = container.is(Kind::dict);
        const bool trusted = container.trusted() && style.trusted;
        Items members = is_dict ? entry_pairs(container) : container.iterate();
        if (is_dict && style.sort_keys) members = sorted_by(members, container.iterate(), false);
        out.append(is_dict ? "{" : "[", trusted);
        for (const Value& member : members) {
            if (&member != members.data()) out.append(style.item_separator, trusted);
            start_line(level + 1, trusted);
            if (is_dict) {
                const Value& key = member.items()[0];
                write(key.is(Kind::string) ? key : Value(Text(json_scalar(key), key.trusted())), level);
                out.append(style.key_separator, trusted);
            }
            write(is_dict ? member.items()[1] : member, level + 1);
        }
        if (!members.empty()) start_line(level, trusted);
        out.append(is_dict ? "}" : "]", trusted);
    }

    void start_line(int level, bool trusted) {
        if (!style.indent) return;
        out.append("\n", trusted);
        out.append(style.indent->repeated(level).bytes(), trusted && style.indent->all_trusted());
    }
};

}  // namespace

void print(const Value& value, Text& out) {
    if (value.is(Kind::string)) {
        out.append(value.text());
    } else if (value.is_defined()) {
        write_repr(value, out);
    }
}

Value to_string(const Value& value) {
    if (value.is(Kind::string)) return value;
    Text out;
    print(value, out);
    return out;
}

Text repr(const Value& value) {
    Text out;
    write_repr(value, out);
    return out;
}

Text to_json(const Value& value, const JsonStyle& style) {
    JsonWriter writer{style, {}};
    writer.write(value, 0);
    return std::move(writer.out);
}

}  // namespace skiff::jinja
