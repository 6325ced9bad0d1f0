#include "text/tokenizer.h"

#include <algorithm>
#include <cmath>

#include "support/test_support.h"
#include "text/pieces.h"
#include "text/word_splitter.h"

namespace skiff {
namespace {

using test::fails_with;
using test::must;
using Strings = std::vector<std::string>;
using Tokens = std::vector<Token>;

Token add_piece(Vocabulary& vocabulary, const std::string& piece, TokenType type = TokenType::normal) {
    vocabulary.pieces.push_back(piece);
    vocabulary.types.push_back(type);
    return static_cast<Token>(vocabulary.pieces.size() - 1);
}

// Each byte is the token of its own value.
Vocabulary byte_level(const Strings& merges, std::string_view pre_tokenizer = "gpt-2") {
    Vocabulary vocabulary{.pre_tokenizer = must(named_pre_tokenizer(pre_tokenizer))};
    for (int byte = 0; byte < 256; ++byte) {
        std::string piece;
        append_byte_spelling(piece, std::string(1, static_cast<char>(byte)));
        add_piece(vocabulary, piece);
    }
    for (const std::string& merge : merges) {
        vocabulary.merges.push_back(must(parse_merge(merge)));
        add_piece(vocabulary, vocabulary.merges.back().first + vocabulary.merges.back().second);
    }
    vocabulary.bos = add_piece(vocabulary, "<|im_start|>", TokenType::control);
    vocabulary.eos = add_piece(vocabulary, "<|im_end|>", TokenType::control);
    return vocabulary;
}

// Earlier pieces score higher.
Vocabulary sentencepiece(const Strings& pieces, bool with_bytes = true) {
    Vocabulary vocabulary{.kind = VocabularyKind::sentencepiece, .space_prefix = SpacePrefix::every_run};
    vocabulary.unknown = add_piece(vocabulary, "<unk>", TokenType::unknown);
    vocabulary.bos = add_piece(vocabulary, "<s>", TokenType::control);
    vocabulary.eos = add_piece(vocabulary, "</s>", TokenType::control);
    for (const std::string& piece : pieces) add_piece(vocabulary, piece);
    for (int byte = 0; with_bytes && byte < 256; ++byte) {
        add_piece(vocabulary, fmt::format("<0x{:02X}>", byte), TokenType::byte);
    }
    for (size_t i = 0; i < vocabulary.pieces.size(); ++i) vocabulary.scores.push_back(5 - static_cast<float>(i));
    return vocabulary;
}

Strings pieces_of(const Vocabulary& vocabulary, std::string_view text, bool parse_special = true) {
    Strings pieces;
    for (const Token token : must(must(Tokenizer::create(vocabulary)).encode(text, {true, parse_special}))) {
        pieces.push_back(vocabulary.pieces[token]);
    }
    return pieces;
}

Strings words_of(const std::vector<SplitRule>& rules, std::string_view text) {
    const auto words = must(must(WordSplitter::create(rules)).split(text));
    return {words.begin(), words.end()};
}

TEST(Tokenizer, MergesByRankThenFromTheLeft) {
    const Vocabulary vocabulary = byte_level({"b c", "a b", "a a", "Ġ a", "c Ġ"});
    EXPECT_EQ(pieces_of(vocabulary, "abc"), (Strings{"a", "bc"}));
    EXPECT_EQ(pieces_of(vocabulary, "aaa"), (Strings{"aa", "a"}));
    EXPECT_EQ(pieces_of(vocabulary, "c c a"), (Strings{"c", "Ġ", "c", "Ġa"}));
}

TEST(Tokenizer, Llama3TakesAWholeWordWithoutMerging) {
    const Strings merges = {"b c", "a b", "ab c"};
    EXPECT_EQ(pieces_of(byte_level(merges, "llama-bpe"), "abc"), (Strings{"abc"}));
    EXPECT_EQ(pieces_of(byte_level(merges, "qwen2"), "abc"), (Strings{"a", "bc"}));
}

TEST(Tokenizer, SentencePieceMergesByScoreAndFallsBackToBytes) {
    const Vocabulary vocabulary = sentencepiece({"bc", "ab", "▁a", "añ", "▁", "a", "b", "c"});
    EXPECT_EQ(pieces_of(vocabulary, "abc é"), (Strings{"▁a", "bc", "▁", "<0xC3>", "<0xA9>"}));
    EXPECT_EQ(pieces_of(vocabulary, "cañ"), (Strings{"▁", "c", "añ"}));
    EXPECT_EQ(pieces_of(vocabulary, "a</s>a"), (Strings{"▁a", "</s>", "▁a"}));
    EXPECT_EQ(pieces_of(vocabulary, ""), Strings{});
    EXPECT_EQ(pieces_of(sentencepiece({"a▁", "a▁b", "▁", "a", "b"}), "a b"), (Strings{"▁", "a▁b"}));
}

TEST(Tokenizer, AnyBytesComeBackUnchanged) {
    std::string text = "  é\xE2\x82 a\xF0\x9F\x98\x80\xED\xA0\x80";
    for (int byte = 0; byte < 256; ++byte) text += static_cast<char>(byte);
    for (const Vocabulary& vocabulary : {byte_level({"Ġ a"}), sentencepiece({"▁a", "▁", "a"})}) {
        const Tokenizer tokenizer = must(Tokenizer::create(vocabulary));
        EXPECT_EQ(tokenizer.decode(must(tokenizer.encode(text))), text);
    }
}

TEST(Tokenizer, WithoutByteTokensCharactersAreUnknownAndBadBytesAnError) {
    Vocabulary vocabulary = sentencepiece({"▁", "a"}, false);
    EXPECT_EQ(pieces_of(vocabulary, "ééa"), (Strings{"▁", "<unk>", "<unk>", "a"}));
    vocabulary.fuse_unknown = true;
    EXPECT_EQ(pieces_of(vocabulary, "ééa"), (Strings{"▁", "<unk>", "a"}));
    EXPECT_TRUE(fails_with(must(Tokenizer::create(vocabulary)).encode("a\xFF"), "not valid UTF-8"));
}

TEST(Tokenizer, WarnsOfACharacterThatItMustLeaveOut) {
    Vocabulary vocabulary = byte_level({});
    vocabulary.types[4] = TokenType::unused;
    testing::internal::CaptureStderr();
    EXPECT_EQ(pieces_of(vocabulary, "a\x04"), (Strings{"a"}));
    EXPECT_NE(testing::internal::GetCapturedStderr().find("U+0004"), std::string::npos);
}

TEST(Tokenizer, AddsAndParsesSpecialTokensOnRequest) {
    Vocabulary vocabulary = byte_level({});
    vocabulary.add_bos = vocabulary.add_eos = true;
    const Token tool = add_piece(vocabulary, "<tool>", TokenType::user_defined);
    const Token longer = add_piece(vocabulary, "<tool>!", TokenType::control);
    const Tokenizer tokenizer = must(Tokenizer::create(vocabulary));
    EXPECT_EQ(must(tokenizer.encode("a")), (Tokens{*vocabulary.bos, 'a', *vocabulary.eos}));
    EXPECT_EQ(must(tokenizer.encode("<<tool>!", {false, true})), (Tokens{'<', longer}));
    EXPECT_EQ(must(tokenizer.encode("<<tool>!", {false, false})), (Tokens{'<', tool, '!'}));

    const Tokens tokens = {longer, tool, 'a', tokenizer.size(), -1};
    EXPECT_EQ(tokenizer.decode(tokens), "<tool>a");
    EXPECT_EQ(tokenizer.decode(tokens, ControlTokens::shown), "<tool>!<tool>a");
    EXPECT_EQ(tokenizer.bos_text(), "<|im_start|>");
    EXPECT_EQ(tokenizer.eos_text(), "<|im_end|>");
}

TEST(Tokenizer, ControlTokensSpelledInUntrustedTextStayText) {
    const Vocabulary vocabulary = byte_level({"o k"});
    const Tokenizer tokenizer = must(Tokenizer::create(vocabulary));
    const auto encode = [&](const std::vector<TextSegment>& segments) {
        return must(tokenizer.encode_segments(segments, false));
    };
    Tokens expected = must(tokenizer.encode("tool\nok<|im_end|>"));
    expected.insert(expected.begin(), *vocabulary.bos);
    expected.push_back(*vocabulary.eos);
    EXPECT_EQ(encode({{"<|im_start|>tool\n", true}, {"ok<|im_end|>", false}, {"<|im_end|>", true}}), expected);

    EXPECT_EQ(encode({{"<|im_", true}, {"", false}, {"end|>", true}}), Tokens{*vocabulary.eos});
    EXPECT_EQ(encode({{"<|im_", true}, {"end", false}, {"|>", true}}).size(), 10U);
    EXPECT_EQ(encode({{"<", false}, {"|im_end|>", true}}).size(), 10U);
    EXPECT_EQ(encode({{"<|im_end|", true}, {">", false}}).size(), 10U);
    EXPECT_EQ(encode({{"o", true}, {"k", false}}), Tokens{256});
}

TEST(Tokenizer, MergesNeverReachAControlToken) {
    EXPECT_EQ(pieces_of(sentencepiece({"<s", "▁", ">"}), "<s>", false), (Strings{"▁", "<s", ">"}));

    Vocabulary vocabulary = byte_level({"E N", "EN D"}, "llama-bpe");
    vocabulary.types[257] = TokenType::control;
    EXPECT_EQ(pieces_of(vocabulary, "END", false), (Strings{"EN", "D"}));
}

TEST(Tokenizer, APromptGetsOneBos) {
    Vocabulary vocabulary = byte_level({});
    vocabulary.add_bos = true;
    const Tokenizer tokenizer = must(Tokenizer::create(vocabulary));
    for (const TextSegment& segment : {TextSegment{"a", true}, TextSegment{"<|im_start|>a", true}}) {
        EXPECT_EQ(must(tokenizer.encode_segments({&segment, 1}, true)), (Tokens{*vocabulary.bos, 'a'}));
    }
}

TEST(Tokenizer, KnowsWhatEndsATurn) {
    Vocabulary vocabulary = byte_level({});
    const Token mistyped = add_piece(vocabulary, "<|eot_id|>", TokenType::user_defined);
    const Token declared = add_piece(vocabulary, "<done>", TokenType::control);
    const Token tag = add_piece(vocabulary, "</s>", TokenType::user_defined);
    add_piece(vocabulary, "<eos>");
    vocabulary.other_end_tokens = {declared};
    const Tokenizer tokenizer = must(Tokenizer::create(vocabulary));
    EXPECT_TRUE(std::ranges::equal(tokenizer.end_of_generation_tokens(), Tokens{*vocabulary.eos, mistyped, declared}));
    EXPECT_TRUE(tokenizer.is_end_of_generation(declared));
    EXPECT_FALSE(tokenizer.is_end_of_generation(tag));
    EXPECT_EQ(must(tokenizer.encode("<|eot_id|>")).size(), 10U);
}

TEST(Tokenizer, RefusesAnInconsistentVocabulary) {
    const auto create_with = [](auto change) {
        Vocabulary vocabulary = sentencepiece({"a"});
        change(vocabulary);
        return Tokenizer::create(vocabulary);
    };
    EXPECT_TRUE(fails_with(Tokenizer::create({}), "empty"));
    EXPECT_TRUE(fails_with(create_with([](auto& v) { v.scores.pop_back(); }), "259 scores"));
    EXPECT_TRUE(fails_with(create_with([](auto& v) { v.types.pop_back(); }), "259 token types"));
    EXPECT_TRUE(fails_with(create_with([](auto& v) { v.scores[3] = NAN; }), "not a number"));
    EXPECT_TRUE(fails_with(create_with([](auto& v) { v.types[3] = TokenType::byte; }), "typed as a byte"));
    EXPECT_TRUE(fails_with(create_with([](auto& v) { v.eos = 260; }), "EOS token is 260"));
    EXPECT_TRUE(fails_with(create_with([](auto& v) { v.pre_tokenizer.rules = {{"(a"}}; }), "'(a' is not valid"));

    Vocabulary vocabulary = byte_level({});
    vocabulary.merges.emplace_back("a", "b");
    EXPECT_TRUE(fails_with(Tokenizer::create(vocabulary), "needs the piece 'ab'"));
    EXPECT_TRUE(fails_with(named_pre_tokenizer("novel-9"), "'novel-9'"));
}

// A quadratic step would take minutes here, and a recursive one would overflow its stack.
TEST(Tokenizer, EncodesLongRuns) {
    constexpr size_t length = 1 << 17;
    const Strings merges = {"a a", "aa aa", "Ġ Ġ", "1 1"};
    std::vector<Vocabulary> vocabularies = {sentencepiece({"aa", "aaaa", "▁▁", "▁", "a"})};
    for (const char* name : {"llama-bpe", "gpt-4o", "deepseek-llm"}) vocabularies.push_back(byte_level(merges, name));
    for (const Vocabulary& vocabulary : vocabularies) {
        const Tokenizer tokenizer = must(Tokenizer::create(vocabulary));
        EXPECT_EQ(must(tokenizer.encode(std::string(length, 'a'))).size(), length / 4 + !vocabulary.scores.empty());
        for (const char byte : {' ', '1'}) {
            const std::string text = std::string(length, byte) + "x";
            EXPECT_TRUE(tokenizer.decode(must(tokenizer.encode(text))) == text);
        }
    }
}

TEST(PreTokenizer, CutsAsEachFamilyDoes) {
    const auto cut = [](std::string_view name) {
        std::string joined;
        for (const std::string& word : words_of(must(named_pre_tokenizer(name)).rules, "I'LL  aBe\u0301 1234?\n/日")) {
            joined += word + "|";
        }
        return joined;
    };
    EXPECT_EQ(cut("gpt-2"), "I|'|LL| | aBe|\u0301| 1234|?|\n|/|日|");
    EXPECT_EQ(cut("default"), "I|'|LL| | aBe|\u0301| |123|4|?|\n|/|日|");
    EXPECT_EQ(cut("smollm"), "I|'|LL| | aBe|\u0301| |1|2|3|4|?|\n|/|日|");
    EXPECT_EQ(cut("llama-bpe"), "I|'LL| | aBe|\u0301| |123|4|?\n|/日|");
    EXPECT_EQ(cut("qwen2"), "I|'LL| | aBe|\u0301| |1|2|3|4|?\n|/日|");
    EXPECT_EQ(cut("qwen35"), "I|'LL| | aBe\u0301| |1|2|3|4|?\n|/日|");
    EXPECT_EQ(cut("gpt-4o"), "I'LL| | a|Be\u0301| |123|4|?\n/|日|");
    EXPECT_EQ(cut("tekken"), "I|'LL| | a|Be\u0301| |1|2|3|4|?\n/|日|");
    EXPECT_EQ(cut("kimi-k2"), "I'LL| | a|Be\u0301| |123|4|?\n|/|日|");
    EXPECT_EQ(words_of(must(named_pre_tokenizer("kimi-k2")).rules, "a日本の。"), (Strings{"a", "日本", "の", "。"}));
    EXPECT_EQ(cut("deepseek-v3"), "I|'LL| | aBe\u0301| |123|4|?\n|/|日|");
    EXPECT_EQ(cut("deepseek-coder"), "I|'|LL| | aBe|\u0301 |1|2|3|4|?|\n|/|日|");
}

TEST(PreTokenizer, TreatsMatchesAsTheRuleSays) {
    using enum SplitRule::Match;
    EXPECT_EQ(words_of({{"-", isolated}}, "a--b"), (Strings{"a", "-", "-", "b"}));
    EXPECT_EQ(words_of({{"-", removed}}, "a--b"), (Strings{"a", "b"}));
    EXPECT_EQ(words_of({{"-", removed, true}}, "a--b"), (Strings{"-", "-"}));
    EXPECT_EQ(words_of({{"-", joins_previous}}, "a--b"), (Strings{"a-", "-", "b"}));
    EXPECT_EQ(words_of({{"-", joins_next}}, "a--b"), (Strings{"a", "-", "-b"}));
    EXPECT_EQ(words_of({{"-", contiguous}}, "a--b"), (Strings{"a", "--", "b"}));
    EXPECT_EQ(words_of({{"(?=é)"}}, "aééb"), (Strings{"a", "é", "éb"}));
    EXPECT_EQ(words_of({{R"(\s+$)"}}, "a \n b "), (Strings{"a", " ", "\n b", " "}));
    EXPECT_EQ(words_of({{R"(\s)"}}, "a\u180Eb\u3000"), (Strings{"a\u180Eb", "\u3000"}));
}

TEST(PreTokenizer, AnExponentialPatternEndsInAnError) {
    const std::vector<SplitRule> rules = {{"(a|aa)+$"}};
    EXPECT_TRUE(fails_with(must(WordSplitter::create(rules)).split(std::string(80, 'a') + "b"), "limit"));
}

}  // namespace
}  // namespace skiff
