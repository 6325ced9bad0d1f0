#include "base/numa.h"

#include <gmock/gmock.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/host.h"
#include "base/thread_pool.h"
#include "support/test_support.h"

namespace skiff {
namespace {

using testing::ElementsAre;

TEST(Numa, NodesHoldOnlyTheAllowedProcessors) {
    const test::TemporaryFolder root;
    const std::vector<int> allowed = allowed_processors();
    const auto put = [&](int processor, int node) {
        std::filesystem::create_directories(root / fmt::format("sys/devices/system/cpu/cpu{}/node{}", processor, node));
    };
    for (const int processor : allowed) put(processor, processor == allowed[0] ? 12 : 3);
    put(allowed.back() + 1, 5);
    const std::vector<NumaNode> nodes = numa_nodes(root.path());
    ASSERT_EQ(nodes.size(), allowed.size() > 1 ? 2 : 1);
    EXPECT_EQ(nodes.back().id, 12);
    EXPECT_THAT(nodes.back().processors, ElementsAre(allowed[0]));
}

TEST(Numa, ThreadsAreDividedInProportion) {
    const NumaNode nodes[] = {{0, {0, 1, 2, 3}}, {2, {4, 5}}};
    EXPECT_THAT(divide_threads(3, nodes), ElementsAre(0, 0, 2));
    EXPECT_THAT(divide_threads(9, nodes), ElementsAre(0, 0, 0, 0, 0, 0, 2, 2, 2));
}

TEST(Numa, WorkersStayOnTheirNodeAndTheCallerStaysFree) {
    const std::vector<int> allowed = allowed_processors();
    const NumaNode nodes[] = {{0, {allowed.front()}}, {1, {allowed.back()}}};
    const auto pool = test::must(ThreadPool::create(4, nodes));
    EXPECT_THAT(pool->node_ids(), ElementsAre(0, 0, 1, 1));
    std::vector<std::vector<int>> seen(4);
    std::atomic<int> arrived = 0;
    pool->for_each(4, [&](int64_t, int thread) {
        seen[thread] = allowed_processors();
        for (arrived++; arrived < 4;) std::this_thread::yield();
    });
    EXPECT_THAT(seen, ElementsAre(allowed, nodes[0].processors, nodes[1].processors, nodes[1].processors));
    EXPECT_TRUE(test::must(ThreadPool::create(4, std::span(nodes, 1)))->node_ids().empty());
}

TEST(Numa, MemoryGetsAPolicyPartByPart) {
    const auto policy_at = [](void* address) {
        int policy = -1;
        syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, address, address ? long{MPOL_F_ADDR} : 0L);
        return policy;
    };
    if (policy_at(nullptr) != MPOL_DEFAULT) GTEST_SKIP() << "memory policies are set or forbidden here";
    const size_t page = sysconf(_SC_PAGESIZE);
    void* mapped = mmap(nullptr, 6 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const std::span memory(static_cast<std::byte*>(mapped), 6 * page);
    // The kernel refuses a node that is not there, which shows where its part lies.
    const int own = numa_nodes()[0].id, absent = 1000;
    place_in_parts(memory.first(4 * page), std::vector{own, own, absent, own});
    interleave(memory.last(page), std::vector{own});
    std::vector<int> policies;
    for (size_t at = 0; at < memory.size(); at += page) policies.push_back(policy_at(&memory[at]));
    munmap(mapped, memory.size());
    EXPECT_THAT(policies, ElementsAre(MPOL_PREFERRED, MPOL_PREFERRED, MPOL_DEFAULT, MPOL_PREFERRED, MPOL_DEFAULT,
                                      MPOL_INTERLEAVE));
}

}  // namespace
}  // namespace skiff
