#include "kernels/disk_cache.h"

#include <sys/wait.h>
#include <unistd.h>

#include "support/text_files.h"

namespace skiff {
namespace {

class KernelCache : public testing::Test {
protected:
    void SetUp() override { setenv("SKIFF_CACHE", folder.path().c_str(), 1); }
    void TearDown() override { unsetenv("SKIFF_CACHE"); }

    std::string path_of(std::string_view key) const { return folder / ("test/" + fingerprint(key)); }

    test::TemporaryFolder folder;
};

TEST_F(KernelCache, ADamagedEntryIsAMissUntilItIsStoredAgain) {
    const DiskCache cache("test");
    const std::string code("a\n\0b", 4);
    cache.store("key", code);
    ASSERT_EQ(cache.find("key").value_or(""), code);
    const std::string whole = test::must(read_file(path_of("key")));
    for (size_t at = 0; at < whole.size(); at++) {
        std::string changed = whole;
        changed[at]++;
        for (const std::string& damaged : {changed, whole.substr(0, at), whole + "x"}) {
            test::put_file(path_of("key"), damaged);
            EXPECT_FALSE(cache.find("key").has_value()) << at;
        }
    }
    cache.store("key", code);
    EXPECT_EQ(cache.find("key").value_or(""), code);
}

TEST_F(KernelCache, AnEntryOfAnotherKeyIsAMiss) {
    const DiskCache cache("test");
    cache.store("old compiler", "code");
    EXPECT_FALSE(cache.find("new compiler").has_value());
    std::filesystem::rename(path_of("old compiler"), path_of("new compiler"));
    EXPECT_FALSE(cache.find("new compiler").has_value());
}

TEST_F(KernelCache, AFolderThatCannotBeMadeOnlyKeepsNothing) {
    test::put_file(folder / "test", "in the way");
    const DiskCache cache("test");
    cache.store("key", "code");
    EXPECT_FALSE(cache.find("key").has_value());
}

TEST_F(KernelCache, TwoProcessesSeeOnlyWholeEntries) {
    const DiskCache cache("test");
    const std::string first(100'000, 'a'), second(50'000, 'b');
    const auto stays_whole = [&](const std::string& own) {
        for (int round = 0; round < 20; round++) {
            cache.store("key", own);
            const std::string found = cache.find("key").value_or("");
            if (found != first && found != second) return false;
        }
        return true;
    };
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) _exit(stays_whole(second) ? 0 : 1);
    EXPECT_TRUE(stays_whole(first));
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
    for (const auto& entry : std::filesystem::directory_iterator(folder / "test"))
        EXPECT_EQ(entry.path().string(), path_of("key"));
}

}  // namespace
}  // namespace skiff
