#include <thread>

#include "text/chat_support.h"
#include "text/grammar_support.h"
#include "text/json.h"

namespace skiff::test {
namespace {

const GrammarCompiler& byte_compiler() {
    static const GrammarCompiler compiler(tokenizer_with({"<think>", "</think>"}));
    return compiler;
}

auto gbnf(std::string_view source) { return byte_compiler().from_gbnf(source); }
auto schema(const std::string& text) { return byte_compiler().from_json_schema(Json::parse(text)); }

std::string times(size_t count, std::string_view text) {
    std::string result;
    for (size_t i = 0; i < count; ++i) result += text;
    return result;
}

TEST(Gbnf, MatchesItsLanguageAndNoMore) {
    struct Case {
        const char* source;
        std::vector<std::string> good, bad;
    };
    const Case cases[] = {
        {R"(root ::= "a" | "b" "c"? |)", {"a", "b", "bc", ""}, {"c", "ac", "bcc"}},
        {R"(root ::= "ab"{2} [x-z]{1,2} "-"{2,} "!"{,1})", {"ababx--", "ababzy---!"}, {"abx--", "ababxyz--", "ababx-"}},
        {R"(root ::= [^a-c\]] [-\x41\u00e9-\U0001F600] .)", {"d-\n", "é😀é", "^A."}, {"a-x", "]-x", "d😁x", "d-\xFF"}},
        {"root ::= .*",
         {"\x7F\xC2\x80\xED\x9F\xBF\xF4\x8F\xBF\xBF"},
         {"\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xC2"}},
        {"# Sums\nroot ::= term # one\n  (\"+\" term)*\nterm ::=\n [0-9]+\n | \"(\" root \")\"",
         {"1+(23+4)"},
         {"1+", "(1"}},
        {R"(root ::= ("a"? "b"*)* "c")", {"c", "abbac"}, {"ab"}},
        {R"(root ::= ("a"?){2,3} "b")", {"b", "aaab"}, {"aaaab"}},
        {"root ::= \"a\" endless | \"b\"\nendless ::= \"c\" endless", {"b"}, {"ac"}},
    };
    for (const auto& [source, good, bad] : cases) {
        const auto grammar = must(gbnf(source));
        for (const std::string& text : good) EXPECT_TRUE(matches(grammar, text)) << source;
        for (const std::string& text : bad) EXPECT_FALSE(matches(grammar, text)) << source;
    }
}

TEST(Gbnf, ControlTokensMatchOnlyWhereTheyAreNamed) {
    EXPECT_FALSE(must(Constraint(must(gbnf("root ::= .*"))).allowed()).allows(first_control));
    Constraint constraint(must(gbnf(R"(root ::= <think> !<[258]>* </think> "a")")));
    EXPECT_FALSE(constraint.accept('<'));
    for (const Token token : {first_control, Token{'x'}, first_control, first_control + 1, Token{'a'}}) {
        const TokenMask mask = must(constraint.allowed());
        EXPECT_TRUE(mask.allows(token));
        EXPECT_FALSE(mask.allows(end_of_text));
        must(constraint.accept(token));
    }
    EXPECT_TRUE(must(constraint.allowed()).allows(end_of_text));
}

TEST(Gbnf, ErrorsNameTheCause) {
    const std::pair<std::string, const char*> cases[] = {
        {"", "no rule is called 'root'"},
        {"root ::= a\na ::= b", "line 2: 'b' is not defined"},
        {"root ::= \"a\"\nroot ::= \"b\"", "line 2: 'root' is defined twice"},
        {"root = \"a\"", "expected '::='"},
        {"root ::= \"a", "ends too soon"},
        {"root ::= (\"a\"", "expected ')'"},
        {"root ::= * \"a\"", "expected a string"},
        {"root ::= [z-a]", "backwards"},
        {R"(root ::= "\q")", "escape"},
        {R"(root ::= "\u12")", "4 hex digits"},
        {"root ::= \"a\"{3,2}", "least count"},
        {"root ::= \"a\"{99999999999}", "too large"},
        {"root ::= <none>", "no token <none>"},
        {"root ::= <[259]>", "below 259"},
        {"root ::= sum\nsum ::= \" \"? sum \"+\" | \"1\"", "'sum' is left-recursive"},
        {"root ::= \"a\" root", "no text can match"},
        {"root ::= " + times(5000, "("), "nested more than 100"},
    };
    for (const auto& [source, cause] : cases) EXPECT_TRUE(fails_with(gbnf(source), cause)) << source;
}

TEST(Constraint, AmbiguityAndLongRepeatsStayWithinBounds) {
    EXPECT_TRUE(
        matches(must(gbnf(R"x(root ::= "(" root ")" | "(" root "]" | "")x")), times(200, "(") + times(100, ")]")));
    std::string doubling = "root ::= r0\nr40 ::= \"a\"\n";
    for (int i = 0; i < 40; ++i) doubling += fmt::format("r{0} ::= r{1} \"+\" | r{1}\n", i, i + 1);
    EXPECT_TRUE(matches(must(gbnf(doubling)), "a+++"));
    EXPECT_TRUE(matches(must(gbnf(R"(root ::= "a" root | "")")), times(5000, "a")));
    EXPECT_TRUE(matches(must(gbnf(R"(root ::= (("a"{1,1000000}){1,1000000}){1,1000000})")), times(10, "a")));
}

TEST(Constraint, NestingAndWorkAreBounded) {
    Constraint ambiguous(must(gbnf("root ::= " + times(3000, "\"a\"? "))));
    EXPECT_TRUE(fails_with(accept_bytes(ambiguous, "aa"), "too ambiguous"));
    Constraint constraint(must(schema("{}")));
    EXPECT_TRUE(accept_bytes(constraint, times(128, "[")));
    EXPECT_TRUE(fails_with(accept_bytes(constraint, times(2000, "[")), "nested more than 1024"));
}

// Masks come from slices, tries and merged counts. Here each token is tried instead.
TEST(Constraint, MasksHoldExactlyTheTokensThatAreAccepted) {
    std::mt19937 random(1);
    const std::vector<std::string> parts = {"a",  "b", "c", "é", " ",   "1", "\"", "\\",
                                            "\n", ",", "[", "]", "\":", "{", "}"};
    std::set<std::string> pieces;
    while (pieces.size() < 200) {
        const bool plain = pieces.size() % 2 == 0;
        std::string piece;
        for (size_t size = 2 + random() % (plain ? 35 : 3); size > 0; --size)
            piece += parts[random() % (plain ? 5 : parts.size())];
        pieces.insert(piece);
    }
    const GrammarCompiler compiler(tokenizer_with({"<c>"}, pieces));
    for (const auto& grammar :
         {compiler.from_json_schema(
              Json::parse(R"({"items": {"type": "string", "minLength": 70, "maxLength": 160}, "minItems": 9})")),
          compiler.from_json_schema(Json::parse(R"({"properties": {"a": {"pattern": "^[^c]*$", "maxLength": 9}},
                                                    "required": ["a"], "additionalProperties": {"type": "array"}})")),
          compiler.from_gbnf(R"(root ::= ([^\n]{0,11} "\n" [a-c ]{60,})+)")}) {
        Constraint constraint(must(grammar));
        for (int step = 0; step < 50; ++step) {
            const TokenMask mask = must(constraint.allowed());
            for (Token token = 0; token <= compiler.tokenizer().size(); ++token)
                ASSERT_EQ(mask.allows(token), Constraint(constraint).accept(token).ok()) << step << ", " << token;
            must(constraint.accept(random_allowed(mask, compiler.tokenizer(), random)));
        }
    }
}

TEST(Constraint, ThreadsShareAGrammar) {
    const auto grammar = must(schema(R"({"items": {"maxLength": 99}})"));
    EXPECT_EQ(grammar, must(schema(R"({"items": {"maxLength": 99}})")));
    const std::jthread other([&] { EXPECT_TRUE(matches(grammar, "[\"" + times(99, "é") + "\"]")); });
    EXPECT_FALSE(matches(grammar, "[\"" + times(100, "é") + "\"]"));
}

TEST(Constraint, GoesOnWhenItsStatesAreDroppedForRoom) {
    const GrammarCompiler cramped(byte_compiler().tokenizer(), 0);
    const Json schema = Json::parse(R"({"properties": {"a": {"pattern": "^a+$", "maxLength": 20}}})");
    const auto grammar = must(cramped.from_json_schema(schema));
    EXPECT_TRUE(matches(grammar, "{\"a\": \"" + times(20, "a") + "\"}"));
    EXPECT_FALSE(matches(grammar, "{\"a\": \"" + times(21, "a") + "\"}"));
    EXPECT_NE(grammar, must(cramped.from_json_schema(schema)));
}

// tests/cli/test_constraints.py checks the same cases against other validators.
TEST(JsonSchema, AgreesWithTheCases) {
    std::istringstream lines(must(read_file("tests/text/data/schema_cases.jsonl")));
    for (std::string line; std::getline(lines, line);) {
        SCOPED_TRACE(line);
        const Json entry = Json::parse(line);
        const auto grammar = must(byte_compiler().from_json_schema(entry["schema"]));
        for (const int indent : {-1, 2}) {
            for (const Json& value : entry["valid"]) EXPECT_TRUE(matches(grammar, value.dump(indent)));
            for (const Json& value : entry["invalid"]) EXPECT_FALSE(matches(grammar, value.dump(indent)));
        }
    }
}

TEST(JsonSchema, AllowsOnlyWellFormedJson) {
    const auto any = must(schema("{}"));
    for (const char* text : {R"("\u00e9\ud83d\uDE00\/")", "-0.0E+10", "{ \"a\": [ ] }"})
        EXPECT_TRUE(matches(any, text));
    for (const char* text : {R"("\ud83d")", R"("\ude00")", R"("\x")", "\"\n\"", "01", "1.", "[1,]", "[  1]", "1 "})
        EXPECT_FALSE(matches(any, text));
    const auto open = must(schema(R"({"properties": {"a": {"const": 1}}, "additionalProperties": true})"));
    EXPECT_FALSE(matches(open, R"({"a":1,"\u0061":2})"));
}

TEST(JsonSchema, ReadsOlderDrafts) {
    const auto grammar = must(schema(R"({"items": [{"$ref": "#/definitions/a"}], "additionalItems": false,
        "definitions": {"a": {"type": "integer", "minimum": 1, "exclusiveMinimum": true}}})"));
    EXPECT_TRUE(matches(grammar, "[2]"));
    EXPECT_FALSE(matches(grammar, "[1]"));
    EXPECT_FALSE(matches(grammar, "[2,2]"));
}

TEST(JsonSchema, TakesWhatClientsWriteLoosely) {
    const auto grammar = must(schema(R"({"type": "integer, null", "enum": null, "not": null})"));
    EXPECT_TRUE(matches(grammar, "2"));
    EXPECT_TRUE(matches(grammar, "null"));
    EXPECT_FALSE(matches(grammar, "true"));
    EXPECT_FALSE(matches(must(schema(R"({"const": null})")), "2"));
}

TEST(JsonSchema, LongKeywordsCountEachTimeTheyAreUsed) {
    const std::string uses = R"({"anyOf": [)" + times(1000, R"({"$ref": "#/a"},)") + R"(false], "a": {)";
    for (const std::string& keyword : {R"("required": [)" + times(2000, R"("a",)") + R"("a"])",
                                       R"("type": [)" + times(2000, R"("null",)") + R"("null"])",
                                       R"("maxItems": 1, "prefixItems": [)" + times(2000, "true,") + "true]",
                                       R"("pattern": "[)" + times(128'000, "a") + R"(]")"})
        EXPECT_TRUE(fails_with(schema(uses + keyword + "}}"), "steps to read")) << keyword.substr(0, 20);
}

TEST(JsonSchema, ErrorsNameTheKeywordAndItsPath) {
    const std::pair<std::string, const char*> cases[] = {
        {R"({"properties": {"a/b": {"items": {"uniqueItems": true}}}})",
         "#/properties/a~1b/items/uniqueItems: the keyword 'uniqueItems' is not supported"},
        {R"({"anyOf": [true, {"not": {"const": 1}}]})", "#/anyOf/1/not"},
        {R"({"oneOf": [{"type": "number"}, {"type": "integer"}]})", "#/oneOf: the keyword 'oneOf'"},
        {R"({"pattern": "^(?=a)a$"})", "#/pattern: lookarounds"},
        {R"({"pattern": "(a)\\1"})", "\\1 is not supported"},
        {R"({"pattern": "a^b"})", "only at the start"},
        {R"({"pattern": "(a"})", "expected ')'"},
        {R"({"type": "text"})", "#/type: \"text\" is not a type"},
        {R"({"maxLength": -1})", "#/maxLength: it must be a whole number"},
        {R"({"multipleOf": 4096})", "#/multipleOf"},
        {R"({"minProperties": 2})", "#/minProperties"},
        {R"({"required": "a"})", "#/required: it must be an array"},
        {R"({"items": 3})", "#/items: a schema must be"},
        {R"({"$ref": "other.json"})", "only references within"},
        {R"({"$ref": "#/$defs/a"})", "leads nowhere"},
        {R"({"$ref": "#"})", "loop"},
        {R"({"type": "integer", "minimum": 2, "maximum": 1})", "no text can match"},
        {times(200, R"({"items":)") + "{}" + times(200, "}"), "nested more than 128"},
        {R"({"allOf": [)" + times(40, R"({"anyOf": [{}, {}, {}]},)") + "{}]}", "steps to read"},
    };
    for (const auto& [text, cause] : cases) EXPECT_TRUE(fails_with(schema(text), cause)) << text;
    EXPECT_TRUE(fails_with(parse_bounded_json(times(100000, "["), "it"), "nested more than 128"));
    EXPECT_TRUE(fails_with(parse_bounded_json("{\n]", "it"), "line 2"));
}

}  // namespace
}  // namespace skiff::test
