// What holds of the portable kernels beyond their results, which tests/interpreter compares with the reference.
#include "kernels/portable.h"

#include <gmock/gmock.h>
#include <sys/mman.h>

#include <bit>
#include <cmath>
#include <random>

#include "base/numeric.h"
#include "formats/cache_rounding.h"
#include "graph/graph.h"
#include "kernels/interpret.h"
#include "kernels/print_cuda.h"
#include "support/test_support.h"

namespace skiff {
namespace {

using Bytes = std::span<std::byte>;
using test::must;

constexpr GpuTraits h100 = {.subgroup_size = 32, .compute_units = 132, .workgroup_memory_bytes = 48 << 10};

Node node_of(Op op, const std::vector<TensorType>& types) {
    Graph graph;
    std::vector<Value> inputs;
    inputs.reserve(types.size());
    for (const TensorType& type : types) inputs.push_back(graph.input("", type));
    graph.apply(std::move(op), inputs);
    must(graph.status());
    return graph.nodes()[0];
}

Node matmul(Format format, int64_t rows, int64_t width) {
    return node_of(op::MatMul{}, {{Format::f32, {Symbol::tokens, width}}, {format, {rows, width}}});
}

Node attention(Format format, int64_t pages, int64_t head_size) {
    const TensorType cache = {format, {pages, 8, page_tokens, head_size}};
    return node_of(op::Attention{.scale = 1}, {{Format::f32, {Symbol::tokens, 32, head_size}},
                                               cache,
                                               cache,
                                               {Format::i32, {Symbol::sequences, 4}},
                                               {Format::i32, {Symbol::page_entries}}});
}

template <class T>
Bytes bytes_of(std::vector<T>& values) {
    return std::as_writable_bytes(std::span(values));
}

// For nodes of fixed sizes that need no scratch.
void run(const Node& node, const std::vector<Bytes>& inputs, Bytes output = {}) {
    GpuTraits gpu = h100;
    gpu.reference_attention = true;
    for (const PortableLaunch& launch : must(build_portable(node, {}, gpu)).launches) {
        std::vector<Bytes> buffers;
        buffers.reserve(launch.arguments.size());
        for (const Argument& argument : launch.arguments)
            buffers.push_back(argument.source == Argument::input ? inputs[argument.index] : output);
        must(kl::interpret(*launch.program, launch.workgroups, buffers));
    }
}

std::string source_of(const Node& node, const Bounds& bounds) {
    std::string source;
    for (const PortableLaunch& launch : must(build_portable(node, bounds, h100)).launches)
        source += print_cuda(*launch.program).source;
    return source;
}

// Zeros that take memory only where they are touched.
class SparseMemory {
public:
    explicit SparseMemory(size_t size)
        : data_(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
          size_(size) {
        if (data_ == MAP_FAILED) throw std::runtime_error("cannot reserve addresses");
    }
    ~SparseMemory() { munmap(data_, size_); }
    Bytes bytes() const { return {static_cast<std::byte*>(data_), size_}; }

private:
    void* data_;
    size_t size_;
};

TEST(Portable, DeclinesWhatDecomposesOrIsFusedOrRepacked) {
    EXPECT_FALSE(has_portable(node_of(op::Activation{op::Activation::silu}, {{Format::f32, {4, 4}}})));
    Node node = matmul(Format::q4_0, 8, 32);
    EXPECT_TRUE(has_portable(node));
    node.inputs[op::MatMul::weight].type.layout = Layout{2};
    EXPECT_FALSE(has_portable(node));
    node = matmul(Format::q4_0, 8, 32);
    node.op = op::MatMul{.norm = op::Norm{1e-5f}};
    EXPECT_FALSE(has_portable(node));
}

TEST(Portable, CacheWriteGivesTheBitsOfEncode) {
    constexpr int tokens = 64, width = 96;  // rows of three blocks, so that tokens share words
    std::mt19937 random(1);
    std::vector<float> x(tokens * width);
    for (int i = 0; i < tokens * width; i++) {
        const int token = i / width;
        const float normal = std::normal_distribution<float>()(random);
        // Zeros; ties, both of magnitude and in rounding; then sizes from below f32's range to above f16's.
        x[i] = token == 0 ? 0 : token < 16 ? std::round(4 * normal) / 2 : std::ldexp(normal, 4 * token - 210);
    }
    x[15 * width + 3] = -NAN;
    x[15 * width + 40] = INFINITY;
    x[14 * width] = 127;
    std::vector<int32_t> slots(tokens);
    for (int token = 0; token < tokens; token++) slots[token] = token * 5 % tokens;

    constexpr int most_queries = 6;
    std::vector<float> queries(tokens * most_queries * width);
    for (float& query : queries) query = std::normal_distribution<float>()(random);
    std::fill_n(queries.begin() + 20 * width, 12 * width, 0.0f);

    for (const FormatInfo& format : all_formats()) {
        for (const int group : {0, 1, most_queries}) {
            if (!(group > 0 ? takes_guides : is_cache_format)(format.format)) continue;
            const int64_t row_bytes = stored_bytes(format.format, width);
            std::vector<std::byte> cache(tokens * row_bytes), expected = cache;
            for (int token = 0; token < tokens; token++)
                encode_head(format.format, std::span(x).subspan(token * width, width),
                            std::span(queries).subspan(token * group * width, group * width),
                            &expected[slots[token] * row_bytes]);
            std::vector<TensorType> types = {{format.format, {1, 1, page_tokens, width}},
                                             {Format::f32, {tokens, 1, width}},
                                             {Format::i32, {tokens}}};
            if (group > 0) types.push_back({Format::f32, {tokens, group, width}});
            run(node_of(op::CacheWrite{}, types), {bytes_of(cache), bytes_of(x), bytes_of(slots), bytes_of(queries)});
            const auto agreeing = std::ranges::mismatch(cache, expected).in1 - cache.begin();
            EXPECT_EQ(agreeing, std::ssize(cache)) << format.name << " with " << group << " queries";
        }
    }
}

TEST(Portable, GatherDecodesEveryFormatExactlyPast32Bits) {
    std::mt19937 random(2);
    for (const FormatInfo& format : all_formats()) {
        if (!can_decode(format.format)) continue;
        const int64_t width = format.block_elements == 1 ? 37 : 3 * format.block_elements;
        const int64_t row_bytes = stored_bytes(format.format, width), rows = (int64_t{1} << 34) / row_bytes + 3;
        const SparseMemory table(round_up(rows * row_bytes, 4));
        std::vector<int32_t> indices = {1, static_cast<int32_t>(rows - 1), static_cast<int32_t>(rows - 2)};
        std::vector<float> expected(3 * width), actual(3 * width);
        for (int i = 0; i < 3; i++) {
            const Bytes row = table.bytes().subspan(indices[i] * row_bytes, row_bytes);
            // Without this bit in the upper byte, no float is infinite.
            for (int64_t at = 0; at < row_bytes; at++)
                row[at] = static_cast<std::byte>(random() & (at % 2 ? 0xbf : 0xff));
            decode(format.format, row.data(), std::span(expected).subspan(i * width, width));
        }
        run(node_of(op::Gather{}, {{format.format, {rows, width}}, {Format::i32, {3}}}),
            {table.bytes(), bytes_of(indices)}, bytes_of(actual));
        EXPECT_EQ(actual, expected) << format.name;
    }
}

TEST(Portable, AttentionReadsPagesAndBiasesPast32Bits) {
    constexpr int64_t pages = (1 << 22) + 1, bias_width = int64_t{1} << 31, width = 32;
    const TensorType cache_type = {Format::f16, {pages, 1, page_tokens, width}};
    const SparseMemory cache(2 * cache_type.elements({})), bias(4 * (2 * bias_width + 3));
    const Bytes page = cache.bytes().last(2 * page_tokens * width);
    for (int key = 0; key < 3; key++) encode(Format::f16, std::vector<float>(width, key + 1), &page[2 * key * width]);
    store_unaligned<float>(&bias.bytes()[4 * 2 * bias_width], -INFINITY);

    std::vector<float> queries(3 * width), output(3 * width);
    std::vector<op::SequenceSpan> sequences = {{.token_count = 3, .length = 3}};
    std::vector<int32_t> page_table = {pages - 1};
    run(node_of(op::Attention{.scale = 1}, {{Format::f32, {3, 1, width}},
                                            cache_type,
                                            cache_type,
                                            {Format::i32, {1, 4}},
                                            {Format::i32, {1}},
                                            {Format::f32, {3, 1, bias_width}}}),
        {bytes_of(queries), cache.bytes(), cache.bytes(), bytes_of(sequences), bytes_of(page_table), bias.bytes()},
        bytes_of(output));
    EXPECT_THAT((std::array{output[0], output[width], output[2 * width]}), testing::ElementsAre(1, 1.5f, 2.5f));
}

TEST(Portable, ManyWorkgroupsFoldIntoTwoAxes) {
    constexpr int rows = 65537;
    const Node node = node_of(op::Sum{}, {{Format::f32, {rows, 1}}});
    EXPECT_THAT(must(build_portable(node, {}, h100)).launches[0].workgroups, testing::ElementsAre(32769, 2, 1));
    std::vector<float> x(rows), sums(rows);
    for (int row = 0; row < rows; row++) x[row] = row + 1;
    run(node, {bytes_of(x)}, bytes_of(sums));
    EXPECT_EQ(sums, x);
}

TEST(Portable, MoreWorkgroupsThanTwoAxesHoldAreAnError) {
    const auto sum_of = [](int64_t rows) { return node_of(op::Sum{}, {{Format::f32, {65535, rows, 1}}}); };
    EXPECT_TRUE(build_portable(sum_of(65535), {}, h100).ok());
    EXPECT_TRUE(test::fails_with(build_portable(sum_of(65536), {}, h100), "f32[65535, 65536, 1] is too large"));
}

TEST(Portable, AnAxisPast32BitsIsAnError) {
    constexpr int64_t size = int64_t{1} << 32;
    EXPECT_TRUE(
        test::fails_with(build_portable(node_of(op::Sum{}, {{Format::f32, {1, size}}}), {}, h100), "too large"));
    EXPECT_TRUE(
        test::fails_with(build_portable(node_of(op::Sum{}, {{Format::f32, {size, 1}}}), {}, h100), "too large"));
}

TEST(Portable, ARowWhoseLoopWouldWrapIsAnError) {
    constexpr int64_t widest = (int64_t{1} << 32) - 256;
    for (const Op& op : {Op(op::Sum{}), Op(op::Maximum{}), Op(op::Norm{})}) {
        const auto built = [&](int64_t width) {
            return build_portable(node_of(op, {{Format::f32, {1, width}}}), {}, h100);
        };
        EXPECT_TRUE(built(widest).ok()) << op_name(op);
        EXPECT_TRUE(test::fails_with(built(widest + 1), "too large")) << op_name(op);
    }
}

TEST(Portable, BoundsOfOneKindShareTheirSource) {
    const Bounds short_prompt = {.tokens = 256, .page_entries = 16, .sequence_tokens = 256};
    const Bounds long_prompt = {.tokens = 2048, .sequences = 4, .page_entries = 4096, .sequence_tokens = 2048};
    const Node product = matmul(Format::q4_k, 4096, 4096);
    EXPECT_EQ(source_of(product, short_prompt), source_of(product, long_prompt));
    EXPECT_EQ(source_of(product, {.tokens = 2}), source_of(product, {.tokens = 16}));
    const Node small_cache = attention(Format::q4_0, 16, 128), large_cache = attention(Format::q4_0, 4096, 128);
    EXPECT_EQ(source_of(small_cache, {.tokens = 1024, .sequence_tokens = 1024}), source_of(large_cache, long_prompt));
    EXPECT_EQ(source_of(small_cache, {.page_entries = 16}),
              source_of(large_cache, {.tokens = 4, .sequences = 4, .page_entries = 4096}));
}

TEST(Portable, AttentionSplitsOnlyForFewQueriesAndNeverAsTheReference) {
    const Node node = attention(Format::q8_0, 256, 128);
    const Bounds decode = {.page_entries = 256},
                 prompt = {.tokens = 2048, .page_entries = 256, .sequence_tokens = 2048};
    EXPECT_EQ(must(build_portable(node, decode, h100)).launches[0].workgroups[2], 64);
    EXPECT_EQ(portable_scratch_bytes(node, prompt, h100), 0);
    GpuTraits reference = h100;
    reference.reference_attention = true;
    EXPECT_EQ(must(build_portable(node, decode, reference)).launches.size(), 1);
}

TEST(Portable, AScanThatErasesFitsTheEightBindingsOfWebGpu) {
    const TensorType type = {Format::f32, {1, 8, 8, 8}};  // of the state too
    const Node node = node_of(op::LinearScan{}, std::vector<TensorType>(7, type));
    for (const PortableLaunch& launch : must(build_portable(node, {}, h100)).launches)
        EXPECT_LE(std::ssize(launch.arguments), 8);
}

TEST(Portable, KernelsFitTheDevicesWorkgroupMemory) {
    const Bounds prompt = {.tokens = 512, .sequence_tokens = 512};
    for (const int64_t memory : {24 << 10, 32 << 10, 36 << 10, 48 << 10})
        for (const int width : {1, 4, 64})
            for (const Node& node :
                 {matmul(Format::f32, 64, 64), attention(Format::f16, 1, 64), attention(Format::f16, 1, 576)})
                for (const PortableLaunch& launch : must(build_portable(node, prompt, {width, 8, memory})).launches)
                    EXPECT_LE(launch.program->workgroup_memory_bytes(), memory) << launch.program->name << " " << width;
}

}  // namespace
}  // namespace skiff
