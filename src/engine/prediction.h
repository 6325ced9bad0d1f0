#pragma once

#include <span>

#include "runtime/runtime.h"

namespace skiff {

// What the model expects after one token. It lasts until the next step.
class Prediction {
public:
    Prediction(Runtime& runtime, int64_t row, std::span<const op::Shortlist::Entry> shortlist)
        : runtime_(runtime), row_(row), shortlist_(shortlist) {}

    std::span<const op::Shortlist::Entry> shortlist() const { return shortlist_; }
    // The whole row, which may be changed. Each call reads it from the device.
    Result<std::span<float>> logits() const { return runtime_.read_logits(row_, 1); }

private:
    Runtime& runtime_;
    int64_t row_;
    std::span<const op::Shortlist::Entry> shortlist_;
};

}  // namespace skiff
