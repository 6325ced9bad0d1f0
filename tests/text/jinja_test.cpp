#include <sstream>

#include "text/chat_support.h"
#include "text/jinja/value.h"

namespace skiff::test {
namespace {

Result<Segments> render(std::string_view source, const jinja::Limits& limits = {}) {
    SKIFF_ASSIGN(const auto parsed, jinja::Template::parse(source));
    return parsed.render([] { return jinja::Value::dict({}); }, {.limits = limits});
}

std::string repeat(std::string_view part, int count) {
    std::string text;
    for (int i = 0; i < count; ++i) text += part;
    return text;
}

// Applies `ns.x = step` many times, and then prints `result`.
std::string iterated(std::string_view start, std::string_view step, int count, std::string_view result = "0") {
    return fmt::format(
        "{{% set ns = namespace(x={}) %}}{{% for i in range({}) %}}{{% set ns.x = {} %}}{{% endfor %}}{{{{ {} }}}}",
        start, count, step, result);
}

TEST(Jinja, MatchesTransformersOnLanguageCases) {
    const Json conversation = read_text_data("chat_conversations.json")["language"];
    std::istringstream lines(must(read_file("tests/text/data/jinja_cases.jsonl")));
    int count = 0;
    for (std::string line; std::getline(lines, line); ++count) {
        const Json row = Json::parse(line);
        const auto source = row[0].get<std::string>();
        const auto outcome = render_chat(source, conversation);
        if (row[1].is_null()) {
            EXPECT_TRUE(fails_with(outcome, "line 1")) << source;
        } else {
            EXPECT_EQ(outcome ? plain_text(*outcome) : outcome.error().message, row[1].get<std::string>()) << source;
        }
    }
    EXPECT_GT(count, 100);
}

TEST(Jinja, ErrorsNameTheLineAndTheCause) {
    const std::pair<const char*, const char*> cases[] = {
        {"a\n{{ user.name }}", "line 2: 'user' is undefined"},
        {"{{ 'a\nb'\n + none }}", "line 3: '+' does not apply to string and none"},
        {"{% macro m() %}\n{{ 1 // 0 }}{% endmacro %}\n{{ m() }}", "line 2: division by zero"},
        {"{# a\nb #}\n{% for x in y %}\n\n", "line 3: the closing 'endfor' is missing"},
        {"\r\n{{ 1 | shout }}", "line 2: there is no filter named 'shout'"},
        {"{{ [1 2] }}", "line 1: expected ',' or ']', found '2'"},
        {"{{ [].append(1) }}", "line 1: 'append' would change a list"},
        {"\n{% for x in 3 %}{% endfor %}", "line 2: expected a value to iterate over, got int"},
        {"\n{{ raise_exception('Roles must alternate') }}", "line 2 refuses the input: Roles must alternate"},
    };
    for (const auto& [source, message] : cases) EXPECT_TRUE(fails_with(render(source), message)) << source;
}

TEST(Jinja, KeepsTrustByByte) {
    const Json conversation = Json::parse(R"({"messages": [{"role": "user", "content": " a<ß>\n"}],
                                              "variables": {"n": 7, "data": {"k": ["v", null]}}})");
    const std::pair<const char*, const char*> cases[] = {
        {"bos_token + u + eos_token", "<s>«a<ß>»</s>"},
        {"1 ~ n ~ '|' ~ (n + 1) ~ '|' ~ data", "1«7»|«8»|«{'k': ['v', None]}»"},
        {"('é[' + u + ']')[1:4]", "[«a<»"},
        {"('[' + u + ']')[::-1]", "]«>ß<a»["},
        {"('[' + u + ']')[2]", "«<»"},
        {"(' [' + messages[0].content) | trim", "[« a<ß>»"},
        {"('x' + u + 'x<y').split('<') | join('+')", "x«a»+«ß>»x+y"},
        {"u.join(['x', 'y'])", "x«a<ß>»y"},
        {"u.replace('ß', 'x') + 'y_z'.replace('_', u)", "«a<»x«>»y«a<ß>»z"},
        {"('ß' + u + 'x') | upper", "SS«A<SS>»X"},
        {"('<' + u) | escape", "&lt;«a&lt;ß&gt;»"},
        {"(u + '|') * 2", "«a<ß>»|«a<ß>»|"},
        {"('x' + messages[0].content + 'y\nz') | indent(1)", "x« a<ß>\n» y\n z"},
        {"'<%s>' % u + '<{}>'.format(u)", "<«a<ß>»><«a<ß>»>"},
        {"u.format()", "«a<ß>»"},
        {"data | tojson", R"(«{"k": ["v", null]}»)"},
        {"{'x': u, 'y': 1} | tojson(true)", R"({"x": «"a<\u00df>"», "y": 1})"},
        {"[1, 2] | tojson(separators=(u, u))", "«[»1«a<ß>»2«]»"},
        {"data | first", "«k»"},
        {"strftime_now('%Y') + strftime_now(u)", "2025«a<ß>»"},
        {"wrap(u)", "(«a<ß>»)"},
    };
    const std::string prelude = "{% set u = messages[0].content | trim %}{% macro wrap(x) %}({{ x }}){% endmacro %}";
    for (const auto& [expression, expected] : cases) {
        EXPECT_EQ(marked_text(must(render_chat(prelude + "{{ " + expression + " }}", conversation))), expected);
    }
}

TEST(Jinja, StrayBytesPassThrough) {
    EXPECT_EQ(plain_text(must(render("{{ ' a\xff\xe4 ' | trim | upper | reverse }}"))),
              "\xe4\xff"
              "A");
}

TEST(Jinja, BoundsNestingInTheSource) {
    const int many = 5000;
    for (const std::string& source :
         {"{{ " + repeat("(", many), "{{ " + repeat("[", many), "{{ " + repeat("not ", many), "{{ " + repeat("-", many),
          "{{ 1" + repeat(" + 1", many), "{{ a" + repeat(".b", many), "{{ a" + repeat("|f", many),
          "{{ " + repeat("1 if 0 else ", many), "{{ a" + repeat(" is f(a", many),
          repeat("{% if 1 %}", many) + "{% endif", "{% set " + repeat("(", many)}) {
        EXPECT_TRUE(fails_with(render(source + (source.starts_with("{{") ? " }}" : " %}")), "deeper than"))
            << source.substr(0, 30);
    }
    EXPECT_TRUE(fails_with(render(std::string((1 << 20) + 1, 'a')), "source is longer"));
    EXPECT_EQ(plain_text(must(render("{{ 0" + repeat(" + 1", 300) + " }}"))), "300");
}

TEST(Jinja, BoundsRecursion) {
    for (const char* source :
         {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "{% macro m(a=m()) %}{% endmacro %}{{ m() }}",
          "{% macro m() %}{% call m() %}{% endcall %}{% endmacro %}{{ m() }}",
          "{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "{{ 'a' | map(*['map'] * 1100) }}"}) {
        EXPECT_TRUE(fails_with(render(source), "recursion is deeper")) << source;
    }
    EXPECT_TRUE(fails_with(render(iterated("0", "[ns.x]", 1000)), "nested deeper"));
    EXPECT_TRUE(fails_with(render(iterated("0", "{'a': ns.x}", 1000)), "nested deeper"));
}

// The sanitizers' build finds leaks and deep destructors here.
TEST(Jinja, FreesCyclesAndLongChains) {
    EXPECT_EQ(plain_text(must(render(iterated("0", "[ns]", 2)))), "0");
    EXPECT_EQ(plain_text(must(render(iterated("0", "namespace(next=ns.x)", 50'000)))), "0");
    EXPECT_TRUE(fails_with(render(iterated("0", "loop", 1, "ns.x.last")), "after its end"));
}

TEST(Jinja, BoundsWorkAndMemory) {
    const jinja::Limits small{.steps = 200'000, .string_bytes = 1 << 16, .memory_bytes = 1 << 20};
    const std::pair<std::string, const char*> cases[] = {
        {"{% set r = range(999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps"},
        {iterated("0", "[ns.x, ns.x]", 100, "ns.x == ns.x"), "steps"},
        {iterated("0", "[ns.x, ns.x]", 100, "ns.x"), "output is longer"},
        {iterated("'a'", "ns.x + ns.x", 100), "output is longer"},
        {"{% for i in range(99) %}{{ 'a' * 1000 }}{% endfor %}", "output is longer"},
        {iterated("[0]", "ns.x + ns.x", 100), "memory"},
        {iterated("['a' * 9000]", "ns.x + [ns.x[0] ~ i]", 200), "memory"},
    };
    for (const auto& [source, cause] : cases) EXPECT_TRUE(fails_with(render(source, small), cause)) << source;
    // What has been freed no longer counts.
    EXPECT_TRUE(render(iterated("'a' * 9000", "ns.x ~ i", 300), small).ok());

    EXPECT_TRUE(fails_with(render("{{ 'ab' * 2 ** 62 }}"), "output is longer"));
    EXPECT_TRUE(fails_with(render("{{ 'a'.center(2 ** 62) }}"), "output is longer"));
    EXPECT_TRUE(fails_with(render("{{ [1] * 2 ** 62 }}"), "memory"));
    EXPECT_TRUE(fails_with(render("{{ '%99999999999d' % 1 }}"), "number in a format"));
}

TEST(Jinja, IntegersDoNotWrap) {
    const std::string prelude = "{% set top = 9223372036854775807 %}{% set bottom = -top - 1 %}";
    for (const char* expression : {"top + 1", "bottom - 1", "top * 2", "-bottom", "bottom // -1", "bottom | abs",
                                   "2 ** 63", "1e19 | int", "9223372036854775808"}) {
        EXPECT_TRUE(fails_with(render(prelude + "{{ " + expression + " }}"), "64 bits")) << expression;
    }
    EXPECT_EQ(plain_text(must(render(prelude + "{{ bottom % -1, range(top - 1, top, top) | length, 'ab'[bottom:top], "
                                               "'ab'[::bottom], 'ab'.zfill(bottom), [1] | batch(top) | list }}"))),
              "(0, 1, 'ab', 'b', 'ab', [[1]])");
}

TEST(Jinja, EveryCutOfATemplateEndsCleanly) {
    const std::string source =
        "{%- macro m(a, b={'k': [1.5e3, 0x1f]}) -%}{# c #}{% raw %}r{% endraw %}{{ a[1:] | d('\\u00e9') is not none }}"
        "{% for x, y in b.items() if x %}{% set z %}{{ y }}{% endset %}{% else %}{% endfor %}{% endmacro %}";
    for (size_t size = 2; size < source.size(); ++size) {
        EXPECT_TRUE(fails_with(render(source.substr(0, size)), "line 1: ")) << size;
    }
    EXPECT_TRUE(render(source).ok());
}

}  // namespace
}  // namespace skiff::test
