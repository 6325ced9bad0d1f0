// NVRTC needs no GPU, so every machine that has it can check that the kernels compile for each generation.
#include "device/compile.h"

#include <algorithm>

#include "backends/cuda/compiler.h"
#include "backends/cuda/layouts.h"
#include "backends/cuda/select.h"
#include "formats/cache_rounding.h"
#include "graph/graph.h"
#include "support/test_support.h"

namespace skiff::cuda {
namespace {

using test::must;

// Chooses kernels as a GPU of the target's kind would, and can do nothing else.
class PlanningDevice : public Device {
public:
    explicit PlanningDevice(const Target& target) : target_(target) {}

    Layout layout_for(const TensorType& type, Use use) const override { return choose_layout(type, use, target_); }
    std::optional<Kernel> select(const Node& node, const Bounds& bounds) const override {
        return select_kernel(node, bounds, target_);
    }

    std::string description() const override { return "no GPU"; }
    int64_t free_memory() const override { return 0; }
    Result<double> measure_read_bandwidth() override { return fail("no GPU"); }
    Result<std::unique_ptr<Buffer>> allocate(int64_t) override { return fail("no GPU"); }
    Result<std::unique_ptr<Buffer>> load(const TensorType&, const SharedBytes&) override { return fail("no GPU"); }
    Result<std::unique_ptr<Plan>> instantiate(Schedule) override { return fail("no GPU"); }
    Result<std::unique_ptr<Stream>> create_stream() override { return fail("no GPU"); }

private:
    Target target_;
};

struct Block {
    Format narrow = Format::q4_k, wide = Format::q6_k, keys = Format::q4_0, values = Format::q4_0;
    int64_t width = 4096, hidden = 14336, heads = 32, cache_heads = 8, key_size = 128, value_size = 128;
    int64_t experts = 0;
    bool shows_queries = false;  // which keeps the cache writes from being fused
};

// One transformer block between tied embeddings.
Graph block_graph(const Device& device, const Block& block) {
    Graph graph;
    const auto input = [&](Format format, Shape shape, std::optional<Use> use = {}) {
        TensorType type = {format, std::move(shape)};
        if (use) type.layout = device.layout_for(type, *use);
        return graph.input("", type);
    };
    const auto times = [&](const Value& x, Format format, int64_t rows) {
        return x ? graph.matmul(x, input(format, {rows, x.type.width()}, Use::matrix)) : x;
    };
    const auto norm = [&](const Value& x) {
        return graph.apply(op::Norm{1e-5f}, {x, input(Format::f32, {block.width})});
    };
    const auto rotate = [&](const Value& x, Format cache, int64_t size) {
        return is_quantized(cache) ? graph.apply(op::Hadamard{size & -size, size}, {x}) : x;
    };
    const Dim tokens = Symbol::tokens;
    const Value positions = input(Format::i32, {tokens, 1}), frequencies = input(Format::f32, {block.key_size / 2, 1});
    const Value slots = input(Format::i32, {tokens});

    Value x = graph.gather(input(block.wide, {32000, block.width}, Use::matrix), input(Format::i32, {tokens}));
    const Value normed = norm(x);
    const auto heads = [&](Format format, int64_t count, int64_t size) {
        return graph.view(times(normed, format, count * size), {tokens, count, size});
    };
    const auto turned = [&](int64_t count) {
        const Value roped =
            graph.apply(op::Rope{}, {heads(block.narrow, count, block.key_size), positions, frequencies});
        return rotate(roped, block.keys, block.key_size);
    };
    const auto cached = [&](const Value& rows, Format format, int64_t size, Use use, const Value& guides = {}) {
        return graph.apply(op::CacheWrite{},
                           {input(format, {64, block.cache_heads, page_tokens, size}, use), rows, slots, guides});
    };
    const Value queries = turned(block.heads);
    const Value keys = cached(turned(block.cache_heads), block.keys, block.key_size, Use::keys,
                              takes_guides(block.keys) ? queries : Value{});
    const Value values =
        cached(rotate(heads(block.wide, block.cache_heads, block.value_size), block.values, block.value_size),
               block.values, block.value_size, Use::values);
    if (block.shows_queries) graph.add_output(queries);
    const Value attended =
        graph.apply(op::Attention{0.1f}, {queries, keys, values, input(Format::i32, {Symbol::sequences, 4}),
                                          input(Format::i32, {Symbol::page_entries})});
    const Value joined =
        graph.view(rotate(attended, block.values, block.value_size), {tokens, block.heads * block.value_size});
    x = graph.add(x, times(joined, block.narrow, block.width));
    const Value fed = norm(x);
    if (block.experts > 0) {
        const std::vector<Value> routed =
            graph.apply_all(op::Route{.used = 8, .normalize = true}, {times(fed, Format::f32, block.experts)});
        const auto through = [&](const Value& rows, Format format, int64_t size) {
            return graph.apply(
                op::ExpertMatMul{},
                {rows, input(format, {block.experts, size, rows.type.width()}, Use::experts), routed[0]});
        };
        const Value gated =
            graph.apply(op::Activation{op::Activation::silu},
                        {through(fed, block.narrow, block.hidden), through(fed, block.narrow, block.hidden)});
        graph.add_output(
            graph.add(x, graph.apply(op::WeightedSum{}, {through(gated, block.wide, block.width), routed[1]})));
        return graph;
    }
    const Value gated = graph.apply(op::Activation{op::Activation::silu},
                                    {times(fed, block.narrow, block.hidden), times(fed, block.narrow, block.hidden)});
    graph.add_output(graph.add(x, times(gated, block.wide, block.width)));
    return graph;
}

Target target_of(int architecture) {
    const int64_t kibibytes = architecture == 90 || architecture == 100 ? 227
                              : architecture == 80                      ? 163
                              : architecture < 80                       ? 64
                                                                        : 99;
    return {architecture, architecture, architecture == 90 ? 132 : 80, kibibytes << 10};
}

Bounds one_sequence(int64_t tokens) { return {.tokens = tokens, .page_entries = 64, .sequence_tokens = tokens}; }

std::vector<Launch> launches_for(const Target& target, const Block& block, const Bounds& bounds) {
    const PlanningDevice device(target);
    std::vector<Launch> launches;
    const Schedule schedule = must(make_schedule(device, block_graph(device, block), bounds));
    for (const Step& step : schedule.steps)
        for (Launch& launch : must(launches_of(step, bounds, target))) launches.push_back(std::move(launch));
    return launches;
}

std::string entries(const std::vector<Launch>& launches) {
    std::string names;
    for (const Launch& launch : launches) names += (names.empty() ? "" : " ") + launch.entry;
    return names;
}

class Compiling : public testing::Test {
protected:
    void SetUp() override {
        if (const Status loaded = load_compiler(13); !loaded) GTEST_SKIP() << loaded.error().message;
    }

    static void compile_all(const std::vector<Launch>& launches, const Target& target) {
        for (const Launch& launch : launches) {
            if (find_compiled(launch.source, target)) continue;
            EXPECT_TRUE(must(compile_source(launch.source, target)).starts_with("\177ELF")) << launch.entry;
        }
    }
};

TEST(Selecting, GenerationFusesABlockIntoSevenKernels) {
    EXPECT_EQ(entries(launches_for(target_of(90), {}, one_sequence(1))),
              "gather matvec prepare_attention attend_split_keys merge_key_splits matvec matvec matvec");
}

TEST(Selecting, OnePlaneThatPagesCannotHoldMakesBothPlain) {
    const PlanningDevice device(target_of(90));
    EXPECT_FALSE(needs_plain_caches(device, block_graph(device, {.keys = Format::q8_0, .values = Format::f16})));
    for (const Format format : {Format::q4_1, Format::q5_0, Format::q5_1, Format::iq4_nl}) {
        EXPECT_TRUE(needs_plain_caches(device, block_graph(device, {.keys = format})));
        EXPECT_TRUE(needs_plain_caches(device, block_graph(device, {.values = format})));
        const Block block = {.keys = format, .values = format};
        EXPECT_EQ(entries(launches_for(target_of(90), block, one_sequence(1))).find("attend_split_keys"),
                  std::string::npos);
    }
}

TEST(Selecting, EveryHeadSizeAndPairGetsTensorCoresAndFitsSharedMemory) {
    for (const int architecture : {80, 86, 90, 120}) {
        const Target target = target_of(architecture);
        for (const int64_t size : {32, 64, 96, 128, 192, 256, 512, 576}) {
            for (const Format keys : {Format::f16, Format::q4_0}) {
                for (const int64_t tokens : {1, 32, 512}) {
                    const Block block = {.keys = keys, .values = Format::bf16, .key_size = size, .value_size = size};
                    const std::vector<Launch> launches = launches_for(target, block, one_sequence(tokens));
                    EXPECT_NE(entries(launches).find("attend_split_keys"), std::string::npos);
                    for (const Launch& launch : launches)
                        EXPECT_LE(launch.shared_bytes, target.shared_bytes) << launch.entry;
                }
            }
        }
    }
}

class EachGeneration : public Compiling, public testing::WithParamInterface<int> {};

TEST_P(EachGeneration, CompilesGenerationAndPrompts) {
    const Target target = target_of(GetParam());
    for (const int64_t tokens : {1, 512}) compile_all(launches_for(target, {}, one_sequence(tokens)), target);
}

INSTANTIATE_TEST_SUITE_P(Cuda, EachGeneration, testing::Values(90, 75, 80, 86, 100, 120));

TEST_F(Compiling, SmallBatches) {
    for (const int64_t tokens : {8, 32})
        compile_all(launches_for(target_of(90), {}, one_sequence(tokens)), target_of(90));
}

TEST_F(Compiling, OtherFormatsAndHeadSizes) {
    const Block floats = {Format::f16, Format::q8_0, Format::f16, Format::bf16, 576, 1536, 9, 3, 72, 72};
    const Block blocks = {Format::q5_k, Format::q5_1, Format::q8_0, Format::q8_0, 1024, 3072, 16, 8, 192, 128};
    for (const Block& block : {floats, blocks})
        for (const int64_t tokens : {2, 256})
            compile_all(launches_for(target_of(90), block, one_sequence(tokens)), target_of(90));
}

TEST_F(Compiling, GuidedKeysThatAreWrittenApart) {
    std::vector<Launch> launches = launches_for(target_of(90), {.heads = 56, .shows_queries = true}, one_sequence(1));
    std::erase_if(launches, [](const Launch& launch) { return launch.entry != "prepare_attention"; });
    ASSERT_EQ(launches.size(), 2);
    compile_all(launches, target_of(90));
}

TEST_F(Compiling, Experts) {
    const Block block = {.width = 2048, .hidden = 768, .cache_heads = 4, .experts = 128};
    for (const int64_t tokens : {1, 512})
        compile_all(launches_for(target_of(90), block, one_sequence(tokens)), target_of(90));
}

TEST(Filters, StayPlainUnlessEveryReaderTakesTheLayout) {
    const auto layout_for = [](int64_t groups, bool is_also_viewed) {
        const op::Convolution op = {{{9, 3}}, 16 * groups, groups};
        Graph graph;
        const Value filters = graph.input("filters", {Format::f16, {64, 16, 3}});
        graph.add_output(graph.apply(op, {graph.input("x", {Format::f32, {2, op.image_elements()}}), filters}));
        if (is_also_viewed) graph.view(filters, {64, 48});
        must(graph.status());
        return filters_layout_in(PlanningDevice(target_of(90)), graph, filters, {});
    };
    EXPECT_EQ(layout_for(1, false), filters_layout);
    EXPECT_EQ(layout_for(2, false), Layout::plain);
    EXPECT_EQ(layout_for(1, true), Layout::plain);
}

TEST_F(Compiling, Convolutions) {
    const Target target = target_of(90);
    for (const op::Convolution& op : {op::Convolution{{{56, 3, 2, 1}, {56, 3, 2, 1}}, 128},
                                      {{{14, 3, 2, 1}, {14, 3, 2, 1}}, 512},
                                      {{{9, 3, 2}, {900, 1}}, 35}}) {
        for (const bool is_constant : {true, false}) {
            TensorType filters = {Format::f16, {160, op.channels, op.axes[0].taps, op.axes[1].taps}};
            if (is_constant) filters.layout = choose_layout(filters, Use::filters, target);
            Graph graph;
            graph.add_output(graph.apply(
                op, {graph.input("x", {Format::f32, {32, op.image_elements()}}), graph.input("filters", filters)}));
            const Schedule schedule = must(make_schedule(PlanningDevice(target), graph, {}));
            const std::vector<Launch> launches = must(launches_of(schedule.steps[0], {}, target));
            EXPECT_EQ(entries(launches), is_constant ? "convolve" : "arrange_filters convolve");
            compile_all(launches, target);
        }
    }
}

TEST_F(Compiling, RepackingOfEveryFormat) {
    for (const FormatInfo& format : all_formats()) {
        const TensorType type = {format.format, {64, 256}};
        if (choose_layout(type, Use::matrix, target_of(90)) == tiles_layout)
            compile_all({repack_launch(WeightTiles(type))}, target_of(90));
    }
}

TEST_F(Compiling, CodebooksAndNarrowCodes) {
    for (const auto& [narrow, wide] : {std::pair{Format::iq1_s, Format::iq2_xs}, {Format::tq1_0, Format::q1_0}}) {
        const Block block = {narrow, wide, Format::f16, Format::f16, 512, 1024, 4, 2};
        compile_all(launches_for(target_of(90), block, one_sequence(1)), target_of(90));
    }
}

TEST(Selecting, TilesHoldEveryBlockFormatInItsOwnSizeButTwo) {
    std::string grown;
    for (const FormatInfo& format : all_formats()) {
        if (!block_traits(format.format)) continue;
        const TileFormat* tiles = find_tile_format(format.format);
        ASSERT_TRUE(tiles) << format.name;
        if (tiles->unit_bytes != stored_bytes(format.format, tile_rows * tiles->unit_columns))
            grown += fmt::format("{} ", format.name);
    }
    EXPECT_EQ(grown, "iq4_xs mxfp4 ");
}

TEST(Selecting, CodebooksLeaveRoomInSharedMemory) {
    const Target target = target_of(86);
    const Block block = {Format::iq1_m, Format::iq1_m};
    for (const int64_t tokens : {1, 8, 32, 512}) {
        for (const Launch& launch : launches_for(target, block, one_sequence(tokens))) {
            if (launch.entry != "matvec" && launch.entry != "gemm") continue;
            EXPECT_LE(launch.shared_bytes + find_tile_format(Format::iq1_m)->table_bytes, target.shared_bytes);
        }
    }
}

Target deterministic(Target target) {
    target.deterministic = true;
    return target;
}

int64_t constant_of(const Launch& launch, std::string_view name) {
    const std::string start = fmt::format("constexpr int {} = ", name);
    return std::stoll(launch.source.substr(launch.source.find(start) + start.size()));
}

TEST(Selecting, OnlyLongContextsTakeTwoBlocksOfAttentionForAMultiprocessor) {
    const auto items = [](int64_t keys) {
        const Bounds bounds = {.tokens = 1, .page_entries = keys / page_tokens, .sequence_tokens = 1};
        const std::vector<Launch> launches = launches_for(target_of(90), {}, bounds);
        return constant_of(*std::ranges::find(launches, "attend_split_keys", &Launch::entry), "TARGET_ITEMS");
    };
    EXPECT_EQ(items(16384), 132 / 8);
    EXPECT_EQ(items(65536), 2 * 132 / 8);
}

TEST(Selecting, DeterministicSumsHaveTheSamePartsForAnyBatch) {
    const auto parts = [](const Target& target, int64_t tokens) {
        std::vector<int64_t> all;
        for (const Launch& launch : launches_for(target, {}, one_sequence(tokens))) {
            if (launch.entry == "gemm") all.push_back(constant_of(launch, "SPLITS") * constant_of(launch, "FOLDS"));
            if (launch.entry == "matvec_in_order") all.push_back(constant_of(launch, "PARTS"));
            if (launch.entry == "attend_in_order") all.push_back(constant_of(launch, "TILE_KEYS"));
        }
        return all;
    };
    EXPECT_NE(parts(target_of(90), 32), parts(target_of(90), 2048));
    for (const Target& target : {deterministic(target_of(90)), deterministic(target_of(86))}) {
        EXPECT_EQ(parts(target, 1).size(), 5);
        for (const int64_t tokens : {2, 32, 200, 2048}) EXPECT_EQ(parts(target, tokens), parts(target, 1));
    }
}

// A gated pair of f16 weights does not fit the shared memory of sm_86 for many tokens.
TEST(Selecting, DeterministicFusionsAreTheSameForAnyBatch) {
    const auto activates_apart = [](const Target& target, int64_t tokens) {
        const Block block = {Format::f16, Format::f16};
        return entries(launches_for(target, block, one_sequence(tokens))).find("elementwise") != std::string::npos;
    };
    EXPECT_NE(activates_apart(target_of(86), 1), activates_apart(target_of(86), 512));
    EXPECT_EQ(activates_apart(deterministic(target_of(86)), 1), activates_apart(deterministic(target_of(86)), 512));
}

TEST_F(Compiling, DeterministicKernels) {
    const Target target = deterministic(target_of(90));
    const Block block = {.width = 2048, .hidden = 768, .cache_heads = 4, .experts = 128};
    for (const int64_t tokens : {1, 512}) compile_all(launches_for(target, block, one_sequence(tokens)), target);
}

TEST_F(Compiling, AFaultySourceIsAnError) {
    EXPECT_TRUE(
        test::fails_with(compile_source("not a kernel", target_of(90)), "could not compile a kernel for sm_90"));
}

}  // namespace
}  // namespace skiff::cuda
