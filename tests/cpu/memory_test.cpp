#include <sys/resource.h>

#include <vector>

#include "backends/cpu/backend.h"
#include "base/host.h"
#include "support/test_support.h"

namespace skiff {
namespace {

using test::fails_with;
using test::must;

constexpr int64_t mebibyte = 1 << 20;

class CpuMemory : public testing::Test {
protected:
    std::unique_ptr<Device> device = must(cpu_backend().open(0, {.threads = 1}));
    std::unique_ptr<Stream> stream = must(device->create_stream());
};

TEST_F(CpuMemory, RefusesWhatCannotBeHeldAndSaysHowMuchThereIs) {
    for (const int64_t bytes : {int64_t{1} << 44, int64_t{1} << 50, INT64_MAX}) {
        EXPECT_TRUE(fails_with(device->allocate(bytes), " needed, "));
        EXPECT_TRUE(fails_with(device->allocate(bytes), " available"));
    }
    const int64_t too_much = 2 * device->free_memory();
    const auto reserved = must(device->reserve(too_much));
    EXPECT_TRUE(fails_with(reserved->commit(too_much), "out of memory"));
    EXPECT_TRUE(reserved->commit(mebibyte).ok());
}

TEST_F(CpuMemory, CountsWhatIsPromisedButUntouched) {
    const int64_t most = device->free_memory() / 4 * 3;
    if (most < 4 * resident_private_memory()) GTEST_SKIP() << "too little memory is free";
    auto first = must(device->allocate(most));
    EXPECT_TRUE(fails_with(device->allocate(most), "out of memory"));
    first.reset();
    EXPECT_TRUE(device->allocate(most).ok());
}

TEST_F(CpuMemory, AReservedBufferTakesOnlyWhatIsCommittedAndKeepsIt) {
    const int64_t before = resident_private_memory();
    std::vector<std::unique_ptr<Buffer>> caches;
    for (int i = 0; i < 64; i++) {
        caches.push_back(must(device->reserve(64 * mebibyte)));
        must(caches.back()->commit(5000));
        must(stream->fill({caches.back().get()}, std::byte{7}, 5000));
    }
    EXPECT_LT(resident_private_memory() - before, 16 * mebibyte);

    must(caches[0]->commit(3 * mebibyte));
    must(stream->copy({caches[0].get(), 3 * mebibyte - 1}, {caches[0].get(), 4999}, 1));
    std::byte last = {};
    must(stream->read({&last, 1}, {caches[0].get(), 3 * mebibyte - 1}));
    EXPECT_EQ(last, std::byte{7});
    EXPECT_TRUE(fails_with(caches[0]->commit(65 * mebibyte), "cannot commit"));
}

TEST_F(CpuMemory, NamesTheLimitOnAddressSpace) {
    rlimit original = {};
    ASSERT_EQ(getrlimit(RLIMIT_AS, &original), 0);
    rlimit lowered = {std::min<rlim_t>(original.rlim_cur, rlim_t{1} << 50), original.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_AS, &lowered), 0);
    lowered.rlim_cur -= *available_address_space() - 128 * mebibyte;
    ASSERT_EQ(setrlimit(RLIMIT_AS, &lowered), 0);
    const int64_t free = device->free_memory();
    const auto buffer = device->allocate(256 * mebibyte);
    setrlimit(RLIMIT_AS, &original);
    EXPECT_LE(free, 129 * mebibyte);
    EXPECT_TRUE(fails_with(buffer, "available under the limit on address space"));
}

}  // namespace
}  // namespace skiff
