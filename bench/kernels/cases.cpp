#include "cases.h"

#include "check/recurrent_problem.h"

namespace skiff::bench {
namespace {

using namespace checks;

void add_scans(std::vector<Benchmark>& list) {
    const auto add = [&](const std::string& name, const ScanSetup& setup, const StateBatch& batch,
                         std::optional<Goal> goal = {}) {
        list.push_back({name, op::StateScan::name, [=](Random& random) { return scan_problem(setup, {batch}, random); },
                        std::move(goal)});
    };
    const StateBatch token = {{1, 0}}, draft = {{8, 0, 8}}, prompt = {{4096, 0}};
    const std::array models = {
        std::pair("Qwen3-Next-80B", delta_net_setup(32, 16, 128, 128)),
        std::pair("Qwen3.5-27B", delta_net_setup(48, 16, 128, 128)),
        std::pair("Mamba2-2.7B", mamba2_setup(80, 1, 64, 128)),
        std::pair("Mamba-Codestral-7B", mamba2_setup(128, 8, 64, 128)),
    };
    for (const auto& [model, setup] : models) {
        const std::string name = fmt::format("scan/{}/", model), baseline = name + "4096 token by token";
        ScanSetup plain = setup;
        plain.scan.token_by_token = true;
        add(name + "generation", setup, token);
        add(name + "8 drafts", setup, draft);
        add(baseline, plain, prompt);
        add(name + "4096 in chunks", setup, prompt, Goal{baseline, 4});
    }

    ScanSetup mamba = mamba2_setup(5120, 1, 1, 16);
    mamba.rates_by_column = true;
    mamba.scan.token_by_token = true;
    add("scan/Mamba-2.8B/generation", mamba, token);
    add("scan/Mamba-2.8B/4096 token by token", mamba, prompt);
}

}  // namespace

std::vector<Benchmark> all_benchmarks() {
    std::vector<Benchmark> list;
    add_scans(list);
    return list;
}

}  // namespace skiff::bench
