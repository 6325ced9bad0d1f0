#include "backends/cpu/backend.h"

#include <gmock/gmock.h>

#include "backends/cpu/call.h"
#include "base/files.h"
#include "check/attention_problem.h"
#include "check/judge.h"
#include "support/test_support.h"

namespace skiff::cpu {
namespace {

using test::fails_with;
using test::must;
using testing::Contains;
using testing::EndsWith;

TEST(CpuTargets, TheFastestSupportedIsTheDefaultAndOthersAreRefusedByName) {
    const Target candidates[] = {{"wide", false}, {"middle", true}, {"narrow", true}};
    EXPECT_EQ(must(choose_target("", candidates)).name, "middle");
    EXPECT_EQ(must(choose_target("Narrow", candidates)).name, "narrow");
    EXPECT_TRUE(fails_with(choose_target("wide", candidates), "does not support wide: choose from middle, narrow"));
    EXPECT_TRUE(fails_with(choose_target("mmx", candidates), "unknown instruction set 'mmx'"));
}

TEST(CpuTargets, TheEnvironmentForcesOne) {
    setenv("SKIFF_CPU", "portable", 1);
    EXPECT_THAT(must(cpu_backend().open(0, {.threads = 3}))->description(), EndsWith(" (portable, 3 threads)"));
    setenv("SKIFF_CPU", "mmx", 1);
    EXPECT_TRUE(fails_with(cpu_backend().open(0, {}), "SKIFF_CPU: unknown instruction set"));
    unsetenv("SKIFF_CPU");
}

TEST(CpuDevice, OptionsChooseTheAttentionKernel) {
    checks::AttentionSetup setup = checks::plain_setup(Format::q4_0, Format::q8_0, 4, 2, 64, 64);
    setup.chain = checks::AttentionChain{64, 64};
    checks::Random random("options");
    const auto problem = attention_problem(setup, {{random_sequence(setup, 3, 70, random)}}, random);
    const auto kernels = [&](const DeviceOptions& options) {
        const checks::Outcome outcome = judge(*must(cpu_backend().open(0, options)), problem);
        EXPECT_EQ(outcome.verdict, checks::Outcome::passed) << outcome.note;
        return outcome.kernels;
    };
    EXPECT_THAT(kernels({.threads = 1}), testing::ElementsAre("prepare_attention", "flash_attention"));
    EXPECT_THAT(kernels({.threads = 1, .reference_attention = true}), Contains("reference_attention"));
    EXPECT_THAT(kernels({.threads = 1, .reference_kernels = true}), testing::Each(testing::StartsWith("reference_")));
}

int64_t resident_file_bytes() {
    const std::string status = must(read_file("/proc/self/status"));
    const auto field = [&](const std::string& key) { return std::stoll(status.substr(status.find(key) + key.size())); };
    return 1024 * (field("RssFile:") + field("RssShmem:"));
}

TEST(CpuDevice, RepackedWeightsDoNotStayResidentInTheirFile) {
    constexpr int64_t rows = 1100, width = 4096, bytes = rows * width * sizeof(float);
    const test::TemporaryFolder folder;
    must(write_file(folder / "weights", std::vector<std::byte>(bytes + 1)));
    const auto file = must(MappedFile::open(folder / "weights"));
    const auto device = must(cpu_backend().open(0, {.threads = 2}));
    for (const Use use : {Use::matrix, Use::table}) {
        TensorType type = {Format::f32, {rows, width}};
        type.layout = device->layout_for(type, use);
        const int64_t before = resident_file_bytes();
        const auto buffer = must(device->load(type, SharedBytes::in_file(file, 1, bytes)));
        EXPECT_LT(resident_file_bytes() - before, bytes / 4);
    }
}

TEST(CpuDevice, RunningOutOfMemoryOnAnyThreadFailsOnlyThatLaunch) {
    constexpr int64_t items = 64;
    for (const int threads : {1, 3}) {
        const auto device = must(cpu_backend().open(0, {.threads = threads}));
        const auto stream = must(device->create_stream());
        bool has_memory = false;
        std::atomic<int64_t> done = 0;
        Schedule schedule;
        schedule.steps.emplace_back().kernel = make_kernel("greedy", [&](const Call& call) {
            call.pool().for_each(items, [&](int64_t, int) {
                if (!has_memory) throw std::bad_alloc();
                done++;
            });
        });
        const auto plan = must(device->instantiate(std::move(schedule)));
        EXPECT_TRUE(fails_with(stream->launch(*plan, {}), "out of memory in the greedy kernel"));
        has_memory = true;
        EXPECT_TRUE(stream->launch(*plan, {}).ok());
        EXPECT_EQ(done.load(), items);
    }
}

}  // namespace
}  // namespace skiff::cpu
