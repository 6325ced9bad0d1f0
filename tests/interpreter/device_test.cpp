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

}  // namespace
}  // namespace skiff
