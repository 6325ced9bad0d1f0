// Problems for the ops that keep state in slots. Their outputs are the op's results, and then the state.
#pragma once

#include "check/problem.h"
#include "check/random.h"

namespace skiff::checks {

// One sequence's share of a launch.
struct StatePart {
    int32_t tokens;
    int32_t read = -1;      // a slot, or -1 for zeros
    int32_t snapshots = 1;  // how many of the last tokens write their state
};
using StateBatch = std::vector<StatePart>;

// The inputs that say where state lies. The first slots are there to be read. Those that are written follow them, in
// the order of their tokens.
class StateSlots {
public:
    // Also sets the problem's bounds.
    StateSlots(Problem& problem, const std::vector<StateBatch>& batches, const std::vector<int64_t>& shape);

    int64_t readable_elements() const { return readable_ * state_.type.inner_elements(); }
    // The op's inputs: `x`, these, and `rest`.
    std::vector<Value> inputs(const Value& x, const std::vector<Value>& rest) const;
    // Makes the op's outputs those of the problem, with all slots, or with only those `chosen`.
    void add_outputs(const std::vector<Value>& outputs, std::vector<int32_t> chosen = {}) const;
    // Gives the count of tokens.
    int32_t add_launch(const StateBatch& batch, std::vector<float> readable) const;
    // The slots written by sequences with equally many snapshots: for each age, those of all sequences.
    std::vector<int32_t> newest_first(int64_t sequences, int64_t snapshots) const;

private:
    Problem& problem_;
    int32_t readable_ = 0;
    Value state_, sequences_, reads_, writes_;
};

struct ScanSetup {
    op::StateScan scan;
    int64_t heads, groups, value_size, key_size;
    bool raw_gates = true;
    bool steps_by_column = false;
    bool rates_by_column = false;
    bool skip = false;
    float magnitude = 1;     // of the values and of the state
    float highest_rate = 2;  // the heads' lie between a thousandth of it and it
};

ScanSetup delta_net_setup(int64_t heads, int64_t groups, int64_t value_size, int64_t key_size);
ScanSetup mamba2_setup(int64_t heads, int64_t groups, int64_t value_size, int64_t key_size);
// A launch for each batch, on random data.
Problem scan_problem(const ScanSetup& setup, const std::vector<StateBatch>& batches, Random& random);

}  // namespace skiff::checks
