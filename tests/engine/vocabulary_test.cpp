#include "engine/vocabulary.h"

#include <sstream>

#include "base/files.h"
#include "gguf/writer.h"
#include "support/test_support.h"

namespace skiff {
namespace {

using test::fails_with;
using test::must;
using Strings = std::vector<std::string>;
using Tokens = std::vector<Token>;

Strings parts_ending_in(const std::string& text, std::string_view ending) {
    Strings parts;
    for (size_t begin = 0, end = 0; (end = text.find(ending, begin)) != std::string::npos;
         begin = end + ending.size()) {
        parts.push_back(text.substr(begin, end - begin));
    }
    return parts;
}

TEST(Vocabulary, MatchesThePublishedTokenizations) {
    SKIP_WITHOUT_SHARED("tokenizers");
    for (const std::string name : {"gpt-2.gguf", "llama-spm.gguf", "bert-bge.gguf"}) {
        const std::string path = test::shared_path("tokenizers/" + name);
        const Tokenizer tokenizer = must(load_tokenizer(must(ModelFile::open(path))));
        const Strings texts = parts_ending_in(must(read_file(path + ".inp")), "\n__ggml_vocab_test__\n");
        const Strings lines = parts_ending_in(must(read_file(path + ".out")), "\n");
        ASSERT_FALSE(texts.empty());
        ASSERT_EQ(texts.size(), lines.size());
        for (size_t i = 0; i < texts.size(); ++i) {
            Tokens expected;
            std::istringstream line(lines[i]);
            for (Token token = 0; line >> token;) expected.push_back(token);
            EXPECT_EQ(must(tokenizer.encode(texts[i], {.add_special = false})), expected) << name << ": " << texts[i];
            if (name == "bert-bge.gguf") continue;  // it forgets case and spacing
            EXPECT_EQ(tokenizer.decode(expected), texts[i]) << name;
        }
    }
}

class GgufVocabulary : public testing::Test {
protected:
    GgufVocabulary() {
        metadata.set("general.architecture", "llama");
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.tokens", Strings{"<unk>", "<s>", "</s>", "▁", "a", "aa", "<|user|>"});
        metadata.set("tokenizer.ggml.token_type", std::vector<int32_t>{2, 3, 3, 1, 1, 1, 3});
    }

    ModelFile open() const { return must(ModelFile::open(must(write_gguf(folder / "model.gguf", metadata, {}))[0])); }
    Tokens encode(std::string_view text) const { return must(must(load_tokenizer(open())).encode(text, {true, true})); }

    test::TemporaryFolder folder;
    Metadata metadata;
};

TEST_F(GgufVocabulary, KeysOverrideSentencePieceDefaults) {
    EXPECT_EQ(encode("aa"), (Tokens{1, 3, 5}));
    metadata.set("tokenizer.ggml.add_bos_token", false);
    metadata.set("tokenizer.ggml.add_eos_token", true);
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    EXPECT_EQ(encode("<|user|> aa"), (Tokens{6, 3, 5, 2}));
    metadata.set("general.name", "Phi-3 mini");
    EXPECT_EQ(encode("<|user|> aa"), (Tokens{6, 5, 2}));
    metadata.set("tokenizer.ggml.eot_token_id", uint32_t{6});
    EXPECT_TRUE(must(load_tokenizer(open())).is_end_of_generation(6));
}

TEST_F(GgufVocabulary, ThePreTokenizerSetsWhetherBosIsAdded) {
    metadata.set("tokenizer.ggml.model", "gpt2");
    EXPECT_TRUE(fails_with(load_vocabulary(open()), "tokenizer.ggml.merges"));
    metadata.set("tokenizer.ggml.merges", Strings{"a a"});
    metadata.set("tokenizer.ggml.bos_token_id", uint32_t{1});
    metadata.set("tokenizer.ggml.pre", "qwen2");
    EXPECT_EQ(encode("aaa"), (Tokens{5, 4}));
    metadata.set("tokenizer.ggml.pre", "llama-bpe");
    EXPECT_EQ(encode("aaa"), (Tokens{1, 5, 4}));
    metadata.set("tokenizer.ggml.pre", "novel-9");
    EXPECT_TRUE(fails_with(load_vocabulary(open()), "'novel-9' is not supported"));
}

TEST_F(GgufVocabulary, Gemma4MergesCharactersAndAlwaysAddsBos) {
    metadata.set("tokenizer.ggml.model", "gemma4");
    metadata.set("tokenizer.ggml.tokens", Strings{"<bos>", "▁", "a", "▁a", "aa", "\n", "\n\n", "<0xC3>", "<0xA9>"});
    metadata.set("tokenizer.ggml.token_type", std::vector<int32_t>{3, 1, 1, 1, 1, 1, 1, 6, 6});
    metadata.set("tokenizer.ggml.merges", Strings{"\n \n", "▁ a", "a a"});
    metadata.set("tokenizer.ggml.bos_token_id", uint32_t{0});
    metadata.set("tokenizer.ggml.add_bos_token", false);
    const Tokens tokens = encode("aa aa\n\n\né");
    EXPECT_EQ(tokens, (Tokens{0, 4, 3, 2, 6, 5, 7, 8}));
    EXPECT_EQ(must(load_tokenizer(open())).decode(std::span(tokens).subspan(1)), "aa aa\n\n\né");
}

TEST_F(GgufVocabulary, ReadsWordPiece) {
    metadata.set("tokenizer.ggml.model", "bert");
    metadata.set("tokenizer.ggml.tokens", Strings{"[UNK]", "[CLS]", "[SEP]", "▁e", "▁É", "▁E", "e"});
    metadata.set("tokenizer.ggml.token_type", std::vector<int32_t>{3, 3, 3, 1, 1, 1, 1});
    EXPECT_EQ(encode("Ée x"), (Tokens{1, 3, 6, 0, 2}));
    metadata.set("tokenizer.ggml.normalizer.lowercase", false);
    EXPECT_EQ(encode("Ée"), (Tokens{1, 4, 6, 2}));
    metadata.set("tokenizer.ggml.normalizer.strip_accents", true);
    metadata.set("tokenizer.ggml.seperator_token_id", uint32_t{0});
    EXPECT_EQ(encode("Ée"), (Tokens{1, 5, 6, 0}));
}

TEST_F(GgufVocabulary, PartsAPairWithTheEndAndTheSeparator) {
    metadata.set("tokenizer.ggml.add_eos_token", true);
    metadata.set("tokenizer.ggml.add_sep_token", true);
    metadata.set("tokenizer.ggml.seperator_token_id", uint32_t{6});
    const std::string_view texts[] = {"a", "aa"};
    EXPECT_EQ(must(must(load_tokenizer(open())).encode_joined(texts, false)).tokens, (Tokens{1, 3, 4, 2, 6, 3, 5, 2}));
}

TEST_F(GgufVocabulary, NamesWhatIsWrong) {
    metadata.set("tokenizer.ggml.eos_token_id", uint32_t{7});
    EXPECT_TRUE(fails_with(load_vocabulary(open()), "eos_token_id is 7, outside"));
    metadata.set("tokenizer.ggml.token_type", std::vector<int32_t>{1, 9});
    EXPECT_TRUE(fails_with(load_vocabulary(open()), "token 1 has the unknown type 9"));
    metadata.set("tokenizer.ggml.model", "none");
    EXPECT_TRUE(fails_with(load_vocabulary(open()), "no tokenizer"));
    metadata = {};
    metadata.set("general.architecture", "llama");
    EXPECT_TRUE(fails_with(load_vocabulary(open()), "no tokenizer"));
}

TEST_F(GgufVocabulary, AnEmptyTableHasNoTokensToNumber) {
    metadata.set("tokenizer.ggml.model", "none");
    const std::vector<StoredTensor> tensors = {
        tensor_from_bytes({"token_embd.weight", Format::f32, {int64_t{1} << 40, 0}}, {})};
    const ModelFile file = must(ModelFile::open(must(write_gguf(folder / "model.gguf", metadata, tensors))[0]));
    EXPECT_TRUE(fails_with(load_tokenizer_or_numbers(file), "no tokenizer"));
}

TEST_F(GgufVocabulary, GivesTheChatTemplate) {
    EXPECT_EQ(must(load_chat_template(open())), std::nullopt);
    metadata.set("tokenizer.chat_template", "{{ messages }}");
    EXPECT_EQ(must(load_chat_template(open())), "{{ messages }}");
}

}  // namespace
}  // namespace skiff
