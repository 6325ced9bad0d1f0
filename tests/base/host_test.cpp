#include "base/host.h"

#include "base/files.h"
#include "support/test_support.h"

namespace skiff {
namespace {

class Host : public testing::Test {
protected:
    void put(const std::string& path, const std::string& text) {
        std::filesystem::create_directories(std::filesystem::path(root / path).parent_path());
        test::must(write_file(root / path, std::as_bytes(std::span(text))));
    }

    test::TemporaryFolder root;
};

TEST_F(Host, MemoryIsTheLeastThatAnyLimitLeaves) {
    put("proc/meminfo", "MemTotal:  8000 kB\nMemFree:  10 kB\nMemAvailable:  4000 kB\n");
    EXPECT_EQ(available_memory(root.path()), 4000 * 1024);

    put("proc/self/cgroup", "0::/outer/inner\n");
    put("sys/fs/cgroup/outer/inner/memory.max", "max\n");
    put("sys/fs/cgroup/outer/memory.max", "100000\n");
    put("sys/fs/cgroup/outer/memory.current", "70000\n");
    put("sys/fs/cgroup/outer/memory.stat", "anon 1\ninactive_file 5000\nactive_file 3000\n");
    EXPECT_EQ(available_memory(root.path()), 38000);

    put("proc/self/cgroup", "5:cpu:/other\n4:memory:/job\n");
    put("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "9000\n");
    put("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "2000\n");
    EXPECT_EQ(available_memory(root.path()), 7000);
}

TEST_F(Host, CoresFollowQuotasAndSiblings) {
    const int cores = usable_cores(root.path());
    if (cores < 2) GTEST_SKIP() << "one core cannot be limited further";
    put("proc/self/cgroup", "3:cpu,cpuacct:/job\n0::/job\n");
    put("sys/fs/cgroup/job/cpu.max", "max 100000\n");
    put("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
    put("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "-1\n");
    EXPECT_EQ(usable_cores(root.path()), cores);
    put("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "150000\n");
    EXPECT_EQ(usable_cores(root.path()), 2);
    put("sys/fs/cgroup/job/cpu.max", "50000 100000\n");
    EXPECT_EQ(usable_cores(root.path()), 1);

    put("proc/self/cgroup", "");
    for (const auto& entry : std::filesystem::directory_iterator("/sys/devices/system/cpu"))
        put(entry.path().relative_path() / "topology/thread_siblings_list", "0-4095\n");
    EXPECT_EQ(usable_cores(root.path()), 1);
}

}  // namespace
}  // namespace skiff
