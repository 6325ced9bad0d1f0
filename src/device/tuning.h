// The sizes of the portable kernels that `skiff tune` may choose for a device, and where its choices are kept.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace skiff {

class Device;

// Zero leaves a size to the kernel. Each is a wish that the kernel meets as far as the shapes and the device's limits
// allow, so every listed value is right for every model.
struct Tuning {
    int key_splits = 0;    // workgroups for each compute unit, among which attention splits the keys of few queries
    int head_parts = 0;    // lanes, or on matrix tiles subgroups, among which a head is divided for few queries
    int band_rows = 0;     // the most rows of a prompt's attention in one workgroup
    int strip_slices = 0;  // the most chunks of a weight's row that a workgroup multiplies at once
    int strip_tokens = 0;  // tokens that share a workgroup in an integer product

    bool operator==(const Tuning&) const = default;
};

struct TuningParameter {
    std::string_view name;
    int Tuning::* field;
    std::vector<int> values;
};

const std::vector<TuningParameter>& tuning_parameters();

// What a Device also implements if it runs the portable kernels.
class Tunable {
public:
    virtual ~Tunable() = default;

    // For plans that are scheduled from now on.
    virtual void set_tuning(const Tuning& tuning) = 0;
};

// A device's file. Its back end and description, which names the driver, choose it.
Result<std::string> tuning_path(const Device& device);
// All zeros if there is no file.
Result<Tuning> load_tuning(const Device& device);
Status store_tuning(const Device& device, const Tuning& tuning);
Status forget_tuning(const Device& device);

}  // namespace skiff
