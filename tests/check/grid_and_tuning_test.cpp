// What the attention grid covers and how it is shared out, and the search for sizes.
#include <gmock/gmock.h>

#include <set>
#include <sstream>

#include "backends/builtin.h"
#include "check/sweep.h"
#include "check/tune.h"
#include "support/test_support.h"

namespace skiff::checks {
namespace {

using test::must;

std::vector<Case> grid_cases() { return filter_cases(sweep_cases(SweepSize::full), "attention/grid/"); }

TEST(AttentionGrid, CoversEveryPairAtEverySizeAndEveryOption) {
    const std::vector<Case> cases = grid_cases();
    std::set<std::string> names, parts, points;
    std::set<int> ratios;
    for (const Case& test : cases) {
        names.insert(test.name);
        std::vector<std::string> own;
        std::istringstream name(test.name);
        for (std::string part; std::getline(name, part, '/');) own.push_back(part);
        parts.insert(own.begin(), own.end());
        points.insert(own[2] + "/" + (own[5] == "sparse" ? own[5] : own[3]));
        ratios.insert(std::stoi(own[4].substr(1)) / std::stoi(own[4].substr(own[4].find('-') + 1)));
    }
    EXPECT_EQ(names.size(), 7 * points.size());
    const auto types =
        std::ranges::count_if(all_formats(), [](const FormatInfo& type) { return is_cache_format(type.format); });
    EXPECT_EQ(std::ssize(points), types * types * (12 + 1));
    EXPECT_THAT(ratios, testing::IsSupersetOf({1, 2, 3, 5, 7, 8}));
    EXPECT_THAT(parts, testing::IsSupersetOf({"d40-40", "d576-512", "t1", "t512", "mask", "window", "sinks", "alibi",
                                              "soft_cap", "sparse", "steep", "past_f16", "below_f16"}));
}

TEST(AttentionGrid, SharesHaveEveryCaseOnceAndKeepGroupsWhole) {
    const std::vector<Case> all = grid_cases();
    std::map<std::string, int> share_of_group;
    size_t total = 0;
    for (int number = 1; number <= 3; number++) {
        const std::vector<Case> share = share_of(all, number, 3);
        EXPECT_GT(share.size(), all.size() / 4);
        total += share.size();
        for (const Case& test : share) ASSERT_EQ(share_of_group.try_emplace(test.group, number).first->second, number);
    }
    EXPECT_EQ(total, all.size());
}

TEST(AttentionGrid, AGroupRunsOnOneDevice) {
    register_builtin_backends();
    std::vector<const Device*> used(60);
    std::vector<Case> cases;
    for (size_t i = 0; i < used.size(); i++) {
        const auto run = [&used, i](Device& device) { return used[i] = &device, Outcome::measured(0, 0); };
        cases.push_back({"", run, std::to_string(i / 6)});
    }
    const auto open = [] { return open_device("cpu", {.threads = 1}); };
    EXPECT_EQ(must(run_cases(cases, open, 3, [](const Case&, const Outcome&) { return Status(); })).passed, 60);
    for (size_t i = 0; i < used.size(); i++) EXPECT_EQ(used[i], used[i / 6 * 6]);
}

// The CPU, with made-up times. Its fastest key_splits computes nothing.
class RiggedDevice : public Device, public Tunable {
public:
    void set_tuning(const Tuning& tuning) override { tuning_ = tuning; }

    std::string description() const override { return "rigged"; }
    int64_t free_memory() const override { return cpu_->free_memory(); }
    Result<double> measure_read_bandwidth() override { return 0.0; }
    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override { return cpu_->allocate(bytes); }
    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        return cpu_->load(type, source);
    }
    std::optional<Kernel> select(const Node& node, const Bounds& bounds) const override {
        return cpu_->select(node, bounds);
    }
    Result<std::unique_ptr<Plan>> instantiate(Schedule schedule) override {
        if (tuning_.band_rows == 16) return fail("too few registers");
        return cpu_->instantiate(std::move(schedule));
    }
    Result<std::unique_ptr<Stream>> create_stream() override {
        return std::make_unique<RiggedStream>(must(cpu_->create_stream()), tuning_);
    }

private:
    struct RiggedStream : Stream {
        RiggedStream(std::unique_ptr<Stream> inner, const Tuning& sizes) : real(std::move(inner)), tuning(sizes) {}

        Status write(BufferRef to, std::span<const std::byte> from) override { return real->write(to, from); }
        Status read(std::span<std::byte> to, BufferRef from) override { return real->read(to, from); }
        Status copy(BufferRef to, BufferRef from, int64_t bytes) override { return real->copy(to, from, bytes); }
        Status fill(BufferRef to, std::byte value, int64_t bytes) override { return real->fill(to, value, bytes); }
        Status launch(Plan& plan, const Bindings& bindings) override { return real->launch(plan, bindings); }
        Status finish() override { return real->finish(); }
        Result<std::vector<double>> profile(Plan& plan, const Bindings& bindings) override {
            if (tuning.key_splits != 16) SKIFF_TRY(launch(plan, bindings));
            const double seconds = (tuning.key_splits ? 3.0 / tuning.key_splits : 1) * (tuning.head_parts ? 0.99 : 1);
            return std::vector(plan.schedule().steps.size(), seconds);
        }

        std::unique_ptr<Stream> real;
        Tuning tuning;
    };

    std::unique_ptr<Device> cpu_ = must(open_device("cpu", {.threads = 1, .reference_kernels = true}));
    Tuning tuning_;
};

TEST(Tune, ChoosesTheFastestThatIsRightAndIgnoresNoise) {
    register_builtin_backends();
    RiggedDevice device;
    std::vector<std::string> ruled_out;
    const auto workloads = [](const TuningParameter&) {
        return std::vector{workloads_for(tuning_parameters()[0], true)[1]};
    };
    const Tuning chosen = must(tune(device, workloads, [&](const Trial& trial) {
        if (!trial.speedup)
            ruled_out.push_back(fmt::format("{} {}: {}", trial.parameter, trial.value, trial.speedup.error().message));
        return Status();
    }));
    EXPECT_EQ(chosen, Tuning{.key_splits = 8});
    EXPECT_THAT(ruled_out, testing::ElementsAre(testing::StartsWith("key_splits 16: a wrong result"),
                                                "band_rows 16: too few registers"));
}

}  // namespace
}  // namespace skiff::checks
