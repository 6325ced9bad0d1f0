#include "text/tokenizer_json.h"

#include <map>

#include "base/files.h"
#include "support/test_support.h"
#include "text/pre_tokenizer_name.h"
#include "text/tokenizer.h"
#include "text/word_splitter.h"

namespace skiff {
namespace {

using test::fails_with;
using test::must;
using Tokens = std::vector<Token>;

const std::string byte_level_json = R"("pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false})";

class TokenizerJson : public testing::Test {
protected:
    void write(const std::string& name, std::string_view text) {
        must(write_file(folder / name, std::as_bytes(std::span(text))));
    }

    Result<Vocabulary> read(const std::string& stages, const std::string& model_options = "") {
        write("tokenizer.json", R"({
            "added_tokens": [{"id": 11, "content": "<s>", "special": true},
                             {"id": 12, "content": "</s>", "special": true, "lstrip": true, "rstrip": true},
                             {"id": 14, "content": "<tool>", "special": false}],
            "model": {"vocab": {"a": 0, "b": 1, "ab": 2, "Ġ": 3, "1": 4, "11": 5, "▁": 6, "▁a": 7, "<0x21>": 8,
                                "Ã": 9, "©": 10},
                      "merges": ["a b", ["1", "1"], "▁ a"])" +
                                    model_options + "}, " + stages + "}");
        return read_folder_vocabulary(folder.path());
    }

    Tokens encode(const std::string& stages, std::string_view text, const std::string& model_options = "") {
        return must(must(Tokenizer::create(must(read(stages, model_options)))).encode(text, {true, true}));
    }

    test::TemporaryFolder folder;
};

TEST_F(TokenizerJson, ReadsByteLevelBpe) {
    EXPECT_EQ(encode(byte_level_json, "ab 11<tool> a \t</s>\n b"), (Tokens{2, 3, 5, 14, 3, 0, 12, 1}));
    EXPECT_EQ(encode(R"("pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": true})", "a<s> b"),
              (Tokens{3, 0, 11, 3, 1}));
    EXPECT_EQ(encode(R"("normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                         {"type": "Digits", "individual_digits": true},
                         {"type": "Split", "pattern": {"Regex": "b$"}, "behavior": "Isolated"},
                         {"type": "Split", "pattern": {"String": "."}, "behavior": "Removed"},
                         {"type": "ByteLevel", "use_regex": false}]})",
                     "11abe\u0301.ab"),
              (Tokens{4, 4, 2, 9, 10, 0, 1}));
}

// As in Falcon's. The second byte of this fraction is spelled as a number, and the first as a letter.
TEST_F(TokenizerJson, StepsAfterByteLevelSeeTheSpelling) {
    const Vocabulary vocabulary = must(read(R"("pre_tokenizer": {"type": "Sequence", "pretokenizers": [
        {"type": "Punctuation", "behavior": "Contiguous"},
        {"type": "ByteLevel", "add_prefix_space": false}, {"type": "Digits", "individual_digits": false},
        {"type": "Split", "pattern": {"Regex": "[0-9][0-9][0-9]"}, "behavior": "Isolated"}]})"));
    for (const PreTokenizer& rules : {vocabulary.pre_tokenizer, must(named_pre_tokenizer("falcon"))}) {
        EXPECT_EQ(must(must(WordSplitter::create(rules.rules)).split("é 12345 ½")),
                  (std::vector<std::string_view>{"é", " ", "123", "45", " \xC2", "\xBD"}));
    }
    EXPECT_EQ(must(pre_tokenizer_name(vocabulary.pre_tokenizer)), "falcon");
}

TEST_F(TokenizerJson, ReadsBpeWithMarkedSpaces) {
    const std::string llama2 = R"("normalizer": {"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})";
    const auto metaspace = [](const std::string& scheme) {
        return R"("pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": ")" + scheme + "\"}";
    };
    EXPECT_EQ(encode(llama2, " a!<s>a", R"(, "byte_fallback": true)"), (Tokens{6, 7, 8, 11, 7}));
    EXPECT_EQ(encode(metaspace("always"), " a<s>a"), (Tokens{7, 11, 7}));
    EXPECT_EQ(encode(metaspace("first"), "a<s>a"), (Tokens{7, 11, 0}));
    EXPECT_EQ(encode(metaspace("never"), "a a"), (Tokens{0, 7}));
}

TEST_F(TokenizerJson, TheTemplateDecidesWhatIsAdded) {
    const std::string stages = byte_level_json + R"(, "post_processor": {"type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [11]}}})";
    write("tokenizer_config.json", R"({"add_eos_token": true, "eos_token": "</s>"})");
    EXPECT_EQ(encode(stages, "a"), (Tokens{11, 0}));
    EXPECT_EQ(encode(byte_level_json, "a"), (Tokens{0, 12}));
}

TEST_F(TokenizerJson, GathersSpecialTokensFromTheOtherFiles) {
    write("tokenizer_config.json", R"({"eos_token": {"content": "</s>"}, "bos_token": null,
        "added_tokens_decoder": {"15": {"content": "<done>", "special": true}}})");
    write("special_tokens_map.json", R"({"bos_token": "<s>"})");
    write("generation_config.json", R"({"bos_token_id": 0, "eos_token_id": [15, 50256], "suppress_tokens": [3]})");
    const Tokenizer tokenizer = must(Tokenizer::create(must(read(byte_level_json))));
    EXPECT_EQ(tokenizer.bos_text(), "<s>");
    EXPECT_EQ(tokenizer.eos_text(), "</s>");
    const auto ends = tokenizer.end_of_generation_tokens();
    EXPECT_EQ(Tokens(ends.begin(), ends.end()), (Tokens{12, 15}));
    EXPECT_TRUE(std::ranges::equal(tokenizer.suppressed_tokens(), Tokens{3}));
}

TEST_F(TokenizerJson, NamesWhatItDoesNotSupport) {
    EXPECT_TRUE(fails_with(read(byte_level_json, R"(, "type": "Unigram")"), "model: 'Unigram' is not supported"));
    EXPECT_TRUE(fails_with(read(byte_level_json, R"(, "type": "WordPiece")"), "only after 'BertPreTokenizer'"));
    EXPECT_TRUE(
        fails_with(read(byte_level_json + R"(, "normalizer": {"type": "BertNormalizer"})"), "only with 'WordPiece'"));
    EXPECT_TRUE(fails_with(read(byte_level_json, R"(, "end_of_word_suffix": "</w>")"), "'end_of_word_suffix'"));
    EXPECT_TRUE(fails_with(read(byte_level_json, R"(, "dropout": 0.1)"), "'dropout'"));
    EXPECT_TRUE(fails_with(read(R"("normalizer": {"type": "NFKC"})"), "normalizer: 'NFKC'"));
    EXPECT_TRUE(fails_with(read(R"("pre_tokenizer": {"type": "Whitespace"})"), "pre_tokenizer: 'Whitespace'"));
    EXPECT_TRUE(fails_with(read(R"("pre_tokenizer": null)"), "only with 'ByteLevel'"));
    EXPECT_TRUE(fails_with(read(byte_level_json + R"(, "post_processor": {"type": "Novel"})"), "'Novel'"));
    EXPECT_TRUE(fails_with(read(byte_level_json + R"(, "decoder": {"type": "CTC"})"), "decoder: 'CTC'"));
}

TEST_F(TokenizerJson, RefusesDamagedFiles) {
    EXPECT_TRUE(fails_with(read_folder_vocabulary(folder.path()), "has no tokenizer.json"));
    const std::map<std::string, std::string> causes = {
        {R"({"model": {"vo)", "parse error"},
        {"<!DOCTYPE html>", "parse error"},
        {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
        {std::string(50'000, '[') + std::string(50'000, ']'), "not a JSON object"},
        {"{}", "key 'model' not found"},
        {R"({"model": {"vocab": [], "merges": []}})", "model: malformed"},
        {R"({"model": {"vocab": {"a": 4000000000}, "merges": []}})", "the id of 'a'"},
        {R"({"model": {"vocab": {"a": 0, "b": 0}, "merges": []}})", "two pieces have the id 0"},
        {R"({"model": {"vocab": {"a": 0}, "merges": ["aa"]}})", "'aa' is not two pieces"},
    };
    for (const auto& [text, cause] : causes) {
        write("tokenizer.json", text);
        EXPECT_TRUE(fails_with(read_folder_vocabulary(folder.path()), cause));
    }
    write("tokenizer_config.json", R"({"eos_token": "<gone>"})");
    EXPECT_TRUE(fails_with(read(byte_level_json), "tokenizer_config.json: the eos_token '<gone>'"));
}

TEST_F(TokenizerJson, FindsTheChatTemplate) {
    EXPECT_EQ(must(read_folder_chat_template(folder.path())), std::nullopt);
    write("chat_template.json", R"({"chat_template": "processor's"})");
    EXPECT_EQ(must(read_folder_chat_template(folder.path())), "processor's");
    write("tokenizer_config.json", R"({"chat_template": "plain"})");
    EXPECT_EQ(must(read_folder_chat_template(folder.path())), "plain");
    write("tokenizer_config.json",
          R"({"chat_template": [{"name": "rag", "template": "other"}, {"name": "default", "template": "named"}]})");
    EXPECT_EQ(must(read_folder_chat_template(folder.path())), "named");
    write("chat_template.jinja", "file");
    EXPECT_EQ(must(read_folder_chat_template(folder.path())), "file");
}

}  // namespace
}  // namespace skiff
