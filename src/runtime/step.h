// What one step works on, the bounds of the plan that runs it, and how it is told to the device.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "graph/model_graph.h"

namespace skiff {

// One sequence's share of a step.
struct StepPart {
    std::span<const int32_t> tokens;
    int64_t position;                // of the first token
    std::span<const int32_t> pages;  // at least to the last token
    int64_t outputs;                 // how many of the last tokens give logits
};

// The most that any step holds.
struct StepLimits {
    int64_t tokens = 1;
    int64_t sequences = 1;       // at most `tokens`
    int64_t outputs = 1;         // from `sequences` to `tokens`
    int64_t sequence_pages = 1;  // of one sequence
    int64_t pages = 1;           // of the whole cache
};

struct StepSize {
    int64_t tokens = 0;
    int64_t sequences = 0;
    int64_t outputs = 0;
    int64_t sequence_tokens = 0;  // of the longest part
};

StepSize size_of(std::span<const StepPart> parts);

// Steps of like size share their bounds, and so a plan. The length of the context plays no part.
Bounds bucket_bounds(const StepSize& size, const StepLimits& limits);

// The counts and then every StepInput, in one run of bytes. The page table is last, so only its used part is sent.
class StepLayout {
public:
    explicit StepLayout(const Bounds& bounds);

    int64_t offset(StepInput input) const { return offsets_[static_cast<int>(input)]; }
    int64_t bytes() const { return offsets_.back(); }

    // Fills `data`, which has room for bytes(), and gives the part that is used.
    std::span<const std::byte> write(std::span<const StepPart> parts, std::byte* data) const;

private:
    std::array<int64_t, step_input_count + 1> offsets_ = {};
};

}  // namespace skiff
