// The flags that divide a model among devices.
#pragma once

#include "cli/flags.h"
#include "engine/options.h"

namespace skiff::cli {

void declare_placement(Flags& flags, std::string& devices, PlacementOptions& placement);

// Each reads one value of the flag that it is named for. A list within it is parted by commas or slashes.
Result<std::string> parse_devices(std::string_view text);
Result<int64_t> parse_gpu_layers(std::string_view text);
Result<int64_t> parse_hot_experts(std::string_view text);
Result<SplitMode> parse_split_mode(std::string_view text);
Result<std::vector<float>> parse_shares(std::string_view text);
Result<std::vector<int64_t>> parse_margins(std::string_view text);
// Its list is parted by `separator`.
Result<std::vector<TensorOverride>> parse_overrides(std::string_view text, char separator);

std::string_view name_of(SplitMode mode);

}  // namespace skiff::cli
