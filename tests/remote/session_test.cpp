// What a worker does with requests that are wrong.
#include "remote/session.h"

#include "backends/builtin.h"
#include "device/registry.h"
#include "remote/graph_coding.h"
#include "support/test_support.h"

namespace skiff::remote {
namespace {

using test::fails_with;
using test::must;

const TensorType rows_type = {Format::f32, {Symbol::tokens, 32}}, weight_type = {Format::f32, {32, 32}};
constexpr Bounds two_tokens = {.tokens = 2};
constexpr int64_t rows_bytes = 2 * 32 * 4;

Writer asking(Command command, std::initializer_list<int64_t> numbers = {}) {
    Writer writer;
    writer.command(command);
    for (const int64_t number : numbers) writer.number(number);
    return writer;
}

Writer compiling(const Graph& graph, Command command = Command::compile) {
    Writer writer = asking(command);
    write_graph(writer, graph);
    write_bounds(writer, two_tokens);
    return writer;
}

Graph product(const TensorType& weight = weight_type) {
    Graph graph;
    const Value x = graph.input("x", rows_type);
    graph.add_output(graph.matmul(x, graph.input("weight", weight)));
    return graph;
}

class WorkerSession : public testing::Test {
protected:
    static std::unique_ptr<Session> open(WeightStore& weights) {
        register_builtin_backends();
        return must(Session::open(must(open_device("cpu", {.threads = 1})), 1 << 20, weights));
    }

    // The first number of the results, if there is one.
    Result<int64_t> ask(const Writer& request) {
        const Bytes reply = session->answer(request.bytes);
        Reader reader(reply);
        if (reader.number() == 0) return Error{reader.text()};
        return reader.number();
    }

    int64_t allocate(int64_t bytes) { return must(ask(asking(Command::allocate, {bytes}))); }

    Result<int64_t> offer(const Bytes& bytes, const TensorType& type = weight_type) {
        Writer request = asking(Command::offer_weight);
        write_type(request, type);
        return ask(request.raw(must(digest_of(bytes))));
    }

    int64_t load(const Bytes& bytes, const TensorType& type = weight_type) {
        const int64_t handle = must(offer(bytes, type));
        return handle != 0 ? handle : must(ask(asking(Command::send_weight).data(bytes)));
    }

    static Bytes weight_of(int value) { return Bytes(32 * 32 * 4, static_cast<std::byte>(value)); }

    // Of product(): x, the weight, the result, the workspace and the counts.
    Result<int64_t> bind(int64_t plan, std::initializer_list<int64_t> buffers, int64_t offset = 0) {
        Writer request = asking(Command::bind, {plan});
        for (const int64_t buffer : buffers) request.number(buffer).number(std::exchange(offset, 0));
        return ask(request);
    }

    test::TemporaryFolder folder;
    WeightStore store{folder / "weights", 10'000};
    std::unique_ptr<Session> session = open(store);
};

TEST_F(WorkerSession, APlanWhoseBufferWasReleasedIsStale) {
    const int64_t plan = must(ask(compiling(product()))), weight = load(weight_of(0));
    const int64_t x = allocate(rows_bytes), result = allocate(rows_bytes), work = allocate(1 << 16);
    const int64_t counts = allocate(16);
    EXPECT_TRUE(fails_with(ask(asking(Command::launch, {plan})), "no buffers yet"));
    const std::array<int32_t, symbol_count> sizes = {2};
    must(ask(asking(Command::write, {counts, 0}).data(std::as_bytes(std::span(sizes)))));
    const auto compute_into = [&](int64_t target) {
        must(ask(asking(Command::fill, {target, 0, 1, rows_bytes})));
        must(bind(plan, {x, weight, target, work, counts}));
        must(ask(asking(Command::launch, {plan})));
        return must(ask(asking(Command::read, {target, 0, 8})));
    };
    EXPECT_EQ(compute_into(result), 0);

    must(ask(asking(Command::release, {result})));
    const int64_t successor = allocate(rows_bytes);
    EXPECT_TRUE(fails_with(ask(asking(Command::launch, {plan})), "stale handle"));
    EXPECT_TRUE(fails_with(ask(asking(Command::release, {result})), "stale handle"));
    EXPECT_EQ(compute_into(successor), 0);

    session = open(store);
    EXPECT_TRUE(fails_with(ask(asking(Command::read, {x, 0, 8})), "stale handle")) << "another client's";
    EXPECT_TRUE(fails_with(ask(asking(Command::launch, {plan})), "stale handle"));
}

TEST_F(WorkerSession, PlacesMustLieInTheirBuffers) {
    const int64_t small = allocate(256), large = allocate(1 << 16), weight = load(weight_of(0));
    const int64_t reserved = must(ask(asking(Command::reserve, {1 << 16})));
    for (const Writer& request :
         {asking(Command::read, {small, 250, 7}), asking(Command::read, {small, -1, 1}),
          asking(Command::read, {small, INT64_MAX, 1}), asking(Command::fill, {reserved, 0, 0, 1}),
          asking(Command::copy, {large, 0, small, 0, 257}), asking(Command::write, {small, 0}).data(Bytes(257))})
        EXPECT_TRUE(fails_with(ask(request), "lie outside"));
    EXPECT_TRUE(fails_with(ask(asking(Command::fill, {weight, 0, 0, 1})), "is a weight"));
    EXPECT_TRUE(fails_with(ask(asking(Command::commit, {reserved, 1 << 17})), "in place of 0 to 65536"));

    const int64_t plan = must(ask(compiling(product())));
    must(bind(plan, {small, weight, small, large, small}));
    EXPECT_TRUE(fails_with(bind(plan, {small, weight, small, large, small}, 256), "lie outside"));
    EXPECT_TRUE(fails_with(bind(plan, {large, weight, small, large, small}, 4), "misaligned"));
    EXPECT_TRUE(fails_with(bind(plan, {small, small, small, large, small}), "lie outside"));
    EXPECT_TRUE(fails_with(bind(plan, {small, weight, weight, large, small}), "is a weight"));
    EXPECT_TRUE(fails_with(bind(plan, {small, weight, small}), "ends too soon"));
}

TEST_F(WorkerSession, MemoryIsBounded) {
    EXPECT_EQ(must(ask(asking(Command::free_memory))), 1 << 20);
    const int64_t most = must(ask(asking(Command::reserve, {(1 << 20) - 1000})));
    EXPECT_EQ(must(ask(asking(Command::free_memory))), 1000);
    EXPECT_TRUE(fails_with(ask(asking(Command::allocate, {1001})), "out of memory"));
    EXPECT_TRUE(fails_with(offer(weight_of(0)), "out of memory"));
    must(ask(asking(Command::release, {most})));
    EXPECT_GT(load(weight_of(0)), 0);
}

TEST_F(WorkerSession, WeightsAreKeptByTheirContents) {
    load(weight_of(1));
    load(weight_of(2));
    session = open(store);
    EXPECT_GT(must(offer(weight_of(1))), 0);
    EXPECT_EQ(must(offer(weight_of(1), {Format::f32, {64, 32}})), 0) << "its size is another";
    load(weight_of(3));
    EXPECT_GT(must(offer(weight_of(1))), 0);
    EXPECT_EQ(must(offer(weight_of(2))), 0) << "it was the least recently used, and two fill the budget";
    EXPECT_TRUE(fails_with(ask(asking(Command::send_weight).data(weight_of(4))), "another SHA-256"));
    EXPECT_TRUE(fails_with(ask(asking(Command::send_weight).data(weight_of(2))), "no weight was offered"));

    session = open(store);
    for (const auto& file : std::filesystem::directory_iterator(folder / "weights")) {
        std::filesystem::resize_file(file, 1);
        std::filesystem::resize_file(file, weight_of(1).size());
    }
    EXPECT_EQ(must(offer(weight_of(1))), 0) << "its file is damaged";
}

TEST_F(WorkerSession, GraphsAreChecked) {
    EXPECT_TRUE(fails_with(ask(compiling(product({Format::f32, {32, 32}, Layout{77}}))), "cannot have layout 77"));
    EXPECT_TRUE(fails_with(ask(compiling(product({Format::f32, {int64_t{1} << 32, 32}}))), "too large"));
    Graph fused;
    const Value x = fused.input("x", rows_type);
    fused.add_output(fused.apply(op::MatMul{op::Norm{1}}, {x, fused.input("weight", weight_type)}));
    EXPECT_TRUE(fails_with(ask(compiling(fused)), "comes fused"));

    Graph graph = product();
    std::vector<Node> nodes = graph.nodes();
    std::swap(nodes[0].inputs[op::MatMul::x], nodes[0].inputs[op::MatMul::weight]);
    graph.set_nodes(nodes);
    EXPECT_TRUE(fails_with(ask(compiling(graph)), "does not fit the weight"));
}

Graph attention_block() {
    Graph graph;
    const Value x = graph.apply(op::Norm{1e-5f}, {graph.input("x", rows_type)});
    const Value gated =
        graph.map(sigmoid(Expression::operand(0)) * 2, {graph.matmul(x, graph.input("w", weight_type))});
    const Value heads = graph.view(graph.slice(graph.concat({gated, x}, 1), 1, 16, 32), {Symbol::tokens, 1, 32});
    const Value empty = graph.input("keys", {Format::q8_0, {2, 1, page_tokens, 32}});
    const Value slots = graph.input("slots", {Format::i32, {Symbol::tokens}});
    const Value keys = graph.apply(op::CacheWrite{}, {empty, heads, slots});
    const Value sequences = graph.input("sequences", {Format::i32, {Symbol::sequences, 4}});
    const Value table = graph.input("table", {Format::i32, {Symbol::page_entries}});
    graph.add_output(graph.apply(op::Attention{.scale = 1, .window = 9}, {heads, keys, keys, sequences, table}));
    return graph;
}

TEST_F(WorkerSession, ADamagedGraphGetsAnAnswer) {
    const Writer whole = compiling(attention_block(), Command::measure_workspace);
    must(ask(whole));
    int refusals = 0;
    for (size_t at = sizeof(int64_t); at < whole.bytes.size(); at++) {
        Writer changed = whole;
        changed.bytes[at] = static_cast<std::byte>(static_cast<int>(changed.bytes[at]) + (at % 2 ? 1 : -1));
        refusals += !ask(changed);
        changed.bytes.assign(whole.bytes.begin(), whole.bytes.begin() + at);
        EXPECT_FALSE(ask(changed)) << "cut at " << at;
    }
    EXPECT_GT(refusals, std::ssize(whole.bytes) / 2);
    EXPECT_TRUE(ask(whole));
}

// If this fails, programs of the same version would misread each other.
TEST(Protocol, Version1KeepsItsBytes) {
    const Digest digest = must(digest_of(compiling(attention_block()).bytes));
    EXPECT_EQ(Versions().newest, 1);
    EXPECT_EQ(Reader(digest).number(), -8244540473342381672);
}

TEST(Protocol, AMismatchNamesBothVersions) {
    const auto hear = [](const Writer& greeting) {
        Reader reader(greeting.bytes);
        return read_greeting(reader, "the peer");
    };
    EXPECT_TRUE(hear(write_greeting({1, 9})));
    EXPECT_TRUE(fails_with(hear(write_greeting({2, 3})),
                           "the peer speaks versions 2 to 3 of the protocol, and this program version 1"));
    EXPECT_TRUE(fails_with(hear(Writer().text("something else entirely")), "does not speak Skiff's protocol"));
}

}  // namespace
}  // namespace skiff::remote
