#include "text/text_stream.h"

#include <gtest/gtest.h>

#include <utility>

#include "base/utf8.h"

namespace skiff {
namespace {

const std::string replacement = "\uFFFD";

// Streams `bytes` cut in every possible way, and expects one result in parts that are each valid.
void expect_any_split(const std::string& bytes, const std::vector<std::string>& stops, const std::string& expected,
                      const std::optional<std::string>& stop = {}) {
    for (unsigned cuts = 0; cuts < 1U << (bytes.size() - 1); ++cuts) {
        TextStream stream(stops);
        std::string text;
        std::string piece;
        for (size_t i = 0; i < bytes.size(); ++i) {
            piece += bytes[i];
            if (i + 1 < bytes.size() && !((cuts >> i) & 1)) continue;
            const std::string part = stream.push(std::exchange(piece, {}));
            ASSERT_EQ(valid_utf8_prefix(part), part.size());
            text += part;
        }
        ASSERT_EQ(text + stream.finish(), expected) << "cuts " << cuts;
        ASSERT_EQ(stream.stop_string(), stop);
    }
}

TEST(TextStream, HoldsACharacterUntilItIsWhole) {
    TextStream stream;
    EXPECT_EQ(stream.push("\xF0"), "");
    EXPECT_EQ(stream.push("\x9F"), "");
    EXPECT_EQ(stream.push("\x98"), "");
    EXPECT_EQ(stream.push("\x80"), "😀");
    EXPECT_EQ(stream.finish(), "");
}

TEST(TextStream, ReplacesBadBytes) {
    expect_any_split("\x41\xFF\x42", {}, "A" + replacement + "B");
    expect_any_split("\xE2\x82", {}, replacement);
    expect_any_split("\xE2\x82z€", {}, replacement + "z€");
    expect_any_split("\xC0\xAF", {}, replacement + replacement);                    // overlong
    expect_any_split("\xED\xA0\x80", {}, replacement + replacement + replacement);  // a surrogate
    expect_any_split("\xF4\x90", {}, replacement + replacement);                    // past U+10FFFF
}

TEST(TextStream, StopsAtTheSamePlaceWhereverTokensSplit) {
    expect_any_split("one\n\ntwo", {"\n\n"}, "one", "\n\n");
    expect_any_split("aaabaaac!", {"aac"}, "aaaba", "aac");
    expect_any_split("abababc", {"ababc"}, "ab", "ababc");
    expect_any_split("xabcd", {"abcd", "bc"}, "xa", "bc");
    expect_any_split("xabc", {"bc", "abc"}, "x", "abc");
    expect_any_split("è€é!", {"é"}, "è€", "é");
    expect_any_split("stop", {"stop"}, "", "stop");
}

TEST(TextStream, ReleasesWhatTurnsOutNotToStop) {
    expect_any_split("a</b</", {"</s>", ""}, "a</b</");
    expect_any_split("é", {"\xA9"}, "é");

    TextStream stream({"END"});
    EXPECT_EQ(stream.push("the EN"), "the ");
    EXPECT_EQ(stream.push("T"), "ENT");
    EXPECT_FALSE(stream.stopped());
}

}  // namespace
}  // namespace skiff
