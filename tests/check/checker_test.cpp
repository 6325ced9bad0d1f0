// The checker's own tests: it must fail when it should.
#include <atomic>
#include <cmath>
#include <set>

#include "backends/builtin.h"
#include "check/evaluate.h"
#include "check/judge.h"
#include "check/random.h"
#include "check/sweep.h"
#include "support/test_support.h"

namespace skiff::checks {
namespace {

using test::fails_with;
using test::must;

std::unique_ptr<Device> reference_device() {
    register_builtin_backends();
    return must(open_device("cpu", {.threads = 1, .reference_kernels = true}));
}

using Launcher = std::function<Status(Stream&, Plan&, const Bindings&)>;

class FaultyStream : public Stream {
public:
    FaultyStream(std::unique_ptr<Stream> real, Launcher launcher)
        : real_(std::move(real)), launcher_(std::move(launcher)) {}

    Status launch(Plan& plan, const Bindings& bindings) override {
        return launcher_ ? launcher_(*real_, plan, bindings) : real_->launch(plan, bindings);
    }
    Status write(BufferRef to, std::span<const std::byte> from) override { return real_->write(to, from); }
    Status read(std::span<std::byte> to, BufferRef from) override { return real_->read(to, from); }
    Status copy(BufferRef to, BufferRef from, int64_t bytes) override { return real_->copy(to, from, bytes); }
    Status fill(BufferRef to, std::byte value, int64_t bytes) override { return real_->fill(to, value, bytes); }
    Result<std::vector<double>> profile(Plan& plan, const Bindings& bindings) override {
        return real_->profile(plan, bindings);
    }
    Status finish() override { return real_->finish(); }

private:
    std::unique_ptr<Stream> real_;
    Launcher launcher_;
};

// The reference device, with a mistake in an op's attributes or in its launches.
class FaultyDevice : public Device {
public:
    std::function<void(Op&)> mistake = [](Op&) {};
    Launcher launcher;

    Result<std::unique_ptr<Plan>> instantiate(Schedule schedule) override {
        for (Step& step : schedule.steps) {
            mistake(step.node.op);
            step.kernel = *select(step.node, schedule.bounds);
        }
        return real_->instantiate(std::move(schedule));
    }
    Result<std::unique_ptr<Stream>> create_stream() override {
        return std::make_unique<FaultyStream>(must(real_->create_stream()), launcher);
    }
    std::string description() const override { return "faulty"; }
    int64_t free_memory() const override { return real_->free_memory(); }
    Result<double> measure_read_bandwidth() override { return real_->measure_read_bandwidth(); }
    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override { return real_->allocate(bytes); }
    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        return real_->load(type, source);
    }
    std::optional<Kernel> select(const Node& node, const Bounds& bounds) const override {
        return real_->select(node, bounds);
    }

private:
    std::unique_ptr<Device> real_ = reference_device();
};

void expect_caught(FaultyDevice& device, std::string_view filter, std::string_view note = "") {
    const std::vector<Case> cases = filter_cases(sweep_cases(SweepSize::quick), filter);
    ASSERT_FALSE(cases.empty()) << filter;
    for (const Case& test : cases) {
        const Outcome outcome = test.run(device);
        EXPECT_EQ(outcome.verdict, Outcome::failed) << describe(test, outcome);
        EXPECT_NE(outcome.note.find(note), std::string::npos) << describe(test, outcome);
    }
}

template <class Kind>
void expect_mistake_caught(std::string_view filter, const std::function<void(Kind&)>& mistake) {
    FaultyDevice device;
    device.mistake = [&](Op& op) {
        if (auto* kind = std::get_if<Kind>(&op)) mistake(*kind);
    };
    expect_caught(device, filter);
}

TEST(Checker, CatchesAnIndexerThatLeavesOutATrailingEntry) {
    FaultyDevice device;
    device.launcher = [](Stream& stream, Plan& plan, const Bindings& bindings) -> Status {
        if (bindings.outputs.empty()) return stream.launch(plan, bindings);  // it fills the cache
        // The last of five entries of the third token, which sees three keys.
        const BufferRef entry = bindings.outputs[op::Indexer::entries] + stored_bytes(Format::i32, 14);
        std::array<std::byte, sizeof(int32_t)> before = {};
        SKIFF_TRY(stream.read(before, entry));
        SKIFF_TRY(stream.launch(plan, bindings));
        return stream.write(entry, before);
    };
    expect_caught(device, "indexer/f16/6x24/k5/n40", "not -1");
}

TEST(Checker, CatchesSmallMistakesInOps) {
    using op::Attention;
    expect_mistake_caught<op::Rope>("rope/", [](op::Rope& rope) { rope.magnitude *= 1.0001f; });
    expect_mistake_caught<Attention>("attention/window/", [](Attention& attention) { attention.window--; });
    expect_mistake_caught<Attention>("attention/pair/f16-f16", [](Attention& attention) { attention.scale *= 1.01f; });
    expect_mistake_caught<Attention>("attention/pair/q4_0-q4_0",
                                     [](Attention& attention) { attention.scale *= 1.03f; });
    expect_mistake_caught<Attention>("attention/soft_cap/", [](Attention& attention) { attention.soft_cap = 2; });
    expect_mistake_caught<Attention>("attention/queries/", [](Attention& attention) { attention.causal = false; });
    expect_mistake_caught<op::Rope>("chain/q4_0-q4_0", [](op::Rope& rope) { rope.split_halves ^= true; });
}

TEST(Checker, CatchesMistakesInLaunches) {
    const std::string_view name = "elementwise/add/t257";
    FaultyDevice device;
    device.launcher = [](Stream&, Plan&, const Bindings&) { return Status(); };
    expect_caught(device, name, "nan, not");

    static constexpr Counts bound = {257};
    device.launcher = [](Stream& stream, Plan& plan, const Bindings& bindings) {
        must(stream.fill(bindings.inputs[0] + 256 * 576 * 4, std::byte{0}, 4));
        must(stream.fill(bindings.inputs[1] + 256 * 576 * 4, std::byte{0}, 4));
        must(stream.write(bindings.counts, std::as_bytes(std::span(bound))));
        return stream.launch(plan, bindings);
    };
    expect_caught(device, name, "wrote past the 86 real rows");

    device.launcher = [](Stream& stream, Plan& plan, const Bindings& bindings) {
        must(stream.fill(bindings.workspace + plan.schedule().workspace_bytes, std::byte{0}, 1));
        return stream.launch(plan, bindings);
    };
    expect_caught(device, name, "wrote past the workspace");

    device.launcher = [](Stream&, Plan&, const Bindings&) -> Status { return fail("the device is lost"); };
    expect_caught(device, name, "the device is lost");
}

TEST(Checker, OneBadRowCannotHideAmongMany) {
    Problem problem = {.tolerance = 1e-2};
    std::vector<float> values(1000 * 16, 1);
    problem.graph.add_output(problem.graph.map(Expression::operand(0), {problem.constant({1000, 16}, values)}));
    problem.add_launch({});
    values[700 * 16] = 1.5f;
    problem.launches[0].expected = {values};
    const auto device = reference_device();
    EXPECT_EQ(judge(*device, problem, Rows::ignored).verdict, Outcome::passed);
    const Outcome outcome = judge(*device, problem);
    EXPECT_EQ(outcome.verdict, Outcome::failed);
    EXPECT_NE(outcome.note.find("row 700 alone"), std::string::npos) << outcome.note;
}

TEST(Checker, RelativeErrorKnowsSpecialValues) {
    const auto error = [](const std::vector<float>& got, const std::vector<float>& want) {
        return relative_error(got, want);
    };
    EXPECT_DOUBLE_EQ(error({3, 5}, {3, 4}), 0.2);
    EXPECT_DOUBLE_EQ(error({3, 5, -INFINITY}, {3, 4, -INFINITY}), 0.2);
    EXPECT_EQ(error({0, -0.0f}, {0, 0}), 0);
    EXPECT_EQ(error({1e-30f}, {0}), INFINITY);
    EXPECT_EQ(error({NAN}, {NAN}), INFINITY);
    EXPECT_EQ(error({1, NAN}, {1, 1}), INFINITY);
    EXPECT_EQ(error({INFINITY}, {-INFINITY}), INFINITY);
    EXPECT_EQ(error({1}, {INFINITY}), INFINITY);
    EXPECT_EQ(error({1}, {1, 1}), INFINITY);
    EXPECT_EQ(Outcome::measured(NAN, 1).verdict, Outcome::failed);
}

TEST(Evaluator, KeepsDigitsThatF32Loses) {
    Problem problem;
    const Value x = problem.constant({1, 3}, {1e8f, 1, -1e8f});
    problem.graph.add_output(problem.graph.matmul(x, problem.constant({2, 3}, {1, 1, 1, 2, -3, 2})));
    problem.add_launch({});
    EXPECT_EQ(must(evaluate(problem))[0][0], (std::vector<float>{1, -3}));
}

TEST(Evaluator, HadamardIsInNaturalOrder) {
    Problem problem;
    problem.graph.add_output(problem.graph.apply(op::Hadamard{64, 6}, {problem.constant({3}, {0, 8, 16})}));
    problem.add_launch({});
    EXPECT_EQ(must(evaluate(problem))[0][0], (std::vector<float>{3, 1, -1, -3, 3, 1}));
}

TEST(Sweep, SizesAreNestedAndNamesUnique) {
    std::set<std::string> smaller;
    for (const SweepSize size : {SweepSize::small, SweepSize::quick, SweepSize::full}) {
        std::set<std::string> names;
        for (const Case& test : sweep_cases(size)) EXPECT_TRUE(names.insert(test.name).second) << test.name;
        for (const std::string& name : smaller) EXPECT_TRUE(names.contains(name)) << name;
        EXPECT_GT(names.size(), smaller.size());
        smaller = names;
    }
}

TEST(Sweep, RandomWeightsAreCentredAndOfTheRightSize) {
    for (const FormatInfo& format : all_formats()) {
        if (!can_decode(format.format)) continue;
        std::vector<float> values(1 << 16);
        decode(format.format, Random("weights").stored(format.format, std::ssize(values), 0.1f).bytes.data(), values);
        double sum = 0, squares = 0;
        for (const double value : values) {
            sum += value;
            squares += value * value;
        }
        EXPECT_NEAR(sum / values.size(), 0, 0.02) << format.name;
        EXPECT_NEAR(std::sqrt(squares / values.size()), 0.1, 0.02) << format.name;
    }
}

TEST(RunCases, RunsEveryCaseOnceWithADeviceForEachJob) {
    const Outcome outcomes[] = {Outcome::measured(0, 1), Outcome::measured(2, 1), Outcome::of_error(fail("broken")),
                                Outcome::not_supported("later")};
    std::vector<Case> cases(40);
    for (size_t i = 0; i < cases.size(); i++)
        cases[i] = {std::to_string(i), [&, i](Device&) { return outcomes[i % 4]; }};
    register_builtin_backends();
    std::atomic<int> opened = 0;
    std::multiset<std::string> reported;
    const Tally tally = must(run_cases(
        cases, [&] { return opened++, open_device("cpu", {.threads = 1}); }, 3,
        [&](const Case& test, const Outcome&) { return reported.insert(test.name), Status(); }));
    EXPECT_EQ(opened, 3);
    EXPECT_EQ(std::tuple(tally.passed, tally.failed, tally.unsupported), std::tuple(10, 20, 10));
    for (const Case& test : cases) EXPECT_EQ(reported.count(test.name), 1);

    const Report ignore = [](const Case&, const Outcome&) { return Status(); };
    EXPECT_TRUE(fails_with(run_cases(cases, [] { return open_device("nonesuch"); }, 2, ignore), "unknown device"));
}

}  // namespace
}  // namespace skiff::checks
