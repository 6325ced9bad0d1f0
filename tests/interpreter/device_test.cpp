#include <cmath>

#include "backends/interpreter/interpreter.h"
#include "device/compile.h"
#include "support/test_support.h"

namespace skiff {
namespace {

using test::fails_with;
using test::must;

class Interpreter : public testing::Test {
protected:
    const std::unique_ptr<Device> device = must(interpreter_backend().open(0, {}));
    const std::unique_ptr<Stream> stream = must(device->create_stream());
};

TEST_F(Interpreter, FreshMemoryIsNan) {
    const auto buffer = must(device->allocate(4));
    std::array<float, 1> value = {};
    must(stream->read(std::as_writable_bytes(std::span(value)), {buffer.get()}));
    EXPECT_TRUE(std::isnan(value[0]));
}

TEST_F(Interpreter, OnlyCommittedMemoryIsUsable) {
    const auto buffer = must(device->reserve(1024));
    must(buffer->commit(256));
    EXPECT_TRUE(stream->fill({buffer.get()}, {}, 256));
    EXPECT_TRUE(fails_with(stream->fill({buffer.get(), 1}, {}, 256), "outside their buffer"));
    EXPECT_TRUE(fails_with(buffer->commit(1025), "cannot commit"));
    EXPECT_TRUE(fails_with(device->allocate(int64_t{1} << 60), "out of memory"));
}

TEST_F(Interpreter, KernelsAreHeldToTheirTensors) {
    Graph graph;
    const Value table = graph.input("table", {Format::f32, {2, 4}});
    graph.add_output(graph.gather(table, graph.input("indices", {Format::i32, {1}})));
    const auto plan = must(compile(*device, graph, {}));
    const auto memory = must(device->allocate(1024));
    const BufferRef start = {memory.get()};
    const auto gather = [&](int32_t index) {
        must(stream->write(start + 256, std::as_bytes(std::span(&index, 1))));
        return stream->launch(*plan, {.inputs = {start, start + 256}, .outputs = {start + 512}});
    };
    EXPECT_TRUE(gather(1));
    EXPECT_TRUE(fails_with(gather(2), "out of bounds at word 8 of buffer 0"));
}

// Filters in f16 take the staged kernel, and those in f32 the squares.
TEST_F(Interpreter, APixelThatIsNotFiniteSpoilsOnlyItsWindows) {
    constexpr int64_t pixels = 8, channels = 16, filters = 32;
    const op::Convolution convolution = {{{pixels, 1}}, channels};
    for (const Format format : {Format::f16, Format::f32}) {
        Graph graph;
        graph.add_output(graph.apply(convolution, {graph.input("x", {Format::f32, {1, channels * pixels}}),
                                                   graph.input("filters", {format, {filters, channels}})}));
        const auto plan = must(compile(*device, graph, {}));
        const auto memory = must(device->allocate(8192 + plan->schedule().workspace_bytes));
        const BufferRef start = {memory.get()};
        std::vector<std::byte> ones(stored_bytes(format, filters * channels));
        encode(format, std::vector<float>(filters * channels, 1.0f), ones.data());
        must(stream->write(start + 2048, ones));
        for (const float odd : {INFINITY, NAN}) {
            std::vector<float> image(channels * pixels, 1.0f), results(filters * pixels);
            image[0] = odd;
            must(stream->write(start, std::as_bytes(std::span(image))));
            must(stream->launch(
                *plan, {.inputs = {start, start + 2048}, .outputs = {start + 4096}, .workspace = start + 8192}));
            must(stream->read(std::as_writable_bytes(std::span(results)), start + 4096));
            EXPECT_FALSE(std::isfinite(results[0]));
            for (int64_t place = 1; place < pixels; place++) EXPECT_EQ(results[place], 16.0f) << info(format).name;
        }
    }
}

}  // namespace
}  // namespace skiff
