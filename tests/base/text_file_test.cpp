#include "base/text_file.h"

#include "base/files.h"
#include "support/test_support.h"

namespace skiff {
namespace {

using namespace std::string_view_literals;
using test::fails_with;
using test::must;

Result<std::string> read_bytes_as_text(std::string_view bytes) {
    const test::TemporaryFolder folder;
    must(write_file(folder / "prompt.txt", std::as_bytes(std::span(bytes))));
    return read_text_file(folder / "prompt.txt");
}

TEST(TextFile, ReadsUtf8AndUtf16) {
    EXPECT_EQ(must(read_bytes_as_text("")), "");
    EXPECT_EQ(must(read_bytes_as_text("é\r\n\0!\r\r\n\r"sv)), "é\n\0!\r\n\r"sv);
    EXPECT_EQ(must(read_bytes_as_text("\xEF\xBB\xBFhi")), "hi");
    EXPECT_EQ(must(read_bytes_as_text("\xFF\xFEh\0\xAC\x20\x3D\xD8\x00\xDE"sv)), "h€😀");
    EXPECT_EQ(must(read_bytes_as_text("\xFE\xFF\0h\x20\xAC\xD8\x3D\xDE\x00"sv)), "h€😀");
}

TEST(TextFile, NamesWhatIsWrong) {
    EXPECT_TRUE(
        fails_with(read_bytes_as_text("one\ncaf\xE9!"), "prompt.txt: the text is not UTF-8 (byte 0xE9 on line 2)"));
    EXPECT_TRUE(fails_with(read_bytes_as_text("h\0i\0!\0"sv), "UTF-16 without a byte-order mark"));
    EXPECT_TRUE(fails_with(read_bytes_as_text("\xFF\xFEh\0i"sv), "cut short"));
    EXPECT_TRUE(fails_with(read_bytes_as_text("\xFF\xFE\x3D\xD8"), "half a surrogate pair"));
    EXPECT_TRUE(fails_with(read_bytes_as_text("\xFF\xFE\0\0h\0\0\0"sv), "UTF-32"));
    EXPECT_TRUE(fails_with(read_text_file("no-such-prompt.txt"), "no-such-prompt.txt"));
}

TEST(Escapes, ReplacesTheKnownOnesAlone) {
    EXPECT_EQ(process_escapes(R"(a\n\r\t\'\"\\n)"), "a\n\r\t'\"\\n");
    EXPECT_EQ(process_escapes(R"(\xC3\xa9\x00)"), "é\0"sv);
    for (const char* text : {R"(C:\dir)", R"(\xG1 \x-1 \x4)", R"(\x)", "end\\"}) EXPECT_EQ(process_escapes(text), text);
}

}  // namespace
}  // namespace skiff
