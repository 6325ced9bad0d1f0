// The portable kernels against the f64 reference, on GPUs of several kinds.
#include "check/sweep.h"

#include "backends/interpreter/interpreter.h"
#include "check/attention_problem.h"
#include "check/conformance.h"
#include "support/test_support.h"

namespace skiff::checks {
namespace {

constexpr std::array<GpuTraits, 6> gpus = {{
    {.subgroup_size = 1, .compute_units = 1, .workgroup_memory_bytes = 32 << 10, .plain_weights = true},
    {.subgroup_size = 4, .compute_units = 2, .workgroup_memory_bytes = 24 << 10, .matrix_tiles = false},
    {.subgroup_size = 8, .compute_units = 1, .workgroup_memory_bytes = 32 << 10, .reference_attention = true},
    {.subgroup_size = 16, .compute_units = 3, .workgroup_memory_bytes = 64 << 10},
    {.subgroup_size = 32, .compute_units = 8, .workgroup_memory_bytes = 48 << 10},
    {.subgroup_size = 64,
     .compute_units = 2,
     .workgroup_memory_bytes = 64 << 10,
     .matrix_tiles = false,
     .plain_weights = true},
}};

// Runs every `step`th case.
void expect_all_pass(const GpuTraits& gpu, const std::vector<Case>& cases, size_t first = 0, size_t step = 1) {
    ASSERT_GT(cases.size(), first);
    const std::unique_ptr<Device> device = make_interpreter(gpu);
    for (size_t i = first; i < cases.size(); i += step) {
        const Outcome outcome = cases[i].run(*device);
        EXPECT_EQ(outcome.verdict, Outcome::passed) << describe(cases[i], outcome);
    }
}

std::vector<Case> quick_cases(std::string_view text) { return filter_cases(sweep_cases(SweepSize::quick), text); }

class EveryGpu : public testing::TestWithParam<size_t> {};

TEST_P(EveryGpu, SmallSweep) { expect_all_pass(gpus[GetParam()], sweep_cases(SweepSize::small)); }

// The small sweep has no prompt long enough for tiles or for tall bands of attention.
TEST_P(EveryGpu, ShareOfThePrompts) {
    for (const std::string_view kind : {"matmul/one_row/", "attention/queries/", "attention/size/", "route/",
                                        "experts/duplicate_ids/", "experts/extras/"}) {
        const size_t step = kind == "attention/size/" ? 2 * gpus.size() + 1 : gpus.size();
        expect_all_pass(gpus[GetParam()], quick_cases(kind), GetParam(), step);
    }
}

INSTANTIATE_TEST_SUITE_P(Subgroups, EveryGpu, testing::Range<size_t>(0, gpus.size()),
                         [](const auto& test) { return fmt::format("Of{}", gpus[test.param].subgroup_size); });

// A stored value serves every model and every kind of GPU.
TEST(PortableKernels, EveryTunedSize) {
    size_t turn = 0;
    for (const TuningParameter& parameter : tuning_parameters()) {
        const bool is_of_products = parameter.name.starts_with("strip_");
        for (const int value : parameter.values) {
            for (GpuTraits gpu : {gpus[1], gpus[3 + turn++ % 2]}) {
                SCOPED_TRACE(fmt::format("{} {} with subgroups of {}", parameter.name, value, gpu.subgroup_size));
                gpu.tuning.*parameter.field = value;
                const std::vector<Case> small = sweep_cases(SweepSize::small);
                expect_all_pass(gpu, filter_cases(small, is_of_products ? "matmul/" : "attention/"), turn % 7, 7);
                if (!is_of_products) expect_all_pass(gpu, filter_cases(small, "attention/prompt/q4_0"));
            }
        }
    }
}

TEST(PortableKernels, TakeTheSizesThatWereStored) {
    const test::TemporaryFolder cache;
    setenv("SKIFF_CACHE", cache.path().c_str(), 1);
    register_backend(interpreter_backend());
    Random random("stored");
    const AttentionSetup setup = plain_setup(Format::f16, Format::f16, 1, 1, 32, 32);
    const Problem problem = attention_problem(setup, {{random_sequence(setup, 1, 2000, random)}}, random);
    const auto scratch_bytes = [&] {
        return test::must(open_device("interpreter"))->select(problem.graph.nodes()[0], problem.bounds)->scratch_bytes;
    };
    const int64_t untuned = scratch_bytes();
    test::must(store_tuning(*test::must(open_device("interpreter")), {.key_splits = 16}));
    EXPECT_GT(scratch_bytes(), 3 * untuned);
    unsetenv("SKIFF_CACHE");
}

TEST(PortableKernels, KnownFaultsOfAttention) { expect_all_pass(gpus[4], quick_cases("fault/")); }

TEST(PortableKernels, ProductsOfActivationsBeyondF16) {
    GpuTraits gpu = gpus[4];
    expect_all_pass(gpu, quick_cases("matmul/extremes/"));
    gpu.plain_weights = true;
    expect_all_pass(gpu, quick_cases("matmul/extremes/q"));
}

// The subgroups' size decides how they share out the tiles.
TEST(PortableKernels, FusedPromptsOnTiles) {
    for (const int size : {8, 16, 32, 64}) {
        const GpuTraits gpu = {size, 2, size == 8 ? 32 << 10 : 48 << 10};
        expect_all_pass(gpu,
                        quick_cases(size % 32 ? "matmul/bias/q8_0/201x576/t40" : "matmul/residual/q6_K/200x768/t40"));
        expect_all_pass(gpu, quick_cases("attention/chain/q4_0-q8_0/d80-80/h3-3/s2/t71/"));
    }
    expect_all_pass(gpus[4], quick_cases("matmul/rms_silu_gated/q4_K+q4_K/600+600x768/t40"));
    expect_all_pass(gpus[4], quick_cases("matmul/rms_qkv/q4_K+q4_K+q6_K/400+32+32x768/t40"));
}

TEST(PortableKernels, ConvolutionsWithStagedImages) {
    for (const GpuTraits& gpu : {GpuTraits{16, 2, 16 << 10}, gpus[4]})
        expect_all_pass(gpu, quick_cases("convolution/f16/"));
}

TEST(PortableKernels, SparseAttentionAndItsChoiceOfKeys) {
    for (const std::string_view kind : {"top_k/", "indexer/", "sparse_attention/", "pool_tokens/"})
        expect_all_pass(gpus[4], quick_cases(kind));
}

TEST(PortableKernels, Recurrences) { expect_all_pass(gpus[4], quick_cases("state_scan/")); }

TEST(PortableKernels, LinearScans) { expect_all_pass(gpus[4], quick_cases("linear_scan/")); }

TEST(PortableKernels, ProductsWithF32Weights) { expect_all_pass(gpus[4], quick_cases("matmul/plain/f32/")); }

TEST(PortableKernels, ConformanceFiles) {
    SKIP_WITHOUT_SHARED("conformance");
    for (const std::string file :
         {"flash_attn.gguf", "rope.gguf", "glu.gguf", "hyper_connection.gguf", "lightning_indexer.gguf", "top_k.gguf",
          "ssm_conv.gguf", "ssm_scan.gguf", "gated_delta_net.gguf"})
        expect_all_pass(gpus[4], test::must(read_cases(test::shared_path("conformance/ops/" + file))));
}

}  // namespace
}  // namespace skiff::checks
