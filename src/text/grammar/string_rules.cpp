#include "text/grammar/string_rules.h"

#include "text/grammar/pattern.h"
#include "text/json.h"

namespace skiff::grammar {
namespace {

// Empty for a format that is not enforced; the standard lets each be an annotation.
std::string pattern_of_format(std::string_view format) {
    const std::string leap_year = R"((\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00))";
    std::string date = R"((([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8]))"
                       R"(|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|)" +
                       leap_year + "-02-29)";
    const std::string minutes = R"(([01]\d|2[0-3]):[0-5]\d)";
    std::string time = minutes + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minutes + ")";
    const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    const std::string label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
    if (format == "date") return date;
    if (format == "time") return time;
    if (format == "date-time") return date + "T" + time;
    if (format == "uuid") return "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}";
    if (format == "ipv4") return octet + R"((\.)" + octet + "){3}";
    if (format == "email") return R"([\w%+'-]+(\.[\w%+'-]+)*@)" + label + R"((\.)" + label + ")+";
    return {};
}

}  // namespace

Quoting StringWriter::markers(std::string_view open, std::string_view padding, std::string_view close) {
    return {rules_.text(open), rules_.sequence({rules_.text(padding), rules_.text(close)}),
            free_text(rules_, {{close}}, false)};
}

Rule StringWriter::escaped(const CharacterSet& set) {
    if (const auto known = escaped_.find(set); known != escaped_.end()) return known->second;
    const CharacterSet special = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
    std::vector<Rule> ways = {rules_.characters(set.without(special))};
    for (char byte = 0; byte <= '\\'; ++byte) {
        if (special.contains(byte) && set.contains(byte)) ways.push_back(rules_.text(json_escaped({&byte, 1})));
    }
    return escaped_[set] = rules_.choice(std::move(ways));
}

Rule StringWriter::any_escaped() {
    if (any_escaped_ != Rules::nothing) return any_escaped_;
    // Surrogates come only in pairs.
    constexpr std::string_view escapes = R"(^([^"\\\x00-\x1F]|\\(["\\/bfnrt]|u([0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7]|)"
                                         R"([dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F])[0-9a-fA-F]{2}))$)";
    return any_escaped_ =
               pattern_rule(rules_, escapes, [&](const CharacterSet& set) { return rules_.characters(set); }, "");
}

Rule StringWriter::literal(const std::string& text, const Quoting& quoting) {
    const Rule content = rules_.text(quoting.raw == Rules::nothing ? json_escaped(text) : text);
    return rules_.sequence({quoting.open, content, quoting.close});
}

Rule StringWriter::of_shape(const Shape& shape, const Quoting& quoting, bool is_key) {
    const bool raw = quoting.raw != Rules::nothing;
    const Spelling spell = [&](const CharacterSet& set) { return raw ? rules_.characters(set) : escaped(set); };
    std::vector<Rule> contents;
    for (const Subschema& pattern : shape.keyword("pattern"))
        contents.push_back(pattern_rule(rules_, pattern.text(), spell, pattern.where()));
    for (const Subschema& format : shape.keyword("format")) {
        const std::string pattern = pattern_of_format(format.text());
        if (contents.empty() && !pattern.empty())
            contents.push_back(pattern_rule(rules_, "^" + pattern + "$", spell, ""));
    }
    const uint32_t shortest = shape.least("minLength"), longest = shape.most("maxLength");
    if (shortest > 0 || longest != unbounded || (contents.empty() && !raw))
        contents.push_back(
            rules_.repeat(raw || is_key ? spell(CharacterSet::all()) : any_escaped(), shortest, longest));

    constexpr size_t most_conditions = 8;
    if (contents.size() > most_conditions) shape.parts.back().complain("one string has too many patterns");
    Rule rest = quoting.raw;
    for (const Rule content : contents) {
        const Rule closed = rules_.sequence({content, quoting.close});
        rest = rest == Rules::nothing ? closed : rules_.both(rest, closed);
    }
    return rules_.sequence({quoting.open, rest});
}

}  // namespace skiff::grammar
