// Decides how GPUs help with the experts that a placement leaves in the host's memory: which may have them streamed,
// and how many hot ones each keeps.
#pragma once

#include <functional>

#include "engine/sizing.h"
#include "runtime/expert_offload.h"

namespace skiff {

class ExpertHelp {
public:
    // Calls place(), and then sizes one device or all.
    using SizeFor = std::function<Result<Sizing>(std::optional<int> only_device)>;

    // It refers to the model and the options.
    ExpertHelp(const ModelGraph& model, const ContextOptions& options, SizeFor size_for);

    void add_device(const Device& device);
    // `whole` is what the wishes give. All that follows is about the last placement.
    Status place(std::vector<int> wishes, const Placement& whole, int host);
    const ExpertOffload& offload() const { return offload_; }
    const std::optional<RewrittenModel>& rewritten() const { return rewritten_; }  // unless there is no help

    bool is_possible() const { return !helpers().empty(); }
    // Whether the host has the experts of so many blocks that hot experts of all would serve better than whole blocks.
    bool are_many_on_host() const;
    Result<std::vector<int>> devices_for_hot_experts();

    Status choose_streaming();
    // They get what the shortest useful context leaves, or without `before_the_cache` what the longest does.
    Status choose_hot_experts(bool before_the_cache);

    std::string describe(int device) const;  // ", 12 of the CPU's 64 experts"

private:
    std::vector<int> helpers() const;
    int64_t most_experts_of(int device) const;
    int64_t plain_bytes() const;
    Result<bool> host_has_room_for(int64_t more_bytes);
    Result<bool> are_plain_bytes_mapped() const;

    const ModelGraph& model_;
    const ContextOptions& options_;
    SizeFor size_for_;
    std::vector<ExpertChain> chains_;
    std::vector<bool> can_help_;  // by device

    ExpertOffload offload_;
    std::optional<RewrittenModel> rewritten_;
    std::vector<std::pair<const ExpertChain*, int>> on_host_;  // with the router's device
};

}  // namespace skiff
