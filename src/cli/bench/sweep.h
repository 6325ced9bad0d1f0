// What `skiff bench` is asked to measure.
#pragma once

#include <string>
#include <vector>

#include "cli/context_flags.h"
#include "cli/model_source.h"

namespace skiff::cli {

// The settings for which a model is loaded anew.
struct Setup {
    ModelSource source;
    ContextFlags context;
};

// One timed job. The counts are of each sequence.
struct Case {
    int64_t depth = 0;  // tokens in the cache when the clock starts
    int64_t prompt = 0;
    int64_t generated = 0;
    int64_t step = 1;  // generated tokens in one step

    int64_t end() const { return depth + prompt + generated; }
    std::string name() const;  // "pp512 @ d4096"
};

// Every combination of the flags' values is measured.
class Sweep {
public:
    void declare(Flags& flags);

    Result<std::vector<Setup>> setups() const;
    Result<std::vector<Case>> cases() const;

private:
    ModelSource downloads_;
    std::vector<std::string> paths_, repositories_, devices_;
    std::vector<int64_t> prompts_, generations_, depths_, steps_, sequences_, batches_, micro_batches_, threads_,
        gpu_layers_, cpu_expert_layers_, hot_experts_, withholds_experts_;
    std::vector<std::vector<float>> shares_;
    std::vector<std::vector<TensorOverride>> overrides_;
    std::vector<int64_t> margins_;
    WorkerFlags workers_;
    std::vector<Case> pairs_;
    std::vector<Format> key_formats_, value_formats_;
    std::vector<bool> reference_attention_;
    std::vector<SplitMode> split_modes_;
    bool deterministic_ = false;
};

// One item of a list: "5", "1-4", "0-512+128" or "1-64*2".
Result<std::vector<int64_t>> parse_range(std::string_view text, int64_t least, int64_t most = max_count);

}  // namespace skiff::cli
