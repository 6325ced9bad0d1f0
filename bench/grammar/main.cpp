// Times grammars on a model's vocabulary: bench_grammar MODEL. Each text is new, and must be allowed to its end.
#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "engine/vocabulary.h"
#include "text/reply/chat_format.h"

namespace skiff {
namespace {

using Json = nlohmann::ordered_json;
using Clock = std::chrono::steady_clock;

constexpr int warming_texts = 20, timed_texts = 100, tool_count = 30;

constexpr const char* people_schema = R"({"type": "array", "items": {"type": "object", "properties": {
    "name": {"type": "string", "maxLength": 60}, "age": {"type": "integer", "minimum": 0, "maximum": 150},
    "born": {"type": "string", "format": "date"}, "tags": {"type": "array", "items": {"enum": ["red", "green"]}},
    "story": {"type": "string", "maxLength": 65536}}, "required": ["name", "age"]}})";

constexpr const char* sums_grammar = R"x(root ::= (name " = " sum "  # " [^\n]* "\n")+
sum ::= term (" " [-+*] " " term)*
term ::= name | [0-9]+ | "(" sum ")"
name ::= [a-z]+)x";

class Texts {
public:
    explicit Texts(const Tokenizer& tokenizer) {
        for (Token token = 0; token < tokenizer.size(); ++token) {
            const std::string_view bytes = tokenizer.bytes(token);
            const auto is_letter = [](char byte) { return byte >= 'a' && byte <= 'z'; };
            if (bytes.size() > 1 && bytes.size() < 16 && bytes[0] == ' ' &&
                std::ranges::all_of(bytes.substr(1), is_letter))
                words_.emplace_back(bytes.substr(1));
        }
        if (words_.empty()) words_.emplace_back("word");
    }

    size_t below(size_t limit) { return random_() % limit; }

    std::string words(size_t most) {
        std::string text = words_[below(words_.size())];
        for (size_t more = below(most); more > 0; --more) text += " " + words_[below(words_.size())];
        return text;
    }

    Json person() {
        return {{"name", words(3)},
                {"age", below(151)},
                {"born", fmt::format("{}-{:02}-{:02}", 1900 + below(125), 1 + below(12), 1 + below(28))},
                {"tags", std::vector<std::string>(below(3), below(2) ? "red" : "green")},
                {"story", words(40)}};
    }

    std::string people() { return Json::array({person(), person()}).dump(below(2) ? 2 : -1); }

    std::string sums() {
        std::string sum = std::to_string(below(1000));
        for (size_t more = below(6); more > 0; --more) sum = fmt::format("({} + {})", words(1), sum);
        return fmt::format("{} = {}  # {}\n", words(1), sum, words(20));
    }

    std::string call() {
        return fmt::format("{}\n<tool_call>\n{{\"name\": \"tool{}\", \"arguments\": {}}}\n</tool_call>", words(30),
                           below(tool_count), person().dump());
    }

private:
    std::mt19937 random_{1};
    std::vector<std::string> words_;
};

double microseconds_since(Clock::time_point start) {
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

using Compile = std::function<Result<std::shared_ptr<const Grammar>>()>;

Status time_case(std::string_view name, const Tokenizer& tokenizer, const Compile& compile,
                 const std::function<std::string()>& next_text) {
    const Clock::time_point start = Clock::now();
    SKIFF_ASSIGN(const std::shared_ptr<const Grammar> grammar, compile());
    const double compiling = microseconds_since(start);
    std::vector<double> cold, warm;
    for (int round = 0; round < warming_texts + timed_texts; ++round) {
        SKIFF_ASSIGN(std::vector<Token> tokens, tokenizer.encode(next_text(), {.add_special = false}));
        tokens.push_back(tokenizer.end_of_generation_tokens()[0]);
        Constraint constraint(grammar);
        for (const Token token : tokens) {
            const Clock::time_point before = Clock::now();
            SKIFF_ASSIGN(const TokenMask mask, constraint.allowed());
            if (!mask.allows(token)) return fail("{}: token {} is not in the mask", name, token);
            SKIFF_TRY(constraint.accept(token));
            if (round == 0 || round >= warming_texts) (round == 0 ? cold : warm).push_back(microseconds_since(before));
        }
    }
    const auto mean = [](const std::vector<double>& times) {
        return std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(times.size());
    };
    std::ranges::sort(warm);
    fmt::print("| {} | {:.0f} | {:.0f} | {:.1f} | {:.1f} |\n", name, compiling, mean(cold), mean(warm),
               warm[warm.size() * 99 / 100]);
    return {};
}

Status time_grammars(const std::string& path) {
    SKIFF_ASSIGN(const ModelFile file, ModelFile::open(path));
    SKIFF_ASSIGN(const Tokenizer tokenizer, load_tokenizer(file));
    if (tokenizer.end_of_generation_tokens().empty()) return fail("no token ends generation");
    const GrammarCompiler compiler(tokenizer);
    const Clock::time_point start = Clock::now();
    SKIFF_TRY(compiler.from_gbnf("root ::= ."));
    fmt::print("{} tokens, indexed in {:.0f} ms. Times are in µs.\n\n", tokenizer.size(),
               microseconds_since(start) / 1e3);
    fmt::print(
        "| Grammar | Compiling | A token, first text | A token, warm | 99th percentile |\n|---|---|---|---|---|\n");

    Texts texts(tokenizer);
    const Json schema = Json::parse(people_schema), messages = Json::parse(R"([{"role": "user", "content": "Hi"}])");
    Json tools;
    for (int i = 0; i < tool_count; ++i)
        tools.push_back({{"function", {{"name", fmt::format("tool{}", i)}, {"parameters", schema["items"]}}}});
    SKIFF_ASSIGN(const ChatFormat format, ChatFormat::create("{{ messages[0].content }}", compiler));
    const auto for_tools = [&]() -> Result<std::shared_ptr<const Grammar>> {
        SKIFF_ASSIGN(const PreparedChat chat, format.prepare({.messages = &messages, .tools = &tools}));
        return chat.grammar;
    };
    const auto people = [&] { return texts.people(); };
    SKIFF_TRY(time_case("Any JSON", tokenizer, [&] { return compiler.from_json_schema(Json::object()); }, people));
    SKIFF_TRY(time_case(
        "A schema with lengths, ranges and dates", tokenizer, [&] { return compiler.from_json_schema(schema); },
        people));
    SKIFF_TRY(time_case(
        "Recursive GBNF", tokenizer, [&] { return compiler.from_gbnf(sums_grammar); }, [&] { return texts.sums(); }));
    return time_case(fmt::format("Prose, then one of {} tools", tool_count), tokenizer, for_tools,
                     [&] { return texts.call(); });
}

}  // namespace
}  // namespace skiff

int main(int count, char** arguments) {
    const skiff::Status status =
        count == 2 ? skiff::time_grammars(arguments[1]) : skiff::fail("usage: bench_grammar MODEL");
    if (!status) fmt::print(stderr, "error: {}\n", status.error().message);
    return status ? 0 : 1;
}
