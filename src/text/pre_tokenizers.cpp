// The pre-tokenizers that GGUF files name. Each pattern is the one that its models were trained with.
#include <algorithm>

#include "base/utf8.h"
#include "text/pre_tokenizer_name.h"
#include "text/word_splitter.h"

namespace skiff {
namespace {

struct Family {
    std::vector<std::string_view> names;
    std::vector<std::string> patterns;
    bool ignore_merges = false;
    bool usually_adds_bos = false;
    std::vector<std::string> spelled_patterns;  // after the others; see SplitRule::sees_spelling
};

std::vector<Family> families() {
    const std::string contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
    const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
    const std::string digit = R"(\p{N})";
    const std::string up_to_three_digits = R"(\p{N}{1,3})";
    const std::string spaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
    const std::string gpt2 = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

    const auto like_gpt4 = [&](const std::string& number) {
        return fmt::format(R"({}|{}\p{{L}}+|{}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{})", contraction, lead, number, spaces);
    };
    // A word also ends where lower case turns to upper.
    const auto like_gpt4o = [&](const std::string& suffix, const std::string& number) {
        return fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{5})", lead,
                           R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", suffix, number,
                           spaces);
    };

    // As GPT-4o's, but Chinese characters stand apart and a slash does not follow a line's end.
    const std::string kimi =
        fmt::format(R"(\p{{sc:Han}}+|{0}{1}*{2}+{3}?|{0}{1}+{2}*{3}?|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{5})", lead,
                    R"((?:(?!\p{sc:Han})[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]))",
                    R"((?:(?!\p{sc:Han})[\p{Ll}\p{Lm}\p{Lo}\p{M}]))", contraction, up_to_three_digits, spaces);
    // Hangul, wide punctuation, Bopomofo, and Chinese with Japanese.
    const std::string youtu_scripts =
        R"([\x{AC00}-\x{D7A3}\x{3131}-\x{318E}]+|[！…“”‘’—：；，\x{3001}-\x{303F}\x{FE30}-\x{FE4F}]+|)"
        R"([\x{3105}-\x{312F}]+|[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+)";
    const std::string bloom = R"( ?[^(\s|.,!?…。，、।۔،)]+)";
    const std::string deepseek_scripts = R"([\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+)";
    // Cased letters, less the ranges that DeepSeek's list of them leaves out.
    const std::string deepseek_letters =
        R"(\s?[^\P{L&})"
        R"(\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C88}\x{2D00}-\x{2D2D}\x{A790}-\x{AB68}\x{10570}-\x{105BC}\x{16E40}-\x{1DF1E}]+)";
    const std::string deepseek_punctuation =
        R"(\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+)";
    const std::string deepseek_v3 =
        R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|)" + spaces;

    return {
        {{"default"}, {R"([\p{P}$+<=>^~|]+)", gpt2, R"(\p{N}+)", "[0-9]{3}"}},
        {{"gpt-2", "phi-2", "mpt", "olmo", "jais", "gigachat", "mellum", "exaone4", "a.x-4.0", "trillion",
          "granite-docling", "roberta-bpe"},
         {gpt2}},
        {{"starcoder", "smollm", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"}, {digit, gpt2}},
        {.names = {"falcon"},
         .patterns = {R"([\p{P}$+<=>^~|`]+)", gpt2},
         .spelled_patterns = {R"(\p{N}+)", "[0-9]{3}"}},
        {{"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2", "jina-v5-nano"},
         {like_gpt4(up_to_three_digits)},
         true,
         true},
        {{"glm4", "chatglm-bpe", "dbrx", "smaug-bpe"}, {like_gpt4(up_to_three_digits)}},
        {{"qwen2", "deepseek-r1-qwen", "stablelm2", "hunyuan", "megrez", "kormo", "grok-2", "solar-open", "bailingmoe",
          "bailingmoe2", "llada-moe", "f2llmv2"},
         {like_gpt4(digit)}},
        {{"qwen35"}, {contraction + "|" + lead + R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|)" + spaces}},
        {{"seed-coder"}, {contraction + "|" + lead + R"(\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|)" + spaces}},
        {{"minicpm5"}, {up_to_three_digits, like_gpt4(R"(\p{N}+)")}, true},
        {{"gpt-4o", "llama4", "minimax-m2", "kanana2", "talkie"}, {like_gpt4o(contraction + "?", up_to_three_digits)}},
        {{"tekken"}, {like_gpt4o("", digit)}, true, true},
        {{"youtu"}, {youtu_scripts, like_gpt4o(contraction + "?", digit)}, true},
        {{"kimi-k2"}, {kimi}, true},
        {{"deepseek-llm"},
         {R"([\r\n])", deepseek_letters, deepseek_punctuation, R"(\s+$)", deepseek_scripts, R"(\p{N}+)"}},
        {{"deepseek-coder"}, {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", deepseek_scripts, digit}},
        {{"deepseek-v3", "hunyuan-dense", "joyai-llm"},
         {up_to_three_digits, R"([\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+)", deepseek_v3}},
        {{"bloom", "poro-chat", "gpt3-finnish"}, {bloom}},
        {{"viking"}, {bloom, digit}},
    };
}

Result<std::vector<std::string_view>> probe_words(const PreTokenizer& pre_tokenizer) {
    SKIFF_ASSIGN(const WordSplitter splitter, WordSplitter::create(pre_tokenizer.rules));
    return splitter.split(tokenizer_probe());
}

}  // namespace

std::string_view tokenizer_probe() {
    return "Hello world! It's DON'T we'LL they're camelCase HTTPServer x_1 a/b //\n/c `code` $5+<=>^~|\n\n"
           "1 12 123 1234 1234567 3.14159 a1b22 ²½ ٣٤٥٦ (brackets) [x]{y} ...\r\n\r\n  two   three\t\ttabs \n "
           "café naïve Привет мир नमस्ते दुनिया สวัสดี 你好，世界。abc中文def こんにちは カタカナ 한국어 “quoted” 🙂🦙 end "
           " ";
}

Result<std::string_view> pre_tokenizer_name(const PreTokenizer& pre_tokenizer) {
    SKIFF_ASSIGN(const auto words, probe_words(pre_tokenizer));
    std::string_view best;
    int best_likeness = -1;
    for (const Family& family : families()) {
        SKIFF_ASSIGN(const PreTokenizer known, named_pre_tokenizer(family.names[0]));
        SKIFF_ASSIGN(const auto known_words, probe_words(known));
        const bool same_rules = std::ranges::equal(pre_tokenizer.rules, family.patterns, {}, &SplitRule::pattern);
        const int likeness = 2 * same_rules + (known.ignore_merges == pre_tokenizer.ignore_merges);
        if (known_words == words && likeness > best_likeness) best = family.names[0], best_likeness = likeness;
    }
    if (best.empty()) return fail("GGUF has no name for the way that this tokenizer cuts text into words");
    return best;
}

Result<PreTokenizer> named_pre_tokenizer(std::string_view name) {
    for (const Family& family : families()) {
        if (std::ranges::find(family.names, name) == family.names.end()) continue;
        PreTokenizer result{.ignore_merges = family.ignore_merges, .usually_adds_bos = family.usually_adds_bos};
        for (const std::string& pattern : family.patterns) result.rules.push_back({pattern});
        for (const std::string& pattern : family.spelled_patterns)
            result.rules.push_back({.pattern = pattern, .sees_spelling = true});
        return result;
    }
    return fail("the pre-tokenizer '{:.60}' is not supported", replace_invalid_utf8(name));
}

}  // namespace skiff
