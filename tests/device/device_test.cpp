#include <algorithm>
#include <map>
#include <random>

#include "device/arena.h"
#include "device/compile.h"
#include "device/registry.h"
#include "support/test_support.h"

namespace skiff {
namespace {

using test::fails_with;
using test::must;

constexpr Symbol tokens = Symbol::tokens;
constexpr Bounds bounds = {.tokens = 7};

// It plans, and runs nothing.
class PaperDevice : public Device {
public:
    std::string name = "paper";
    std::function<bool(const Node&)> claims = [](const Node&) { return true; };

    std::string description() const override { return name; }
    std::optional<Kernel> select(const Node& node, const Bounds&) const override {
        if (!claims(node)) return std::nullopt;
        return Kernel{"kernel", node.outputs[0].id % 3 * 700};
    }

    int64_t free_memory() const override { return 0; }
    Result<double> measure_read_bandwidth() override { return fail("no memory"); }
    Result<std::unique_ptr<Buffer>> allocate(int64_t) override { return fail("no memory"); }
    Result<std::unique_ptr<Buffer>> load(const TensorType&, const SharedBytes&) override { return fail("no memory"); }
    Result<std::unique_ptr<Plan>> instantiate(Schedule schedule) override {
        return std::make_unique<Plan>(std::move(schedule));
    }
    Result<std::unique_ptr<Stream>> create_stream() override { return fail("no streams"); }
};

TEST(BufferRef, TellsANewBufferFromAFreedOneAtItsAddress) {
    std::optional<Buffer> place(std::in_place);
    const BufferRef freed = {&*place, 256};
    EXPECT_EQ(BufferRef{&*place} + 256, freed);
    EXPECT_NE(BufferRef{&place.emplace()} + 256, freed);
}

Graph random_graph(unsigned seed) {
    std::mt19937 random(seed);
    Graph graph;
    std::vector<Value> values = {graph.input("x", {Format::f32, {tokens, 64}})};
    const auto recent = [&] { return values[values.size() - 1 - random() % std::min<size_t>(values.size(), 6)]; };
    for (int i = 0; i < 40; i++) {
        const Value x = recent(), other = recent();
        const int64_t width = x.type.width();
        const Value partner = other.type == x.type ? other : x;
        const int64_t rows = random() % 2 ? 64 : 32 << random() % 4;
        switch (random() % 6) {
            case 0: values.push_back(graph.add(x, partner)); break;
            case 1: values.push_back(graph.apply(op::Norm{1e-5f, random() % 2 == 0}, {x})); break;
            case 2: values.push_back(graph.apply(op::Activation{}, {x, partner})); break;
            case 3: values.push_back(graph.view(graph.view(x, {tokens, 2, width / 2}), {tokens, width})); break;
            default: values.push_back(graph.matmul(x, graph.input("w", {Format::f16, {rows, width}})));
        }
        if (i % 8 == 7) graph.add_output(graph.apply(op::Sum{}, {values.back()}));
    }
    return graph;
}

// Plays a schedule on a workspace that records, for each of its units, which value was last put there.
void expect_no_overlap(const Device& device, const Graph& graph, const Schedule& schedule) {
    constexpr int scratch = -2;
    std::map<int, int> viewed;
    for (const Node& node : graph.nodes())
        if (node.as<op::View>()) viewed[node.outputs[0].id] = node.inputs[0].id;
    std::vector<int> units(schedule.workspace_bytes / tensor_alignment, -1);
    const auto span_of = [&](const Location& location, int64_t bytes) -> std::span<int> {
        if (location.space != Location::workspace) return {};
        if (location.position % tensor_alignment != 0 || location.position + bytes > schedule.workspace_bytes)
            throw std::runtime_error("misaligned, or outside the workspace");
        return std::span(units).subspan(location.position / tensor_alignment, ceil_div(bytes, tensor_alignment));
    };
    const auto place = [&](const Location& location, const Value& value) {
        return value ? span_of(location, device.bytes_for(value.type, bounds)) : std::span<int>();
    };
    const auto expect_intact = [&](const Location& location, const Value& value) {
        int id = value.id;
        while (viewed.contains(id)) id = viewed[id];
        for (const int holder : place(location, value)) ASSERT_EQ(holder, id);
    };
    for (const Step& step : schedule.steps) {
        const Node& node = step.node;
        EXPECT_EQ(step.scratch.space == Location::workspace, step.kernel.scratch_bytes > 0);
        for (size_t i = 0; i < node.outputs.size(); i++)
            std::ranges::fill(place(step.outputs[i], node.outputs[i]), node.outputs[i].id);
        std::ranges::fill(span_of(step.scratch, step.kernel.scratch_bytes), scratch);
        for (size_t i = 0; i < node.inputs.size(); i++) {
            EXPECT_EQ(step.inputs[i].space != Location::absent, static_cast<bool>(node.inputs[i]));
            expect_intact(step.inputs[i], node.inputs[i]);
        }
        for (size_t i = 0; i < node.outputs.size(); i++) expect_intact(step.outputs[i], node.outputs[i]);
    }
}

TEST(Schedule, LiveValuesAndScratchNeverOverlap) {
    PaperDevice fusing, decomposing;
    decomposing.claims = [](const Node& node) {
        return !is_fused(node) && !node.as<op::Norm>() && !node.as<op::Activation>();
    };
    for (unsigned seed = 0; seed < 60 && !HasFailure(); seed++) {
        SCOPED_TRACE(seed);
        const Graph graph = random_graph(seed);
        for (const PaperDevice* device : {&fusing, &decomposing})
            expect_no_overlap(*device, graph, must(make_schedule(*device, graph, bounds)));
    }
}

TEST(Schedule, ALongChainReusesItsMemory) {
    Graph graph;
    Value x = graph.input("x", {Format::f32, {tokens, 1024}});
    for (int i = 0; i < 3000; i++) x = graph.add(x, x);
    graph.add_output(x);
    EXPECT_LT(must(make_schedule(PaperDevice(), graph, bounds)).workspace_bytes, 3 * 7 * 1024 * 4);
}

TEST(Schedule, ViewsNeedNoStepAndShareTheirPlace) {
    Graph graph;
    graph.input("unused", {Format::f32, {1}});
    const Value heads = graph.view(graph.input("x", {Format::f32, {tokens, 64}}), {tokens, 2, 32});
    graph.add_output(graph.view(graph.add(heads, heads), {tokens, 64}));
    const Schedule schedule = must(make_schedule(PaperDevice(), graph, bounds));
    ASSERT_EQ(schedule.steps.size(), 1);
    Buffer unused, input, output;
    const Bindings bindings = {{{&unused}, {&input, 256}}, {{&output}}};
    EXPECT_EQ(schedule.steps[0].inputs[0].resolve(bindings), bindings.inputs[1]);
    EXPECT_EQ(schedule.steps[0].outputs[0].resolve(bindings), bindings.outputs[0]);
}

TEST(Schedule, AnOutputNeedsMemoryOfItsOwn) {
    Graph viewing, repeating;
    viewing.add_output(viewing.view(viewing.input("x", {Format::f32, {4}}), {2, 2}));
    EXPECT_TRUE(fails_with(make_schedule(PaperDevice(), viewing, bounds), "output 0 is an input"));
    const Value sum = repeating.apply(op::Sum{}, {repeating.input("x", {Format::f32, {4}})});
    repeating.add_output(sum);
    repeating.add_output(sum);
    EXPECT_TRUE(fails_with(make_schedule(PaperDevice(), repeating, bounds), "output 1 is an input or another output"));
}

TEST(Schedule, ACacheIsWrittenInPlaceAndItsOldStateIsGone) {
    for (const bool stale : {false, true}) {
        Graph graph;
        const Value cache = graph.input("cache", {Format::f16, {2, 1, page_tokens, 32}});
        const Value x = graph.input("x", {Format::f32, {tokens, 1, 32}});
        const Value written = graph.apply(op::CacheWrite{}, {cache, x, graph.input("slots", {Format::i32, {tokens}})});
        graph.add_output(graph.apply(
            op::Attention{1}, {x, written, stale ? cache : written, graph.input("sequences", {Format::i32, {1, 4}}),
                               graph.input("pages", {Format::i32, {2}})}));
        const Result<Schedule> schedule = make_schedule(PaperDevice(), graph, bounds);
        if (stale) {
            EXPECT_TRUE(fails_with(schedule, "attention reads a cache as it was before a write"));
            continue;
        }
        const Location place = must(schedule).steps.at(1).inputs[op::Attention::keys];
        EXPECT_EQ(place.space, Location::input);
        EXPECT_EQ(place.position, 0);
    }
}

TEST(Schedule, NamesTheOpThatADeviceLacks) {
    PaperDevice device;
    device.claims = [](const Node& node) { return node.as<op::Elementwise>() != nullptr; };
    Graph graph;
    graph.add_output(graph.apply(op::Norm{0}, {graph.input("x", {Format::f32, {tokens, 8}})}));
    EXPECT_TRUE(fails_with(compile(device, graph, bounds), "paper has no kernel for sum of f32[tokens, 8]"));
    graph.set_error(fail("a broken model"));
    EXPECT_TRUE(fails_with(compile(device, graph, bounds), "a broken model"));
}

TEST(Arena, FillsTheLowestGapThatFits) {
    Arena arena;
    EXPECT_EQ(arena.take(300), 0);
    EXPECT_EQ(arena.take(0), 512);
    arena.give_back(0);
    EXPECT_EQ(arena.take(513), 768);
    EXPECT_EQ(arena.take(512), 0);
    EXPECT_EQ(arena.size(), 1536);
}

class Registry : public testing::Test {
protected:
    static inline bool fast_opens = true;

    static Result<std::unique_ptr<Device>> open(std::string_view kind, int index, const DeviceOptions& options) {
        auto device = std::make_unique<PaperDevice>();
        device->name = fmt::format("{} {}{}{}", kind, index, options.reference_attention ? " attention" : "",
                                   options.reference_kernels ? " kernels" : "");
        return device;
    }

    void SetUp() override {
        using Opened = Result<std::unique_ptr<Device>>;
        const auto two = []() -> Result<int> { return 2; };
        register_backend(
            {"plain", 0, two, [](int index, const DeviceOptions& options) { return open("plain", index, options); }});
        register_backend(
            {"slow", -1, two, [](int index, const DeviceOptions& options) { return open("slow", index, options); }});
        register_backend({"absent", 20, []() -> Result<int> { return fail("no driver"); }, nullptr});
        register_backend({"fast", 10, two, [](int index, const DeviceOptions& options) {
                              return fast_opens ? open("fast", index, options) : Opened(fail("it is busy"));
                          }});
        TearDown();
    }

    void TearDown() override {
        fast_opens = true;
        unsetenv("SKIFF_KERNELS");
        unsetenv("SKIFF_ATTENTION");
    }

    static std::string opened(std::string_view name) { return must(open_device(name))->description(); }
};

TEST_F(Registry, ListsEachBackEndOnceByPriority) {
    SetUp();
    std::string names;
    for (const Backend& backend : backends()) names += fmt::format("{} ", backend.name);
    EXPECT_EQ(names, "absent fast plain slow ");
}

TEST_F(Registry, TheDefaultIsTheBestThatOpens) {
    EXPECT_EQ(opened(""), "fast 0");
    fast_opens = false;
    testing::internal::CaptureStderr();
    EXPECT_EQ(opened(""), "plain 0");
    EXPECT_NE(testing::internal::GetCapturedStderr().find("not using fast: it is busy"), std::string::npos);
}

TEST_F(Registry, OpensByNameAndIndex) {
    EXPECT_EQ(opened("slow"), "slow 0");
    EXPECT_EQ(opened("FAST1"), "fast 1");
}

TEST_F(Registry, ANamedDeviceIsNeverReplaced) {
    fast_opens = false;
    EXPECT_TRUE(fails_with(open_device("fast"), "cannot use fast: it is busy"));
    EXPECT_TRUE(fails_with(open_device("absent"), "cannot use absent: no driver"));
    EXPECT_TRUE(fails_with(open_device("plain2"), "plain has 2 device(s)"));
    for (const char* name : {"gpu", "7", "plain-1", "plain99999999999"})
        EXPECT_TRUE(fails_with(open_device(name), "choose from absent, fast, plain, slow")) << name;
}

TEST_F(Registry, TheEnvironmentAsksForReferenceKernels) {
    setenv("SKIFF_ATTENTION", "reference", 1);
    EXPECT_EQ(opened("plain"), "plain 0 attention");
    setenv("SKIFF_ATTENTION", "", 1);
    setenv("SKIFF_KERNELS", "Reference", 1);
    EXPECT_EQ(opened("plain"), "plain 0 attention kernels");
    setenv("SKIFF_KERNELS", "fast", 1);
    EXPECT_TRUE(fails_with(open_device("plain"), "SKIFF_KERNELS is 'fast'"));
}

}  // namespace
}  // namespace skiff
