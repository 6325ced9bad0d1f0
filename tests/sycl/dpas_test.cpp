// Attention on Intel's matrix units: its logic in the interpreter, and its text through Intel's compiler.
#include <gmock/gmock.h>

#include "backends/interpreter/interpreter.h"
#include "check/attention_problem.h"
#include "check/sweep.h"
#include "device/compile.h"
#include "kernels/print_opencl.h"
#include "support/text_files.h"

namespace skiff {
namespace {

using namespace checks;
using test::must;

class Dpas : public testing::TestWithParam<int> {
protected:
    GpuTraits gpu = {.subgroup_size = 16,
                     .compute_units = 2,
                     .workgroup_memory_bytes = 64 << 10,
                     .matrix_tiles = false,
                     .row_dot_lanes = GetParam()};
    std::unique_ptr<Device> device = make_interpreter(gpu);

    kl::Program generation_kernel(Format cache) const {
        Random random("dpas");
        const AttentionSetup setup = plain_setup(cache, cache, 8, 2, 128, 128);
        const Problem problem = attention_problem(setup, {{random_sequence(setup, 1, 1, random)}}, random);
        const Schedule schedule = must(make_schedule(*device, problem.graph, problem.bounds));
        return *must(build_portable(schedule.steps.at(0).node, problem.bounds, gpu)).launches.at(0).program;
    }
};

TEST_P(Dpas, AgreesWithTheReference) {
    EXPECT_EQ(generation_kernel(Format::q4_0).name, "attention_dots");
    EXPECT_EQ(generation_kernel(Format::f16).name, "attention");
    std::vector<Case> cases = filter_cases(sweep_cases(SweepSize::small), "attention/");
    for (const std::string_view part :
         {"attention/size/q4_0-q4_0/d576", "attention/group/q4_0-q4_0/d128-128/h34", "attention/all_options/q4_0",
          "attention/large_values/q4_0-q4_0/d128-128/h4-1/s1/t1/", "fault/stale-cache/q8_0",
          "fault/fp16-overflow/q8_0/t1"})
        cases.push_back(filter_cases(sweep_cases(SweepSize::quick), part).at(0));
    for (size_t i = 0; i < cases.size(); i++) {
        if (i % 2 != (GetParam() == 8)) continue;
        const Outcome outcome = cases[i].run(*device);
        EXPECT_EQ(outcome.verdict, Outcome::passed) << describe(cases[i], outcome);
    }
}

// NOLINTBEGIN(bugprone-command-processor)
TEST_P(Dpas, CompilesToMatrixInstructions) {
    const std::string paths =
        "tools=$PWD/.toolchains/ocloc/usr; export PATH=\"$tools/bin:$PATH\" "
        "LD_LIBRARY_PATH=\"$tools/lib/x86_64-linux-gnu:$LD_LIBRARY_PATH\"; ";
    if (std::system((paths + "command -v ocloc >/dev/null").c_str()) != 0) GTEST_SKIP() << "ocloc is not installed";
    const test::TemporaryFolder folder;
    const bool is_arc = GetParam() == 8;
    test::put_file(folder / "kernel.cl", print_opencl(generation_kernel(is_arc ? Format::q4_0 : Format::q8_0),
                                                      {OpenClFeatures::intel, true}));
    const std::string command = fmt::format(
        "cd '{}' && export IGC_ShaderDumpEnable=1 IGC_DumpToCurrentDir=1 && "
        "{{ ocloc compile -file kernel.cl -device {} && grep -h dpas *.asm; }} >log 2>&1",
        folder.path(), is_arc ? "dg2" : "pvc");
    const int status = std::system((paths + command).c_str());
    const std::string log = must(read_file(folder / "log"));
    ASSERT_EQ(status, 0) << log;
    EXPECT_THAT(log, testing::ContainsRegex("dpas.8x8[^\n]*:b "));
    EXPECT_THAT(log, testing::ContainsRegex("dpas.8x8[^\n]*:hf "));
}
// NOLINTEND(bugprone-command-processor)

INSTANTIATE_TEST_SUITE_P(Lanes, Dpas, testing::Values(8, 16), testing::PrintToStringParamName());

}  // namespace
}  // namespace skiff
