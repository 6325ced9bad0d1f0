// What one step works on, the bounds of the plan that runs it, and how it is told to the device.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "graph/model_graph.h"

namespace skiff {

// One sequence's share of a step.
struct StepPart {
    std::span<const int32_t> tokens;
    int64_t position;                                 // of the first token
    std::span<const std::span<const int32_t>> pages;  // by group, at least to the last token
    int64_t outputs;                                  // how many of the last tokens give logits
    int32_t state_read = -1;
    std::span<const int32_t> state_writes;  // of the last tokens
    std::optional<int64_t> second_text;     // the position from which tokens have type 1
    bool leading_outputs = false;           // the first tokens give the outputs instead
};

// The most that any step holds.
struct StepLimits {
    int64_t tokens = 1;
    int64_t sequences = 1;       // at most `tokens`
    int64_t outputs = 1;         // from `sequences` to `tokens`
    int64_t sequence_pages = 1;  // of one sequence
    std::vector<int64_t> pages;  // of the whole cache, by group
    int64_t slots = 0;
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

// The counts and then every StepInput, in one run of bytes. Page tables are last, since most of their room is unused.
class StepLayout {
public:
    StepLayout(const Bounds& bounds, std::vector<Paging> groups);

    int64_t offset(StepSource source) const;
    int64_t bytes() const { return bytes_; }

    // Fills `data`, which has room for bytes(), and gives the parts to be sent, in order.
    void write(std::span<const StepPart> parts, std::byte* data, std::vector<std::span<const std::byte>>& used) const;

private:
    void write_group(std::span<const StepPart> parts, int group, std::byte* data) const;

    std::vector<Paging> groups_;
    std::array<int64_t, step_input_count> offsets_ = {};  // of the first group
    std::array<int64_t, step_input_count> sizes_ = {};
    int64_t bytes_ = 0;
};

}  // namespace skiff
