#include "base/files.h"
#include "support/test_support.h"
#include "text/tokenizer.h"
#include "text/tokenizer_json.h"

namespace skiff {
namespace {

using test::fails_with;
using test::must;
using Tokens = std::vector<Token>;

Tokenizer word_piece(const std::string& normalizer_options = "", const std::string& sentence_settings = "{}") {
    const test::TemporaryFolder folder;
    const std::string json = R"({
        "added_tokens": [{"id": 0, "content": "[UNK]", "special": true}, {"id": 1, "content": "[CLS]", "special": true},
                         {"id": 2, "content": "[SEP]", "special": true}],
        "normalizer": {"type": "BertNormalizer")" +
                             normalizer_options + R"(},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
                  "max_input_chars_per_word": 5,
                  "vocab": {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "a": 3, "ab": 4, "##a": 5, "##b": 6, "##bc": 7, "$": 8,
                            "中": 9, "##中": 10, "Á": 11, "á": 12}}})";
    must(write_file(folder / "tokenizer.json", std::as_bytes(std::span(json))));
    must(write_file(folder / "sentence_bert_config.json", std::as_bytes(std::span(sentence_settings))));
    return must(Tokenizer::create(must(read_folder_vocabulary(folder.path()))));
}

Tokens bare(const Tokenizer& tokenizer, std::string_view text) {
    return must(tokenizer.encode(text, {.add_special = false}));
}

TEST(WordPiece, TakesTheLongestPieceAndNeverGoesBack) {
    const Tokenizer tokenizer = word_piece();
    EXPECT_EQ(bare(tokenizer, "abbc aa"), (Tokens{4, 7, 3, 5}));
    EXPECT_EQ(bare(tokenizer, "abc a"), (Tokens{0, 3}));
    EXPECT_EQ(bare(tokenizer, "b a▁a"), (Tokens{0, 0}));
    EXPECT_EQ(bare(tokenizer, "aaaaa aaaaaa"), (Tokens{3, 5, 5, 5, 5, 0}));
    EXPECT_EQ(tokenizer.decode(Tokens{1, 4, 7, 3, 2}), "abbc a");
}

TEST(WordPiece, NormalizesAsTheFileSays) {
    EXPECT_EQ(bare(word_piece(), "Á\u200Bb\u00A0a$a中"), (Tokens{4, 3, 8, 3, 9}));
    EXPECT_EQ(bare(word_piece(R"(, "lowercase": false)"), "Á"), (Tokens{11}));
    EXPECT_EQ(bare(word_piece(R"(, "lowercase": false)", R"({"do_lower_case": true})"), "Á"), (Tokens{12}));
    EXPECT_EQ(bare(word_piece(R"(, "strip_accents": false)"), "Á"), (Tokens{12}));
    EXPECT_EQ(bare(word_piece(R"(, "handle_chinese_chars": false)"), "a中"), (Tokens{3, 10}));
    EXPECT_EQ(bare(word_piece(R"(, "clean_text": false)"), "a\u200Bb"), (Tokens{0}));
    EXPECT_TRUE(fails_with(word_piece().encode("a\xFF"), "not UTF-8"));
}

TEST(WordPiece, JoinsAPairWhoseTextsCannotSpellTheSeparator) {
    const std::string_view texts[] = {"a a", "[SEP]"};
    const JoinedTexts joined = must(word_piece().encode_joined(texts, false));
    EXPECT_EQ(joined.tokens, (Tokens{1, 3, 3, 2, 0, 0, 0, 2}));
    EXPECT_EQ(joined.second_text, 4);
}

}  // namespace
}  // namespace skiff
