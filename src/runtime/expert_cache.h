// The GPUs' copies of experts that lie in the host's memory, and the host's errands that keep them.
#pragma once

#include "runtime/footprint.h"
#include "runtime/hot_experts.h"
#include "runtime/matrix_sender.h"

namespace skiff {

// What one GPU needs for its offloaded blocks, besides their hot weights.
struct ExpertBuffers {
    std::array<int64_t, 2> halves = {};  // for streamed weights
    int64_t choices = 0;                 // each, for the hot ids and for their mix
    int64_t lane = 0;

    int64_t total() const { return halves[0] + halves[1] + 2 * choices + MatrixSender::lanes * lane; }
};

ExpertBuffers measure_expert_buffers(const PlacedModel& placed, int device, const StepLimits& limits);

struct ExpertCounts {
    int64_t slots = 0, hot_slots = 0;  // of steps that were not streamed
    int64_t swaps = 0, streamed_bytes = 0;
};

class ExpertCache {
public:
    // `streams` is by device, and `weights` has the plain bytes of the blocks' tensors, by input. The first experts of
    // each block start as its hot ones.
    static Result<std::unique_ptr<ExpertCache>> load(const PlacedModel& placed, const StepLimits& limits,
                                                     std::span<Stream* const> streams,
                                                     std::vector<SharedBytes> weights);

    BufferRef memory_of(size_t input) const { return places_[input].stack; }  // null unless it has an ExpertSource
    const ExpertCounts& counts() const { return counts_; }

    // The part of an errand that overlaps the wave before it.
    Status prepare(const Errand& errand);
    // `ids` and `mix` are the router's, in the host's memory.
    Status run(const Errand& errand, std::span<std::byte> ids, std::span<const std::byte> mix);

    void note_step(int64_t tokens) { unreviewed_tokens_ += tokens; }
    bool is_review_due() const;
    // Gives places to experts that are now used more than those that have them. The devices must be idle.
    Status review();

private:
    struct Gpu {
        MatrixCopier* copier;
        Stream* stream;
        std::vector<std::unique_ptr<Buffer>> hot_weights;
        std::array<std::unique_ptr<Buffer>, 2> halves;
        std::unique_ptr<Buffer> choices;
        std::unique_ptr<HostBuffer> host_choices;
        std::unique_ptr<MatrixSender> sender;
    };
    struct Block : OffloadedBlock {
        int device;
        HotExperts residents;
    };

    ExpertCache() = default;
    Status allocate(const PlacedModel& placed, int device, const StepLimits& limits, Stream& stream);
    MatrixRef matrix(size_t input, int64_t index) const { return {places_[input].stack, places_[input].type, index}; }
    SharedBytes plain_matrix(const Block& block, const OffloadedBlock::Tensor& tensor, int64_t expert) const;
    Status swap(Block& block, std::span<const HotExperts::Swap> swaps);
    Status divide(const Block& block, std::span<int32_t> ids, std::span<const float> mix);
    Status copy_hot_to_half(const Block& block, int half);

    std::vector<Block> blocks_;
    std::vector<SharedBytes> weights_;  // by input
    std::vector<MatrixRef> places_;     // likewise
    std::unique_ptr<ThreadPool> threads_;
    std::vector<Gpu> gpus_;  // by device
    int64_t unreviewed_tokens_ = 0;
    ExpertCounts counts_;
};

}  // namespace skiff
