// The adapter's file, and checkpoints. Both are GGUF.
#pragma once

#include "train/trainer.h"

namespace skiff::train {

Status write_adapter(const std::string& path, const ModelFile& model, const AdapterShape& shape,
                     std::span<const Factor> factors, const TrainingState& state);

// What a checkpoint must share with the run that resumes it.
struct RunIdentity {
    uint64_t model, examples;
    const Settings& settings;
};

Status write_checkpoint(const std::string& path, const RunIdentity& run, std::span<const Factor> factors,
                        const TrainingState& state);
Result<TrainingState> read_checkpoint(const std::string& path, const RunIdentity& run, std::span<const Factor> factors);

}  // namespace skiff::train
