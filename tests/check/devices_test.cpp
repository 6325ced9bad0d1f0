// Holds every back end to the sweep and to the files of expected results.
#include <algorithm>

#include "backends/builtin.h"
#include "check/conformance.h"
#include "check/sweep.h"
#include "support/test_support.h"

namespace skiff::checks {
namespace {

using test::must;

struct Target {
    std::string backend;
    bool reference_kernels;
};

void PrintTo(const Target& target, std::ostream* stream) {
    *stream << target.backend << (target.reference_kernels ? "_reference" : "_tuned");
}

// Back ends that run only when named, such as the interpreter, are too slow for this and have tests of their own.
std::vector<Target> targets() {
    register_builtin_backends();
    std::vector<Target> all;
    for (const Backend& backend : backends())
        for (const bool reference : {false, true})
            if (!backend.only_when_named(0)) all.push_back({std::string(backend.name), reference});
    return all;
}

class EveryDevice : public testing::TestWithParam<Target> {
protected:
    void SetUp() override {
        const Result<int> count = std::ranges::find(backends(), GetParam().backend, &Backend::name)->count_devices();
        if (!count) GTEST_SKIP() << count.error().message;
    }

    static Tally expect_no_failure(const std::vector<Case>& cases) {
        // A GPU's time goes into compiling, which spreads over the cores.
        const int jobs = GetParam().backend == "cpu" ? 1 : 8;
        const DeviceOptions options = {.threads = 2, .reference_kernels = GetParam().reference_kernels};
        const auto open = [&] { return open_device(GetParam().backend, options); };
        return must(run_cases(cases, open, jobs, [](const Case& test, const Outcome& outcome) {
            if (outcome.verdict == Outcome::failed) ADD_FAILURE() << describe(test, outcome);
            return Status();
        }));
    }

    static void expect_all_pass(const std::vector<Case>& cases) {
        ASSERT_FALSE(cases.empty());
        EXPECT_EQ(expect_no_failure(cases).passed, std::ssize(cases));
    }

    static void expect_sweep_passes(std::string_view part) {
        expect_all_pass(filter_cases(sweep_cases(SweepSize::quick), part));
    }
};

TEST_P(EveryDevice, Products) { expect_sweep_passes("matmul/"); }
TEST_P(EveryDevice, Attention) { expect_sweep_passes("attention/"); }
TEST_P(EveryDevice, ShareOfTheAttentionGrid) {
    const int share = GetParam().reference_kernels ? 1 : 2;
    expect_all_pass(share_of(filter_cases(sweep_cases(SweepSize::full), "attention/grid/"), share, 100));
}
TEST_P(EveryDevice, KnownFaults) { expect_sweep_passes("fault/"); }

TEST_P(EveryDevice, OtherOps) {
    std::vector<Case> cases = sweep_cases(SweepSize::quick);
    std::erase_if(cases, [](const Case& test) {
        return test.name.starts_with("matmul/") || test.name.starts_with("attention/") ||
               test.name.starts_with("fault/");
    });
    expect_all_pass(cases);
}

TEST_P(EveryDevice, OffsetsPast32Bits) {
    const Tally tally = expect_no_failure(filter_cases(sweep_cases(SweepSize::full), "fault/int32-index/"));
    if (tally.unsupported > 0) GTEST_SKIP() << "the device has too little memory for " << tally.unsupported << " cases";
    EXPECT_GT(tally.passed, 0);
}

TEST_P(EveryDevice, AttentionFile) {
    SKIP_WITHOUT_SHARED("conformance");
    expect_all_pass(must(read_cases(test::shared_path("conformance/ops/flash_attn.gguf"))));
}

TEST_P(EveryDevice, RopeFile) {
    SKIP_WITHOUT_SHARED("conformance");
    expect_all_pass(must(read_cases(test::shared_path("conformance/ops/rope.gguf"))));
}

TEST_P(EveryDevice, HyperConnectionAndIndexerFiles) {
    SKIP_WITHOUT_SHARED("conformance");
    for (const std::string file : {"hyper_connection.gguf", "lightning_indexer.gguf", "top_k.gguf"})
        expect_all_pass(must(read_cases(test::shared_path("conformance/ops/" + file))));
}

TEST_P(EveryDevice, ConvolutionAndLossFiles) {
    SKIP_WITHOUT_SHARED("conformance");
    for (const std::string file : {"conv_2d.gguf", "conv_transpose_2d.gguf", "cross_entropy.gguf"})
        expect_all_pass(must(read_cases(test::shared_path("conformance/ops/" + file))));
}

TEST_P(EveryDevice, GateFile) {
    SKIP_WITHOUT_SHARED("conformance");
    expect_all_pass(must(read_cases(test::shared_path("conformance/ops/glu.gguf"))));
}

TEST_P(EveryDevice, ExpertFile) {
    SKIP_WITHOUT_SHARED("conformance");
    const Tally tally = expect_no_failure(must(read_cases(test::shared_path("conformance/ops/mul_mat_id.gguf"))));
    EXPECT_EQ(tally.passed, 10);
}

TEST_P(EveryDevice, StorageTypeFile) {
    SKIP_WITHOUT_SHARED("conformance");
    int expected = 0;
    for (const FormatInfo& format : all_formats())
        if (format.format != Format::f32) expected += 7 * can_decode(format.format);
    EXPECT_EQ(expect_no_failure(must(read_cases(test::shared_path("conformance/quants.gguf")))).passed, expected);
}

INSTANTIATE_TEST_SUITE_P(Backends, EveryDevice, testing::ValuesIn(targets()), testing::PrintToStringParamName());

}  // namespace
}  // namespace skiff::checks
