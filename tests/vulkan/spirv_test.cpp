// Printing needs no driver, so every variant is validated, also those that the drivers here cannot run.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "backends/interpreter/interpreter.h"
#include "check/sweep.h"
#include "formats/half.h"
#include "kernels/interpret.h"
#include "kernels/language.h"
#include "kernels/print_spirv.h"
#include "support/text_files.h"

namespace skiff {
namespace {

using test::must;
using Code = std::vector<uint32_t>;

struct Variant {
    GpuTraits gpu;
    SpirvFeatures features;
};

constexpr Variant bare = {{1, 4, 32 << 10, false, false}, {.most_pushed_addresses = 2}};
constexpr Variant with_matrices(int size, int subgroup_size) {
    return {{subgroup_size, 132, 48 << 10},
            {.native = {.nearest_f16 = true, .integer_dot = true},
             .half_stores = true,
             .keeps_specials = true,
             .matrix_shape = {size, size, size}}};
}

// Prints the first few programs of each name, and runs nothing.
class PrintingDevice : public Device {
public:
    PrintingDevice(const Variant& variant, size_t most) : variant_(variant), most_(most) {}

    Layout layout_for(const TensorType& type, Use use) const override { return host_->layout_for(type, use); }
    int64_t bytes_for(const TensorType& type, const Bounds& bounds) const override {
        return host_->bytes_for(type, bounds);
    }
    std::optional<Kernel> select(const Node& node, const Bounds& bounds) const override {
        return host_->select(node, bounds);
    }
    Result<std::unique_ptr<Plan>> instantiate(Schedule schedule) override {
        for (const Step& step : schedule.steps)
            for (const PortableLaunch& launch : must(build_portable(step.node, schedule.bounds, variant_.gpu)).launches)
                if (std::set<Code>& known = printed[launch.program->name]; known.size() < most_)
                    known.insert(print_spirv(*launch.program, variant_.features));
        return fail("it only prints");
    }
    Result<std::unique_ptr<Stream>> create_stream() override { return host_->create_stream(); }

    std::string description() const override { return "no GPU"; }
    int64_t free_memory() const override { return host_->free_memory(); }
    Result<double> measure_read_bandwidth() override { return fail("no GPU"); }
    Result<std::unique_ptr<Buffer>> allocate(int64_t) override { return fail("no GPU"); }
    Result<std::unique_ptr<Buffer>> load(const TensorType&, const SharedBytes&) override { return fail("no GPU"); }

    std::map<std::string, std::set<Code>> printed;

private:
    Variant variant_;
    size_t most_;
    std::unique_ptr<Device> host_ = make_interpreter(variant_.gpu);
};

// NOLINTNEXTLINE(bugprone-command-processor)
bool succeeds(const std::string& command) { return std::system(command.c_str()) == 0; }

bool is_valid(const Code& code) {
    const test::TemporaryFolder folder;
    const std::string path =
        test::put_file(folder / "kernel.spv", {reinterpret_cast<const char*>(code.data()), 4 * code.size()});
    return succeeds(fmt::format("spirv-val --target-env vulkan1.2 '{}'", path));
}

class Spirv : public testing::Test {
protected:
    void SetUp() override {
        if (!succeeds("spirv-val --version >/dev/null 2>&1")) GTEST_SKIP() << "spirv-val is not installed";
    }

    static void expect_valid(const Variant& variant, const std::vector<checks::Case>& cases, size_t most) {
        PrintingDevice device(variant, most);
        for (const checks::Case& test : cases) test.run(device);
        EXPECT_GT(device.printed.size(), 20);
        for (const std::string name : {"strip_matmul", "attention_tiles"})
            EXPECT_EQ(device.printed.contains(name), variant.gpu.matrix_tiles) << name;
        for (const auto& [name, programs] : device.printed)
            for (const Code& code : programs) EXPECT_TRUE(is_valid(code)) << name;
    }

    static std::vector<checks::Case> small_cases_and_prompts() {
        std::vector<checks::Case> cases = sweep_cases(checks::SweepSize::small);
        for (checks::Case& test : filter_cases(sweep_cases(checks::SweepSize::quick), "matmul/one_row/"))
            cases.push_back(std::move(test));
        return cases;
    }

    static bool knows_matrices() {
        return succeeds("echo 'OpCapability CooperativeMatrixKHR' | spirv-as -o /dev/null - 2>/dev/null");
    }
};

TEST_F(Spirv, IsValidWithNoOptionalFeature) { expect_valid(bare, small_cases_and_prompts(), 2); }

TEST_F(Spirv, IsValidWithMatrices) {
    if (!knows_matrices()) GTEST_SKIP() << "this spirv-val is older than cooperative matrices";
    expect_valid(with_matrices(16, 32), small_cases_and_prompts(), 2);
}

// It takes minutes. Run it with --gtest_also_run_disabled_tests after changing the printer.
TEST_F(Spirv, DISABLED_IsValidForTheQuickSweep) {
    ASSERT_TRUE(knows_matrices());
    for (const Variant& variant : {with_matrices(16, 32), with_matrices(8, 16)})
        expect_valid(variant, sweep_cases(checks::SweepSize::quick), 12);
}

// The function's results, with only what every device has.
std::vector<float> lowered(const std::function<kl::F32(kl::F32)>& function, std::vector<float> values) {
    const auto record = [&] {
        kl::Recording recording("test", static_cast<int>(values.size()), {1});
        const kl::Output<kl::F32> words;
        words[kl::invocation()] = function(words[kl::invocation()]);
        return recording.finish();
    };
    const kl::Program program = record();
    must(kl::interpret(kl::lower(program, {}), {1, 1, 1}, std::array{std::as_writable_bytes(std::span(values))}));
    return values;
}

TEST(Lowering, DividesEveryIndexExactly) {
    using namespace kl;
    for (const uint64_t divisor : {3ull, 7ull, 64ull, 641ull, 0xffffffffull, 0x100000001ull, 0x7fffffffffffffffull}) {
        for (const uint64_t x : {uint64_t{0}, divisor - 1, divisor, uint64_t{1} << 32,
                                 UINT64_MAX / divisor * divisor - 1, UINT64_MAX / divisor * divisor, UINT64_MAX}) {
            const auto record = [&] {
                Recording recording("divide", 1, {1});
                const Output<U32> is_right;
                is_right[0] = choose(Index(x) / divisor == x / divisor && Index(x) % divisor == x % divisor, U32(1), 0);
                return recording.finish();
            };
            const Program program = lower(record(), {.index_division = false});
            EXPECT_EQ(std::ranges::count(program.body, Opcode::divide, &Instruction::opcode), 0);
            std::array<uint32_t, 1> is_right = {};
            must(interpret(program, {1, 1, 1}, std::array{std::as_writable_bytes(std::span<uint32_t>(is_right))}));
            EXPECT_EQ(is_right[0], 1) << x << " by " << divisor;
        }
    }
}

TEST(Lowering, KeepsTheEdgesOfFunctions) {
    using kl::F32;
    const std::vector<float> values = {0,     1e-20f,  6e-8f, 3e-5f,    0.49999997f, 0.75f, 1,    1.00048828125f,
                                       -2.5f, 3.1416f, 65520, 1e6f + 1, -8388609.f,  1e30f, 3e38f};
    const auto expect = [&](const char* name, const std::function<F32(F32)>& traced, double (*exact)(double),
                            double slack = 0) {
        const std::vector<float> results = lowered(traced, values);
        for (size_t i = 0; i < values.size(); i++) {
            const auto wanted = static_cast<float>(exact(values[i]));
            if (std::abs(results[i] - wanted) <= slack || (std::isnan(wanted) && std::isnan(results[i]))) continue;
            EXPECT_FLOAT_EQ(results[i], wanted) << name << " " << values[i];
        }
    };
    expect("reciprocal", [](F32 x) { return 1 / x; }, [](double x) { return 1 / x; });
    expect("sqrt", kl::sqrt, std::sqrt);
    expect("round", kl::round, std::round);
    expect("log", kl::log, std::log);
    expect("tanh", kl::tanh, std::tanh);
    expect("sin", kl::sin, std::sin, 0x1p-30);
    expect("cos", kl::cos, std::cos, 0x1p-30);
    expect(
        "f16", [](F32 x) { return unpack_f16(pack_f16(0, x) >> 16); },
        [](double x) -> double { return f16_to_float(float_to_f16(static_cast<float>(x))); });
}

}  // namespace
}  // namespace skiff
