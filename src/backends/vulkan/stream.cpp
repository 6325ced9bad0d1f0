#include "backends/vulkan/stream.h"

#include <algorithm>
#include <bit>

#include "backends/vulkan/plan.h"
#include "base/numeric.h"

namespace skiff::vulkan {
namespace {

constexpr VkPipelineStageFlags transfer = VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr int64_t least_staging_bytes = 256 << 10, most_staging_bytes = 32 << 20;

// Copies gather in a command buffer, which is submitted with the next plan or by finish().
class GpuStream : public Stream {
public:
    GpuStream(Gpu& gpu, const PinnedMemory& pinned, Owned<VkCommandPool> pool, Owned<VkFence> fence)
        : gpu_(gpu), pinned_(pinned), pool_(std::move(pool)), fence_(std::move(fence)) {}
    ~GpuStream() override {
        if (is_busy_) gpu_.wait_until_idle();
    }

    Status write(BufferRef destination, std::span<const std::byte> source) override {
        if (const auto direct = pinned_.find(source)) return copy(destination, *direct, std::ssize(source));
        for (int64_t done = 0; done < std::ssize(source); done += most_staging_bytes) {
            const int64_t bytes = std::min(std::ssize(source) - done, most_staging_bytes);
            SKIFF_ASSIGN(const BufferRef staged, stage(bytes));
            std::copy_n(&source[done], bytes, &staging_->mapped[staged.offset]);
            SKIFF_TRY(copy(destination + done, staged, bytes));
        }
        return {};
    }

    Status read(std::span<std::byte> destination, BufferRef source) override {
        if (const auto direct = pinned_.find(destination)) return copy(*direct, source, std::ssize(destination));
        for (int64_t done = 0; done < std::ssize(destination); done += most_staging_bytes) {
            const int64_t bytes = std::min(std::ssize(destination) - done, most_staging_bytes);
            SKIFF_ASSIGN(const BufferRef staged, stage(bytes));
            SKIFF_TRY(copy(staged, source + done, bytes));
            deliveries_.push_back({staging_->mapped.subspan(staged.offset, bytes), &destination[done]});
        }
        return {};
    }

    Status copy(BufferRef destination, BufferRef source, int64_t bytes) override {
        if (bytes == 0) return {};
        SKIFF_TRY(prepare(std::array{Touch::of(source, bytes, false), Touch::of(destination, bytes, true)}));
        const VkBufferCopy region = {offset_of(source), offset_of(destination), static_cast<VkDeviceSize>(bytes)};
        vk.CmdCopyBuffer(open_, buffer_of(source).handle, buffer_of(destination).handle, 1, &region);
        return {};
    }

    // The device fills only whole words.
    Status fill(BufferRef destination, std::byte value, int64_t bytes) override {
        const std::array<std::byte, 4> word = {value, value, value, value};
        const int64_t head = std::min(bytes, -destination.offset & 3), tail = (bytes - head) % 4;
        SKIFF_TRY(write(destination, std::span(word).first(head)));
        SKIFF_TRY(write(destination + (bytes - tail), std::span(word).first(tail)));
        const int64_t middle = bytes - head - tail;
        if (middle == 0) return {};
        SKIFF_TRY(prepare(std::array{Touch::of(destination + head, middle, true)}));
        vk.CmdFillBuffer(open_, buffer_of(destination).handle, offset_of(destination + head), middle,
                         std::bit_cast<uint32_t>(word));
        return {};
    }

    Status launch(Plan& plan, const Bindings& bindings) override {
        SKIFF_ASSIGN(VkCommandBuffer commands, static_cast<RecordedPlan&>(plan).commands_for(bindings));
        return submit(commands, VK_NULL_HANDLE);
    }

    Result<std::vector<double>> profile(Plan& plan, const Bindings& bindings) override {
        const Capabilities& capabilities = gpu_.capabilities();
        if (capabilities.timestamp_bits == 0) return fail("{} has no timestamps", gpu_.name());
        std::vector<uint64_t> ticks(plan.schedule().steps.size() + 1);
        const auto count = static_cast<uint32_t>(ticks.size());
        SKIFF_ASSIGN(const auto queries, gpu_.create(vk.CreateQueryPool, vk.DestroyQueryPool,
                                                     {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                                      .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                                      .queryCount = count},
                                                     "timing steps"));
        SKIFF_ASSIGN(const auto recording, static_cast<RecordedPlan&>(plan).record_timed(bindings, queries.get()));
        SKIFF_TRY(submit(recording.commands, VK_NULL_HANDLE));
        SKIFF_TRY(finish());
        SKIFF_TRY(check(vk.GetQueryPoolResults(gpu_.device(), queries.get(), 0, count, 8 * ticks.size(), ticks.data(),
                                               8, VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
                        "timing steps"));
        const uint64_t valid = ~uint64_t{0} >> (64 - capabilities.timestamp_bits);
        const double tick_seconds = capabilities.properties.limits.timestampPeriod * 1e-9;
        std::vector<double> seconds(count - 1);
        for (size_t i = 0; i < seconds.size(); i++) seconds[i] = ((ticks[i + 1] - ticks[i]) & valid) * tick_seconds;
        return seconds;
    }

    Status finish() override {
        // After a failure, the places that these name may be gone.
        const std::vector<Delivery> deliveries = std::exchange(deliveries_, {});
        if (!is_busy_ && !open_) return failure_;
        SKIFF_TRY(submit(VK_NULL_HANDLE, fence_.get()));
        SKIFF_TRY(failure_ = gpu_.wait(fence_.get()));
        for (const Delivery& delivery : deliveries) std::ranges::copy(delivery.staged, delivery.destination);
        is_busy_ = false;
        staged_bytes_ = 0;
        used_commands_ = 0;
        return failure_ = check(vk.ResetCommandPool(gpu_.device(), pool_.get(), 0), "recording commands");
    }

private:
    struct Delivery {
        std::span<const std::byte> staged;
        std::byte* destination;
    };

    static VkDeviceSize offset_of(BufferRef place) { return buffer_of(place).start + place.offset; }

    // Room in the staging buffer, which lasts until the next finish().
    Result<BufferRef> stage(int64_t bytes) {
        const int64_t size = staging_ ? std::ssize(staging_->mapped) : 0;
        if (staged_bytes_ + bytes > size) {
            SKIFF_TRY(finish());
            const int64_t wanted = std::clamp(std::max(2 * size, bytes), least_staging_bytes, most_staging_bytes);
            if (wanted > size) {
                SKIFF_ASSIGN(staging_, allocate_buffer(gpu_, wanted, Place::download));
            }
        }
        return BufferRef{staging_.get(), std::exchange(staged_bytes_, round_up(staged_bytes_ + bytes, 64))};
    }

    // Makes open_ ready for a transfer.
    Status prepare(std::span<const Touch> touches) {
        SKIFF_TRY(failure_);
        if (!open_) {
            if (used_commands_ == commands_.size()) {
                SKIFF_ASSIGN(VkCommandBuffer added, allocate_commands(gpu_, pool_.get()));
                commands_.push_back(added);
            }
            SKIFF_TRY(begin_commands(commands_[used_commands_], VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT));
            open_ = commands_[used_commands_++];
            hazards_ = {};
        }
        if (hazards_.needs_barrier(touches)) add_barrier(open_, transfer, transfer);
        return {};
    }

    // The transfers so far, and then `plan` if there is one.
    Status submit(VkCommandBuffer plan, VkFence fence) {
        SKIFF_TRY(failure_);
        std::vector<VkCommandBuffer> batch;
        if (open_) {
            add_barrier(open_, transfer, VK_PIPELINE_STAGE_HOST_BIT);
            batch.push_back(std::exchange(open_, VK_NULL_HANDLE));
            SKIFF_TRY(failure_ = end_commands(batch[0]));
        }
        if (plan) batch.push_back(plan);
        is_busy_ = true;
        return failure_ = gpu_.submit(batch, fence);
    }

    Gpu& gpu_;
    const PinnedMemory& pinned_;
    Owned<VkCommandPool> pool_;
    Owned<VkFence> fence_;
    std::vector<VkCommandBuffer> commands_;
    size_t used_commands_ = 0;
    VkCommandBuffer open_ = VK_NULL_HANDLE;
    Hazards hazards_;
    bool is_busy_ = false;
    Status failure_;  // once work has been lost, nothing later can be trusted
    std::unique_ptr<GpuBuffer> staging_;
    int64_t staged_bytes_ = 0;
    std::vector<Delivery> deliveries_;
};

}  // namespace

class PinnedMemory::Pinned : public HostBuffer {
public:
    Pinned(PinnedMemory& owner, std::unique_ptr<GpuBuffer> buffer) : owner_(owner), buffer_(std::move(buffer)) {
        const std::lock_guard lock(owner_.mutex_);
        owner_.buffers_[buffer_->mapped.data()] = buffer_.get();
    }
    ~Pinned() override {
        const std::lock_guard lock(owner_.mutex_);
        owner_.buffers_.erase(buffer_->mapped.data());
    }
    std::span<std::byte> bytes() override { return buffer_->mapped; }

private:
    PinnedMemory& owner_;
    std::unique_ptr<GpuBuffer> buffer_;
};

Result<std::unique_ptr<HostBuffer>> PinnedMemory::allocate(Gpu& gpu, int64_t bytes) {
    SKIFF_ASSIGN(auto buffer, allocate_buffer(gpu, bytes, Place::download));
    return std::make_unique<Pinned>(*this, std::move(buffer));
}

std::optional<BufferRef> PinnedMemory::find(std::span<const std::byte> bytes) const {
    const std::lock_guard lock(mutex_);
    const auto below = buffers_.lower_bound(bytes.data());
    if (below == buffers_.end()) return std::nullopt;
    const uintptr_t offset = std::bit_cast<uintptr_t>(bytes.data()) - std::bit_cast<uintptr_t>(below->first);
    if (offset + bytes.size() > below->second->mapped.size()) return std::nullopt;
    return BufferRef{below->second, static_cast<int64_t>(offset)};
}

Result<std::unique_ptr<Stream>> make_stream(Gpu& gpu, const PinnedMemory& pinned) {
    SKIFF_ASSIGN(auto pool, gpu.create_command_pool());
    SKIFF_ASSIGN(auto fence, gpu.create_fence());
    return std::make_unique<GpuStream>(gpu, pinned, std::move(pool), std::move(fence));
}

}  // namespace skiff::vulkan
