// The cases of the ops that keep state in slots.
#include <numeric>

#include "check/recurrent_problem.h"
#include "check/sweep_builder.h"

namespace skiff::checks {
namespace {

using enum SweepSize;
using Batches = std::vector<StateBatch>;

Batches generation() { return {{{1, 0}}, {}, {{1}}}; }
// Two sequences read one slot, and some keep their state after every token.
Batches drafts() { return {{{5, 1, 5}, {1}, {2, 1, 2}, {9, 0, 3}}, {{1, 0}, {1, 1}}}; }
// Around the sizes of a chunk and of the longest draft, with generation between the prompts.
Batches prompts() { return {{{1, 1}, {70, 0}, {3, 1, 3}, {32}}, {}, {{31, 0, 2}, {64, 1}}}; }

Problem convolution_problem(const op::CausalConv& conv, int64_t taps, bool biased, const Batches& batches,
                            Random& random) {
    const int64_t channels = std::reduce(conv.parts.begin(), conv.parts.end());
    Problem problem = {.tolerance = f32_tolerance};
    const StateSlots slots(problem, batches, {taps - 1, channels});
    const Value x = problem.step_input(Format::f32, {Symbol::tokens, channels});
    const Value weight = problem.constant({channels, taps}, random.bell(channels * taps));
    const Value bias = biased ? problem.constant({channels}, random.bell(channels)) : Value{};
    slots.add_outputs(problem.graph.apply_all(conv, slots.inputs(x, {weight, bias})));
    for (const StateBatch& batch : batches) {
        const int64_t tokens = slots.add_launch(batch, random.bell(slots.readable_elements()));
        problem.feed(x, random.bell(tokens * channels));
    }
    return problem;
}

void add_convolutions(SweepBuilder& sweep) {
    const auto add = [&](SweepSize size, const std::string& name, const op::CausalConv& conv, int64_t taps, bool biased,
                         const Batches& batches) {
        sweep.add(size, "causal_conv/" + name,
                  [=](Random& random) { return convolution_problem(conv, taps, biased, batches, random); });
    };
    add(small, "generation", {{32, 32, 80}}, 4, false, generation());
    add(small, "drafts", {{37, 5, 1}}, 4, true, drafts());
    add(small, "prompts", {{21}}, 4, true, prompts());
    add(small, "2 taps", {{19}, false}, 2, false, drafts());
    add(small, "16 taps", {{19}}, 16, true, prompts());
    add(quick, "many sequences", {{300, 50}}, 4, true, {StateBatch(37, {3, 0, 2})});
    add(full, "real", {{2048, 2048, 4096}}, 4, false, {{{300, 0}, {1, 1}}});
}

void add_scans(SweepBuilder& sweep) {
    const auto add = [&](SweepSize size, const std::string& name, const ScanSetup& setup, const Batches& batches) {
        sweep.add(size, "state_scan/" + name, [=](Random& random) { return scan_problem(setup, batches, random); });
    };
    for (const auto& [kind, make] : {std::pair("delta", &delta_net_setup), std::pair("mamba2", &mamba2_setup)}) {
        const auto name = [kind = kind](std::string_view what) { return fmt::format("{}/{}", kind, what); };
        add(small, name("generation"), make(4, 2, 16, 128), generation());
        add(small, name("drafts"), make(6, 2, 5, 20), drafts());
        add(small, name("odd sizes"), make(3, 3, 7, 13), drafts());
        add(small, name("prompts"), make(2, 1, 24, 64), prompts());
        add(quick, name("prompts, 128 columns"), make(4, 2, 80, 128), {{{200, 0}, {1, 0}, {129}}});
        add(quick, name("short prompts"), make(1, 1, 8, 64), {{{31}, {32, 0}, {65}, {32, 1}, {1, 1}, {63}}});
        add(quick, name("256 columns"), make(2, 1, 16, 256), prompts());
        add(full, name("real, generation"), make(32, 8, 128, 128), {{{1, 0}, {4, 1, 4}}});
        add(full, name("real, prompts"), make(16, 4, 128, 128), {{{700, 0}, {1, 1}, {323}}});
        add(full, name("many prompts"), make(4, 2, 64, 128), {StateBatch(21, {45, 0})});

        ScanSetup setup = make(4, 2, 32, 64);
        setup.scan.token_by_token = true;
        add(quick, name("token by token"), setup, prompts());
        // None of these fits in f16 as it is.
        for (const float magnitude : {1e-9f, 1e8f}) {
            setup = make(2, 1, 32, 64);
            setup.magnitude = magnitude;
            add(quick, name(fmt::format("values of {:.0e}", magnitude)), setup, prompts());
        }
        setup = make(4, 2, 32, 64);
        setup.highest_rate = 3000;
        add(quick, name("strong decay"), setup, prompts());
        setup = make(4, 2, 32, 64);
        setup.raw_gates = false;
        setup.scan.norm_epsilon.reset();
        setup.scan.cycle_groups = !setup.scan.cycle_groups;
        add(quick, name("plain gates"), setup, prompts());
    }

    ScanSetup by_column = delta_net_setup(2, 1, 16, 24);
    by_column.steps_by_column = true;
    add(small, "delta/steps by column", by_column, drafts());
    ScanSetup mamba = mamba2_setup(150, 1, 1, 16);
    mamba.rates_by_column = true;
    add(small, "mamba/drafts", mamba, drafts());
    mamba.scan.token_by_token = true;
    add(quick, "mamba/prompts", mamba, prompts());
    mamba.groups = 3;
    mamba.key_size = 21;
    add(quick, "mamba/odd sizes", mamba, drafts());
}

}  // namespace

void add_recurrent_cases(SweepBuilder& sweep) {
    add_convolutions(sweep);
    add_scans(sweep);
}

}  // namespace skiff::checks
