#include "engine/expert_help.h"

#include <algorithm>

#include "device/matrix_copier.h"

namespace skiff {
namespace {

// Fewer hot experts than one in so many save less than it costs to ask them.
constexpr int64_t most_experts_for_each_hot = 32;
// Hot experts spare a block no trip to the CPU. So whole blocks stay on the GPU if only one in so many must leave.
constexpr int64_t blocks_for_each_that_leaves = 4;

}  // namespace

ExpertHelp::ExpertHelp(const ModelGraph& model, const ContextOptions& options, SizeFor size_for)
    : model_(model), options_(options), size_for_(std::move(size_for)) {
    if (!options.deterministic && options.placement.split_mode != SplitMode::tensor)
        chains_ = find_expert_chains(model);
}

void ExpertHelp::add_device(const Device& device) {
    can_help_.push_back(dynamic_cast<const MatrixCopier*>(&device) != nullptr);
    offload_.help.push_back({can_help_.back() ? std::max<int64_t>(options_.placement.hot_experts, 0) : 0});
}

Status ExpertHelp::place(std::vector<int> wishes, const Placement& whole, int host) {
    offload_.wishes = std::move(wishes);
    offload_.host = host;
    on_host_.clear();
    for (const ExpertChain& chain : chains_)
        if (is_offloaded(chain, model_, whole, host)) on_host_.emplace_back(&chain, whole.nodes[chain.route_node]);
    rewritten_.reset();
    if (std::ranges::none_of(helpers(), [&](int device) { return offload_.help[device].is_any(); })) return {};
    SKIFF_ASSIGN(rewritten_, offload_experts(model_, offload_));
    return {};
}

int64_t ExpertHelp::most_experts_of(int device) const {
    int64_t most = 0;
    for (const auto& [chain, router] : on_host_)
        if (router == device) most = std::max(most, chain->experts);
    return most;
}

std::vector<int> ExpertHelp::helpers() const {
    std::vector<int> devices;
    for (int device = 0; device < std::ssize(can_help_); device++)
        if (can_help_[device] && most_experts_of(device) > 0) devices.push_back(device);
    return devices;
}

bool ExpertHelp::are_many_on_host() const {
    return std::ssize(on_host_) * blocks_for_each_that_leaves > std::ssize(chains_);
}

int64_t ExpertHelp::plain_bytes() const {
    int64_t bytes = 0;
    for (const auto& [chain, router] : on_host_) {
        for (const OffloadedBlock::Tensor& tensor : chain->tensors) {
            const TensorType& type = model_.graph.inputs()[tensor.whole].value.type;
            bytes += stored_bytes(type.format, type.elements({}));
        }
    }
    return bytes;
}

Result<bool> ExpertHelp::host_has_room_for(int64_t more_bytes) {
    SKIFF_ASSIGN(const Sizing sizing, size_for_(offload_.host));
    return !sizing.shortage && !sizing.memory[offload_.host].weight_budget &&
           sizing.memory[offload_.host].spare_bytes >= more_bytes;
}

// By those of one block, which it reads if they are not.
Result<bool> ExpertHelp::are_plain_bytes_mapped() const {
    int64_t mapped = 0, copied = 0;
    for (const OffloadedBlock::Tensor& tensor : on_host_[0].first->tensors) {
        SKIFF_ASSIGN(const SharedBytes plain, std::get<WeightLoader>(model_.sources[tensor.whole])());
        (plain.file ? mapped : copied) += std::ssize(plain.bytes);
    }
    return copied <= mapped / 32;  // biases, factors and adapters are small
}

// The CPU has its weights in a layout of its own, so the GPUs' copies come from the plain bytes. Swaps are few enough
// to be read from a disk.
Result<std::vector<int>> ExpertHelp::devices_for_hot_experts() {
    if (options_.placement.hot_experts == 0 || !is_possible()) return std::vector<int>();
    SKIFF_ASSIGN(const bool holds_both, host_has_room_for(plain_bytes()));
    if (holds_both) return helpers();
    SKIFF_ASSIGN(const bool holds_own, host_has_room_for(0));
    SKIFF_ASSIGN(const bool are_mapped, are_plain_bytes_mapped());
    return holds_own && are_mapped ? helpers() : std::vector<int>();
}

// From a disk, streamed experts would come more slowly than the CPU works with them.
Status ExpertHelp::choose_streaming() {
    if (!options_.placement.streams_experts) return {};
    for (const int device : helpers()) {
        offload_.help[device].streams = true;
        SKIFF_ASSIGN(const bool holds_both, host_has_room_for(plain_bytes()));
        // Every device pays for the longer steps and the larger exchange buffers.
        SKIFF_ASSIGN(const Sizing sizing, size_for_(std::nullopt));
        const int64_t least_tokens = rewritten_->placement.least_streamed_tokens().value_or(INT64_MAX);
        offload_.help[device].streams =
            holds_both && is_roomy(sizing, options_) && sizing.limits.tokens >= least_tokens;
    }
    return {};
}

Status ExpertHelp::choose_hot_experts(bool before_the_cache) {
    if (options_.placement.hot_experts != fitted_experts) return {};
    SKIFF_ASSIGN(const std::vector<int> devices, devices_for_hot_experts());
    for (const int device : devices) {
        int64_t& hot = offload_.help[device].hot_experts;
        SKIFF_ASSIGN(const Sizing without, size_for_(device));
        const auto fits = [&](int64_t tried) -> Result<bool> {
            hot = tried;
            SKIFF_ASSIGN(const Sizing with, size_for_(device));
            const bool keeps_cache = with.options.cache_tokens >= without.options.cache_tokens &&
                                     with.options.snapshots >= without.options.snapshots;
            return is_roomy(with, options_) && (before_the_cache || keeps_cache);
        };
        SKIFF_ASSIGN(const int64_t count, most_that_pass(most_experts_of(device), fits));
        hot = count * most_experts_for_each_hot >= most_experts_of(device) ? count : 0;
        // Their sums take room in the other devices' exchange buffers too.
        SKIFF_ASSIGN(const Sizing all, size_for_(std::nullopt));
        if (all.shortage) hot = 0;
    }
    return {};
}

std::string ExpertHelp::describe(int device) const {
    if (!rewritten_) return "";
    int64_t hot = 0, experts = 0;
    bool streams = false;
    for (const OffloadedBlock& block : rewritten_->placement.offloaded) {
        if (rewritten_->placement.gpu_of(block) != device) continue;
        hot += block.hot ? block.hot->count : 0;
        experts += block.experts;
        streams |= block.streamed.has_value();
    }
    return (hot > 0 ? fmt::format(", {} of the CPU's {} experts", hot, experts) : "") +
           (streams ? ", room to stream experts" : "");
}

}  // namespace skiff
