#include "runtime/expert_cache.h"

#include <algorithm>
#include <utility>

#include "base/host.h"
#include "base/numeric.h"

namespace skiff {
namespace {

constexpr int64_t usual_lane_bytes = 16 << 20;
constexpr int most_copying_threads = 8;
constexpr int64_t tokens_between_reviews = 16;
// A swap takes about a thirtieth of a generated token's time, so this bounds what a change of subject costs.
constexpr int64_t most_swaps_per_token = 4;

// A block's hot weights share a buffer, and its streamed ones two.
struct BlockLayout {
    std::vector<int64_t> hot_offsets, streamed_offsets;  // by tensor
    int64_t hot_bytes = 0;
    std::array<int64_t, 2> half_bytes = {};

    BlockLayout(const OffloadedBlock& block, const Device& gpu, std::span<const TensorType> types) {
        const auto append = [&](std::optional<size_t> input, int64_t& end) {
            return std::exchange(end, input ? round_up(end + gpu.bytes_for(types[*input], {}), tensor_alignment) : end);
        };
        for (const OffloadedBlock::Tensor& tensor : block.tensors) {
            hot_offsets.push_back(append(tensor.hot, hot_bytes));
            streamed_offsets.push_back(append(tensor.streamed, half_bytes[tensor.half]));
        }
    }
};

template <class Element, class Byte>
std::span<Element> elements_in(std::span<Byte> bytes) {
    return {reinterpret_cast<Element*>(bytes.data()), bytes.size() / sizeof(Element)};
}

}  // namespace

ExpertBuffers measure_expert_buffers(const PlacedModel& placed, int device, const StepLimits& limits) {
    ExpertBuffers sizes;
    std::vector<TensorType> types;
    for (const OffloadedBlock& block : placed.placement.offloaded) {
        if (placed.placement.gpu_of(block) != device) continue;
        if (types.empty()) types = lay_out(placed, device, limits);
        const BlockLayout layout(block, *placed.devices[device], types);
        for (const int half : {0, 1}) sizes.halves[half] = std::max(sizes.halves[half], layout.half_bytes[half]);
        const int64_t choice_bytes = stored_bytes(Format::i32, block.ids.type.elements(largest_bounds(limits)));
        if (block.hot) sizes.choices = std::max(sizes.choices, round_up(choice_bytes, tensor_alignment));
        for (const OffloadedBlock::Tensor& tensor : block.tensors) {
            const TensorType& type = types[tensor.whole];
            const int64_t one = stored_bytes(type.format, type.inner_elements());
            sizes.lane = std::max({sizes.lane, one, std::min(usual_lane_bytes, ceil_div(block.experts, 4) * one)});
        }
    }
    return sizes;
}

Result<std::unique_ptr<ExpertCache>> ExpertCache::load(const PlacedModel& placed, const StepLimits& limits,
                                                       std::span<Stream* const> streams,
                                                       std::vector<SharedBytes> weights) {
    std::unique_ptr<ExpertCache> cache(new ExpertCache());
    cache->weights_ = std::move(weights);
    cache->places_.resize(placed.model.sources.size());
    cache->gpus_.resize(streams.size());
    SKIFF_ASSIGN(cache->threads_, ThreadPool::create(std::min(usable_cores(), most_copying_threads)));
    for (const OffloadedBlock& block : placed.placement.offloaded) {
        const int device = placed.placement.gpu_of(block);
        cache->blocks_.push_back({block, device, {block.experts, block.hot ? block.hot->count : 0}});
    }
    for (Block& block : cache->blocks_) {
        if (!cache->gpus_[block.device].sender)
            SKIFF_TRY(cache->allocate(placed, block.device, limits, *streams[block.device]));
        SKIFF_TRY(cache->swap(block, block.residents.worthwhile_swaps()));
    }
    return cache;
}

Status ExpertCache::allocate(const PlacedModel& placed, int device, const StepLimits& limits, Stream& stream) {
    Device& holder = *placed.devices[device];
    const ExpertBuffers sizes = measure_expert_buffers(placed, device, limits);
    Gpu& gpu = gpus_[device] = {&dynamic_cast<MatrixCopier&>(holder), &stream};
    SKIFF_ASSIGN(gpu.sender, MatrixSender::create(holder, *threads_, sizes.lane));
    for (const int half : {0, 1}) {
        if (sizes.halves[half] == 0) continue;
        SKIFF_ASSIGN(gpu.halves[half], holder.allocate(sizes.halves[half]));
    }
    if (sizes.choices > 0) {
        SKIFF_ASSIGN(gpu.choices, holder.allocate(2 * sizes.choices));
        SKIFF_ASSIGN(gpu.host_choices, holder.allocate_host(2 * sizes.choices));
    }

    const std::vector<TensorType> types = lay_out(placed, device, limits);
    for (const Block& block : blocks_) {
        if (block.device != device) continue;
        const BlockLayout layout(block, holder, types);
        if (block.hot) {
            SKIFF_ASSIGN(gpu.hot_weights.emplace_back(), holder.allocate(layout.hot_bytes));
        }
        for (size_t i = 0; i < block.tensors.size(); i++) {
            const auto& [whole, half, hot, streamed] = block.tensors[i];
            if (hot) places_[*hot] = {{gpu.hot_weights.back().get(), layout.hot_offsets[i]}, types[*hot]};
            if (streamed) places_[*streamed] = {{gpu.halves[half].get(), layout.streamed_offsets[i]}, types[*streamed]};
        }
        if (!block.hot) continue;
        places_[block.hot->ids].stack = {gpu.choices.get()};
        places_[block.hot->mix].stack = {gpu.choices.get(), sizes.choices};
    }
    return {};
}

SharedBytes ExpertCache::plain_matrix(const Block& block, const OffloadedBlock::Tensor& tensor, int64_t expert) const {
    const size_t bytes = weights_[tensor.whole].bytes.size() / block.experts;
    return weights_[tensor.whole].slice(expert * bytes, bytes);
}

// A place stays empty if its transfer breaks off.
Status ExpertCache::swap(Block& block, std::span<const HotExperts::Swap> swaps) {
    if (swaps.empty()) return {};
    MatrixSender& sender = *gpus_[block.device].sender;
    for (const HotExperts::Swap& swap : swaps) block.residents.vacate(swap.place);
    for (const OffloadedBlock::Tensor& tensor : block.tensors)
        for (const HotExperts::Swap& swap : swaps)
            SKIFF_TRY(sender.send(matrix(*tensor.hot, swap.place), plain_matrix(block, tensor, swap.expert)));
    SKIFF_TRY(sender.finish());
    for (const HotExperts::Swap& swap : swaps) {
        block.residents.settle(swap.expert, swap.place);
        if (block.streamed) continue;  // each long step reads the file's pages again
        for (const OffloadedBlock::Tensor& tensor : block.tensors) plain_matrix(block, tensor, swap.expert).release();
    }
    return {};
}

bool ExpertCache::is_review_due() const { return unreviewed_tokens_ >= tokens_between_reviews; }

Status ExpertCache::review() {
    const int64_t most_swaps = most_swaps_per_token * std::exchange(unreviewed_tokens_, 0);
    std::vector<std::vector<HotExperts::Swap>> swaps;  // by block
    std::vector<std::pair<float, size_t>> gains;       // with the block
    for (const Block& block : blocks_) {
        swaps.push_back(block.residents.worthwhile_swaps());
        for (const HotExperts::Swap& swap : swaps.back()) gains.emplace_back(swap.gain, swaps.size() - 1);
    }
    std::ranges::sort(gains, std::greater());
    gains.resize(std::min<int64_t>(std::ssize(gains), most_swaps));
    for (size_t block = 0; block < blocks_.size(); block++) {
        const auto granted = std::ranges::count(gains, block, &std::pair<float, size_t>::second);
        SKIFF_TRY(swap(blocks_[block], std::span(swaps[block]).first(granted)));
        counts_.swaps += granted;
    }
    return {};
}

// The half was last used two waves ago, and the errand between has waited for that.
Status ExpertCache::prepare(const Errand& errand) {
    if (!errand.half) return {};
    const Block& block = blocks_[errand.block];
    MatrixSender& sender = *gpus_[block.device].sender;
    for (const OffloadedBlock::Tensor& tensor : block.tensors) {
        for (int32_t expert = 0; tensor.half == *errand.half && expert < block.experts; expert++) {
            if (block.residents.place_of(expert) != HotExperts::no_place) continue;
            const SharedBytes plain = plain_matrix(block, tensor, expert);
            SKIFF_TRY(sender.send(matrix(*tensor.streamed, expert), plain));
            counts_.streamed_bytes += std::ssize(plain.bytes);
        }
    }
    return sender.finish();
}

Status ExpertCache::copy_hot_to_half(const Block& block, int half) {
    const Gpu& gpu = gpus_[block.device];
    for (const OffloadedBlock::Tensor& tensor : block.tensors) {
        for (int32_t expert = 0; tensor.half == half && expert < block.experts; expert++) {
            const int32_t place = block.residents.place_of(expert);
            if (place == HotExperts::no_place) continue;
            SKIFF_TRY(gpu.copier->copy_matrices(*gpu.stream, matrix(*tensor.streamed, expert),
                                                matrix(*tensor.hot, place), 1));
        }
    }
    return {};
}

// The stream has taken the last block's choices, since it has since given this block's.
Status ExpertCache::divide(const Block& block, std::span<int32_t> ids, std::span<const float> mix) {
    const Gpu& gpu = gpus_[block.device];
    const BufferRef ids_place = memory_of(block.hot->ids), mix_place = memory_of(block.hot->mix);
    const std::span<std::byte> hot_ids = gpu.host_choices->bytes().subspan(ids_place.offset, ids.size_bytes());
    const std::span<std::byte> hot_mix = gpu.host_choices->bytes().subspan(mix_place.offset, mix.size_bytes());
    counts_.slots += std::ssize(ids);
    counts_.hot_slots += block.residents.divide(ids, mix, block.ids.type.width(), elements_in<int32_t>(hot_ids),
                                                elements_in<float>(hot_mix));
    SKIFF_TRY(gpu.stream->write(ids_place, hot_ids));
    return gpu.stream->write(mix_place, hot_mix);
}

Status ExpertCache::run(const Errand& errand, std::span<std::byte> ids, std::span<const std::byte> mix) {
    Block& block = blocks_[errand.block];
    const std::span choices = elements_in<int32_t>(ids);
    block.residents.count(choices, std::ssize(choices) / block.ids.type.width());
    if (!errand.half) return ids.empty() ? Status() : divide(block, choices, elements_in<const float>(mix));
    SKIFF_TRY(gpus_[block.device].stream->finish());
    return copy_hot_to_half(block, *errand.half);
}

}  // namespace skiff
