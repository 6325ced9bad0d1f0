#include "cases.h"

#include "check/recurrent_problem.h"
#include "check/sparse_problem.h"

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

Problem only_first_launch(Problem problem) {
    problem.launches.resize(1);
    return problem;
}

constexpr int32_t near_keys = 16 << 10, far_keys = 128 << 10;

// Prompts are short because the reference is slow. They still fill a GPU.
void add_sparse_attention(std::vector<Benchmark>& list) {
    using enum Format;
    const std::array models = {
        std::pair("DeepSeek-V3.2 f16", SparseSetup{f16, {}, 128, 1, 576, {0.07f, 512}, 2048}),
        std::pair("DeepSeek-V3.2 q8_0", SparseSetup{q8_0, {}, 128, 1, 576, {0.07f, 512}, 2048}),
        std::pair("DeepSeek-V4 f16", SparseSetup{f16, {}, 64, 1, 512, {0.04f, 512, 4, 1, 128}, 512}),
        std::pair("Qwen4 f16", SparseSetup{f16, f16, 16, 2, 256, {0.06f, 256, 1, 4}, 512}),
    };
    for (const auto& [model, sizes] : models) {
        for (const auto& [step, tokens] : {std::pair("generation", 1), std::pair("prompt of 32", 32)}) {
            const auto name = [&](int32_t length) {
                return fmt::format("sparse/{}/{} at {}K", model, step, length >> 10);
            };
            for (const int32_t length : {near_keys, far_keys}) {
                SparseSetup setup = sizes;
                setup.extents = {{tokens, length}};
                setup.as_indexed = true;
                list.push_back({name(length), op::SparseAttention::name,
                                [setup](Random& random) { return only_first_launch(sparse_problem(setup, random)); }});
            }
            list.back().goal = {name(near_keys), 1 / 1.2};
        }
    }
}

void add_indexers(std::vector<Benchmark>& list) {
    for (const auto& [step, tokens] : {std::pair("generation", 1), std::pair("prompt of 32", 32)}) {
        for (const int32_t length : {near_keys, far_keys}) {
            const IndexerSetup setup = {Format::f16, 64, 128, {2048}, {{tokens, length}}};
            list.push_back({fmt::format("indexer/DeepSeek-V3.2 f16/{} at {}K", step, length >> 10), op::Indexer::name,
                            [setup](Random& random) { return only_first_launch(indexer_problem(setup, random)); }});
        }
    }
}

}  // namespace

std::vector<Benchmark> all_benchmarks() {
    std::vector<Benchmark> list;
    add_matvecs(list);
    add_experts(list);
    add_convolutions(list);
    add_scans(list);
    add_sparse_attention(list);
    add_indexers(list);
    return list;
}

}  // namespace skiff::bench
