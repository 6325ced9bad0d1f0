// The back end on wgpu-native's first device, which without a GPU is a software one.
#ifdef SKIFF_WGPU_FOLDER
#include "backends/webgpu/device.h"

#include <csignal>
#include <mutex>
#include <thread>

#include "backends/webgpu/native/abort_guard.h"
#include "backends/webgpu/native/library.h"
#include "device/compile.h"
#include "support/portable_backend.h"

namespace skiff::webgpu {
namespace {

using namespace test;

class WebGpu : public testing::Test {
protected:
    void SetUp() override {
        unsetenv("SKIFF_WEBGPU_WITHOUT");
        register_builtin_backends();
        if (!adapters()) GTEST_SKIP() << adapters().error().message;
        functions_ = wgpu;
    }
    void TearDown() override { wgpu = functions_.value_or(wgpu); }

    static std::unique_ptr<Device> open_with(const std::function<void(Adapter&)>& restrict) {
        auto gpu = must(open_adapter(0));
        restrict(gpu->adapter);
        return must(make_device(std::move(gpu), {}));
    }

    // All the WGSL that was compiled for them.
    static std::string expect_pass(Device& device, const std::vector<checks::Case>& cases) {
        static std::mutex mutex;
        static std::string sources;
        static decltype(wgpu.DeviceCreateShaderModule) create;
        create =
            std::exchange(wgpu.DeviceCreateShaderModule, [](WGPUDevice owner, const WGPUShaderModuleDescriptor* it) {
                const WGPUStringView code = reinterpret_cast<const WGPUShaderSourceWGSL*>(it->nextInChain)->code;
                const std::lock_guard lock(mutex);
                sources.append(code.data, code.length);
                return create(owner, it);
            });
        for (const checks::Case& test : cases) {
            const checks::Outcome outcome = test.run(device);
            EXPECT_EQ(outcome.verdict, checks::Outcome::passed) << describe(test, outcome);
        }
        wgpu.DeviceCreateShaderModule = create;
        return std::exchange(sources, {});
    }

private:
    std::optional<Functions> functions_;
};

// A software driver's time goes into compiling. The kernels are Vulkan's too, so these are chosen for what they print.
TEST_F(WebGpu, RunsEveryKindOfInstruction) {
    expect_all_pass("webgpu", cases_named({"elementwise/every_function/", "rope/", "shortlist/301/", "route/grouped/",
                                           "matmul/tiny/q4_0/19x96/t1", "gather/matrix/iq2_xs/", "ngram_embedding/",
                                           "attention/chain/q4_0-q4_0/d64", "state_scan/delta/generation"}));
}

TEST_F(WebGpu, RunsWithNoOptionalFeature) {
    setenv("SKIFF_WEBGPU_WITHOUT", "dot,subgroups", 1);
    const auto device = open_with([](Adapter& adapter) { adapter.features = {}; });
    const std::string sources = expect_pass(*device, cases_named({"matmul/tiny/q4_0/19x96/t1", "norm/layer/"}));
    for (const char* feature : {"subgroup", "dot4", "f16;", "[at & 3u] ="})
        EXPECT_EQ(sources.find(feature), std::string::npos) << feature;
    setenv("SKIFF_WEBGPU_WITHOUT", "colour", 1);
    EXPECT_TRUE(fails_with(open_device("webgpu"), "has 'colour'"));
}

TEST_F(WebGpu, RunsOnSubgroupsWiderThanItsOwn) {
    if (adapters()->front().least_subgroup_size == 1) GTEST_SKIP() << "the device has no subgroups";
    const auto device = open_with([](Adapter& adapter) { adapter.least_subgroup_size = 2; });
    const std::string sources = expect_pass(*device, cases_named({"norm/layer/", "matmul/tiny/f16/19x100/t1"}));
    EXPECT_NE(sources.find("subgroupShuffleXor"), std::string::npos);
}

TEST_F(WebGpu, TensorsMayBeLargerThanABinding) {
    const auto device = open_with([](Adapter& adapter) { adapter.largest_binding = 4096; });
    for (const checks::Case& test : cases_named({"matmul/tiny/q8_0/19x96/t1", "gather/table/f32/"}))
        EXPECT_NE(expect_pass(*device, {test}).find("piece == 1u"), std::string::npos) << test.name;
    const std::string in_many = expect_pass(*device, cases_named({"gather/matrix/f16/37x288/"}));
    EXPECT_NE(in_many.find("case 4u: { return"), std::string::npos);
    const auto caches = open_with([](Adapter& adapter) { adapter.largest_binding = 32768; });
    EXPECT_NE(expect_pass(*caches, cases_named({"cache_write/f16/"})).find("{ let shift"), std::string::npos);
    EXPECT_TRUE(fails_with(must(device->reserve(1 << 30))->commit(1 << 30), "a kernel can reach at most"));
}

TEST_F(WebGpu, OperandsMayOutnumberStorageBindings) {
    const auto device = open_with([](Adapter& adapter) { adapter.storage_bindings = 2; });
    const std::string sources = expect_pass(*device, cases_named({"residual_norm/70/"}));
    EXPECT_NE(sources.find("var<uniform>"), std::string::npos);
    const auto poorer = open_with([](Adapter& adapter) { adapter.storage_bindings = 2, adapter.uniform_bindings = 1; });
    const checks::Outcome outcome = cases_named({"residual_norm/70/"})[0].run(*poorer);
    EXPECT_NE(outcome.note.find("norm: its operands need"), std::string::npos) << outcome.note;
}

TEST_F(WebGpu, TransfersHappenInOrderAtAnyOffset) { expect_transfers_in_order("webgpu"); }

TEST_F(WebGpu, AGrowingBufferKeepsItsBytesAcrossPieces) {
    const auto device = open_with([](Adapter& adapter) { adapter.largest_binding = 1 << 20; });
    const auto stream = must(device->create_stream());
    const auto buffer = must(device->reserve(int64_t{1} << 50));
    std::vector<uint16_t> numbers(1'500'000), back(numbers.size());
    std::iota(numbers.begin(), numbers.end(), 0);
    const auto bytes = std::as_bytes(std::span(numbers));
    constexpr int64_t part = 300'000 / 16;
    for (int64_t at = 0; at < std::ssize(bytes); at += part) {
        must(buffer->commit(at + part));
        must(stream->write({buffer.get(), at}, bytes.subspan(at, part)));
    }
    // Within one piece, and then on into the next.
    must(stream->copy({buffer.get(), 800'000}, {buffer.get(), 8}, 400'002));
    std::copy_n(&numbers[4], 200'001, &numbers[400'000]);
    must(stream->read(std::as_writable_bytes(std::span(back)), {buffer.get()}));
    must(stream->finish());
    EXPECT_TRUE(back == numbers);
}

TEST_F(WebGpu, APlanFollowsABufferThatGrows) {
    constexpr int32_t rows = 3, width = 100'000;
    const auto device = open_with([](Adapter& adapter) { adapter.largest_binding = 1 << 20; });
    Graph graph;
    graph.add_output(graph.apply(op::Sum{}, {graph.input("x", {Format::f32, {Symbol::tokens, width}})}));
    const auto plan = must(compile(*device, graph, {.tokens = rows}));
    const auto x = must(device->reserve(4 * rows * width)), sums = must(device->allocate(4 * rows));
    const auto counts = must(device->allocate(4 * symbol_count));
    const auto stream = must(device->create_stream());
    for (int32_t count = 1; count <= rows; count++) {
        const std::vector<float> row(width, count);
        std::vector<float> results(count);
        must(x->commit(4 * count * width));
        must(stream->write({x.get(), 4 * (count - 1) * width}, std::as_bytes(std::span(row))));
        must(stream->write({counts.get()}, std::as_bytes(std::span(&count, 1))));
        must(stream->launch(*plan, {{{x.get()}}, {{sums.get()}}, {}, {counts.get()}}));
        must(stream->read(std::as_writable_bytes(std::span(results)), {sums.get()}));
        must(stream->finish());
        for (int i = 0; i < count; i++) EXPECT_EQ(results[i], (i + 1) * width);
    }
}

TEST_F(WebGpu, LackOfMemoryIsAnErrorThatPasses) {
    const auto device = must(open_device("webgpu"));
    EXPECT_TRUE(fails_with(device->allocate(int64_t{1} << 50), "out of memory"));
    EXPECT_TRUE(device->allocate(1 << 20));
}

TEST_F(WebGpu, WhatWebGpuRefusesIsAnErrorThatPasses) {
    const auto gpu = must(open_adapter(0));
    EXPECT_TRUE(fails_with(gpu->compile("fn main() { nonsense(); }", {}), "nonsense"));
    EXPECT_TRUE(fails_with(gpu->create_buffer(int64_t{1} << 60), "size"));
    const Owned small = must(gpu->create_buffer(256)), large = must(gpu->create_buffer(512));
    EXPECT_TRUE(fails_with(gpu->copy({small.get(), 0, 512}, {large.get(), 0, 512}), "WebGPU refused"));
    EXPECT_TRUE(gpu->wait());
}

// wgpu-native treats commands that are submitted twice as it does a lost device. The thread is left unfit for it.
TEST_F(WebGpu, WhereWgpuWouldAbortTheDeviceIsLost) {
    static decltype(wgpu.QueueSubmit) submit;
    submit = wgpu.QueueSubmit;
    const auto device = must(open_device("webgpu"));
    const auto buffer = must(device->allocate(8));
    const auto stream = must(device->create_stream());
    wgpu.QueueSubmit = [](WGPUQueue queue, size_t count, const WGPUCommandBuffer* commands) {
        for (int i = 0; i < 2; i++) submit(queue, count, commands);
    };
    std::array<std::byte, 4> word = {};
    std::thread([&] { EXPECT_TRUE(fails_with(stream->read(word, {buffer.get()}), "the device was lost")); }).join();
    wgpu.QueueSubmit = submit;
    EXPECT_TRUE(fails_with(stream->write({buffer.get()}, word), "the device was lost"));
    EXPECT_TRUE(fails_with(stream->finish(), "the device was lost"));
    expect_all_pass("webgpu", cases_named({"sum/1/"}));
}

TEST(AbortGuardDeathTest, OtherAbortsStillEndTheProcess) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_EXIT(survives([] {}) ? std::abort() : void(), testing::KilledBySignal(SIGABRT), "");
}

}  // namespace
}  // namespace skiff::webgpu
#endif
