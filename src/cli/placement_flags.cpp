#include "cli/placement_flags.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/strings.h"
#include "device/registry.h"
#include "graph/ops.h"

namespace skiff::cli {
namespace {

std::string with_commas(std::string_view text) {
    std::string list(text);
    std::ranges::replace(list, '/', ',');
    return list;
}

Result<std::function<bool(std::string_view)>> searcher_for(std::string_view pattern) {
    const auto units = [](std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); };
    int error = 0;
    PCRE2_SIZE offset = 0;
    const std::shared_ptr<pcre2_code> code(pcre2_compile(units(pattern), pattern.size(), 0, &error, &offset, nullptr),
                                           pcre2_code_free);
    if (!code) {
        std::array<PCRE2_UCHAR, 256> reason = {};
        pcre2_get_error_message(error, reason.data(), reason.size());
        return fail("'{}' is not a regular expression: {}", pattern, reinterpret_cast<const char*>(reason.data()));
    }
    return [code, units](std::string_view name) {
        const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
        return pcre2_match(code.get(), units(name), name.size(), 0, 0, match.get(), nullptr) >= 0;
    };
}

}  // namespace

void declare_placement(Flags& flags, std::string& devices, PlacementOptions& placement) {
    flags.value("-dev, --device", "NAME,...", "Of those in 'skiff devices' (default: the fastest)",
                parsing_into(devices, parse_devices));
    flags.value("-ngl, --gpu-layers, --n-gpu-layers", "N",
                "The last layers that they get, or all; the CPU gets the rest (default: auto, as many as fit)",
                parsing_into(placement.gpu_layers, parse_gpu_layers));
    flags.value("-sm, --split-mode", "layer|tensor|none", "How several of them share the model (default: layer)",
                parsing_into(placement.split_mode, parse_split_mode));
    flags.value("-ts, --tensor-split", "N,...", "Each one's share (default: by their free memory)",
                parsing_into(placement.shares, parse_shares));
    flags.value("-ot, --override-tensor", "REGEX=NAME,...", "The device of the tensors whose names match; repeatable",
                [&placement](const std::string& text) -> Status {
                    SKIFF_ASSIGN(const std::vector<TensorOverride> more, parse_overrides(text, ','));
                    placement.overrides.insert(placement.overrides.end(), more.begin(), more.end());
                    return {};
                });
    flags.toggle("-cmoe, --cpu-moe", "Put all experts on the CPU", [&placement](const std::string& /*text*/) {
        placement.cpu_expert_layers = max_count;
        return Status();
    });
    flags.integer("-ncmoe, --n-cpu-moe", "Put the experts of the first N layers on the CPU",
                  placement.cpu_expert_layers, 0);
    flags.value("--hot-experts", "N",
                "Of each block with experts on the CPU, the GPU keeps the N most used (default: auto, as many as fit)",
                parsing_into(placement.hot_experts, parse_hot_experts));
    flags.toggle("--no-op-offload", "Never send the CPU's experts to the GPU for a long prompt",
                 placement.streams_experts, false);
    flags.ignore("--op-offload");
    flags.value("-fitt, --fit-target", "MIB,...", "Memory to leave free on each device (default: 0)",
                parsing_into(placement.margins, parse_margins));
}

Result<std::string> parse_devices(std::string_view text) {
    const std::string list = to_lower_ascii(with_commas(text));
    if (list == "none") return std::string(cpu_backend_name);
    if (list == "auto" || list.empty()) return "";
    std::string names;
    for (const std::string_view name : split(list, ',')) {
        if (name.empty()) return fail("'{}' has an empty name", text);
        names.append(names.empty() ? "" : ",").append(name);
    }
    return names;
}

Result<int64_t> parse_gpu_layers(std::string_view text) {
    if (parse_choice(text, {"auto"})) return fitted_layers;
    if (parse_choice(text, {"all"})) return all_layers;
    return parse_integer(text, all_layers);
}

Result<int64_t> parse_hot_experts(std::string_view text) {
    if (parse_choice(text, {"auto"})) return fitted_experts;
    return parse_integer(text, 0, max_experts);
}

// llama.cpp's "row" also has all devices work on each layer.
Result<SplitMode> parse_split_mode(std::string_view text) {
    if (parse_choice(text, {"row"})) return SplitMode::tensor;
    SKIFF_ASSIGN(const size_t index, parse_choice(text, {"layer", "none", "tensor"}));
    return static_cast<SplitMode>(index);
}

std::string_view name_of(SplitMode mode) {
    return mode == SplitMode::layer ? "layer" : mode == SplitMode::none ? "none" : "tensor";
}

Result<std::vector<float>> parse_shares(std::string_view text) {
    const std::string list = with_commas(text);
    std::vector<float> shares;
    for (const std::string_view item : split(list, ',')) {
        SKIFF_ASSIGN(const float share, parse_number(item));
        if (!std::isfinite(share) || share < 0) return fail("'{}' is not a share of 0 or more", item);
        shares.push_back(share);
    }
    return shares;
}

Result<std::vector<int64_t>> parse_margins(std::string_view text) {
    const std::string list = with_commas(text);
    std::vector<int64_t> margins;
    for (const std::string_view item : split(list, ',')) {
        SKIFF_ASSIGN(const int64_t mebibytes, parse_integer(item, 0));
        margins.push_back(mebibytes << 20);
    }
    return margins;
}

Result<std::vector<TensorOverride>> parse_overrides(std::string_view text, char separator) {
    std::vector<TensorOverride> overrides;
    for (const std::string_view entry : split(text, separator)) {
        const size_t equals = entry.rfind('=');
        if (equals == std::string_view::npos || equals == 0 || equals + 1 == entry.size())
            return fail("'{}' is not like exps=CPU", entry);
        SKIFF_ASSIGN(auto matches, searcher_for(entry.substr(0, equals)));
        overrides.push_back(
            {std::string(entry.substr(0, equals)), std::move(matches), to_lower_ascii(entry.substr(equals + 1))});
    }
    return overrides;
}

}  // namespace skiff::cli
