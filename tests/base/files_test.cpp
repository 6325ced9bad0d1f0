#include "base/files.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/mapped_file.h"
#include "base/progress.h"
#include "base/strings.h"
#include "support/test_support.h"

namespace skiff::test {
namespace {

using testing::HasSubstr;

std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
std::string text_of(std::span<const std::byte> bytes) {
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

TEST(Files, RoundTripBinaryData) {
    const TemporaryFolder folder;
    for (const std::string& contents : {std::string(), std::string("a\0\r\n\xff", 5), std::string(200'001, 'x')}) {
        must(write_file(folder / "f", bytes_of(contents)));
        EXPECT_EQ(must(read_file(folder / "f")), contents);
        EXPECT_EQ(text_of(must(MappedFile::open(folder / "f"))->bytes()), contents);
    }
}

TEST(Files, ErrorsNameThePathAndTheCause) {
    const TemporaryFolder folder;
    ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
    EXPECT_TRUE(fails_with(read_file(folder / "absent"), "absent: No such file"));
    EXPECT_TRUE(fails_with(read_file(folder.path()), "Is a directory"));
    EXPECT_TRUE(fails_with(write_file(folder / "absent/f", {}), "absent/f: No such file"));
    EXPECT_TRUE(fails_with(write_file(folder.path(), {}), "Is a directory"));
    EXPECT_TRUE(fails_with(MappedFile::open(folder / "absent"), "absent: No such file"));
    EXPECT_TRUE(fails_with(MappedFile::open(folder.path()), "it is a folder"));
    EXPECT_TRUE(fails_with(MappedFile::open(folder / "pipe"), "not a regular file"));
}

TEST(AtomicFile, KeepsTheOldContentsUntilCommit) {
    const TemporaryFolder folder;
    must(write_file(folder / "f", bytes_of("old")));
    AtomicFile file = must(AtomicFile::create(folder / "f"));
    must(file.write(bytes_of("new")));
    EXPECT_EQ(must(read_file(folder / "f")), "old");
    must(file.commit());
    EXPECT_EQ(must(read_file(folder / "f")), "new");
}

TEST(AtomicFile, LeavesNothingWhenDropped) {
    const TemporaryFolder folder;
    must(must(AtomicFile::create(folder / "f")).write(bytes_of("half")));
    EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST(AtomicFile, WritesIntoAPipe) {
    const TemporaryFolder folder;
    ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
    const int reader = open((folder / "pipe").c_str(), O_RDONLY | O_NONBLOCK);
    must(write_file(folder / "pipe", bytes_of("data")));
    std::string received(4, ' ');
    EXPECT_EQ(read(reader, received.data(), received.size()), 4);
    EXPECT_EQ(received, "data");
    close(reader);
}

TEST(AtomicFile, WritesThroughARedirectedDescriptor) {
    const TemporaryFolder folder;
    must(write_file(folder / "log", bytes_of("earlier ")));
    const int descriptor = open((folder / "log").c_str(), O_WRONLY | O_APPEND);
    must(write_file(fmt::format("/dev/fd/{}", descriptor), bytes_of("data")));
    close(descriptor);
    EXPECT_EQ(must(read_file(folder / "log")), "earlier data");
}

TEST(SharedBytes, OutliveTheirFileAndSurviveRelease) {
    const TemporaryFolder folder;
    must(write_file(folder / "f", bytes_of(std::string(9000, '.') + "payload")));
    const SharedBytes part = SharedBytes::in_file(must(MappedFile::open(folder / "f")), 8990, 17).slice(10, 7);
    part.release();
    EXPECT_EQ(text_of(part.bytes), "payload");

    const SharedBytes owned = SharedBytes::adopt(std::string("in memory")).slice(3, 6);
    owned.release();
    EXPECT_EQ(text_of(owned.bytes), "memory");
}

TEST(Printable, EscapesWhatCouldDisturbATerminal) {
    EXPECT_EQ(printable("Kyōto 😀"), "Kyōto 😀");
    EXPECT_EQ(printable("a\n\x1b[2J\xff\xc2\x9b\xe2\x82"), R"(a\n\x1b[2J\xff\xc2\x9b\xe2\x82)");
    EXPECT_EQ(printable(std::string{'\xe2', '\x80', '\xae', 'a'}), R"(\xe2\x80\xaea)");  // it would reverse the line
    EXPECT_EQ(printable("ōōō", 3), "ōō...");
}

void run_job(const std::string& label, std::FILE* stream, Progress::Clock::duration quiet_time) {
    Progress progress(label, 2048, stream, quiet_time);
    for (int done = 0; done <= 2048; done++) progress.update(done);
}

std::string logged_progress(Progress::Clock::duration quiet_time) {
    const TemporaryFolder folder;
    std::FILE* stream = std::fopen((folder / "log").c_str(), "w");
    run_job("weights", stream, quiet_time);
    std::fclose(stream);
    return must(read_file(folder / "log"));
}

TEST(Progress, IsSilentForAQuickJob) { EXPECT_EQ(logged_progress(std::chrono::hours(1)), ""); }

TEST(Progress, WritesTenPlainLinesToALog) {
    const std::string log = logged_progress({});
    EXPECT_EQ(std::ranges::count(log, '\n'), 10);
    EXPECT_EQ(log.find_first_of("\r\x1b"), std::string::npos);
    EXPECT_THAT(log, HasSubstr("weights: 100% of 2.00 KiB"));
}

TEST(Progress, DrawsABarThatFitsTheTerminal) {
    const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
    if (terminal < 0 || grantpt(terminal) != 0 || unlockpt(terminal) != 0) GTEST_SKIP() << "no pseudo-terminals";
    const winsize size = {.ws_row = 24, .ws_col = 70};
    ASSERT_EQ(ioctl(terminal, TIOCSWINSZ, &size), 0);
    setenv("TERM", "xterm", 1);
    std::FILE* stream = fdopen(open(ptsname(terminal), O_WRONLY | O_NOCTTY), "w");
    run_job(std::string(100, 'w'), stream, {});
    std::fputc('$', stream);
    std::fflush(stream);
    std::string screen;
    for (char c = 0; read(terminal, &c, 1) == 1 && c != '$';) screen += c;
    std::fclose(stream);
    close(terminal);

    EXPECT_THAT(screen, HasSubstr("w [==========] 100%"));
    EXPECT_EQ(std::ranges::count(screen, '\n'), 1);
    EXPECT_LE(screen.find('\x1b'), size.ws_col);
}

}  // namespace
}  // namespace skiff::test
