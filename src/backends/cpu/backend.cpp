#include "backends/cpu/backend.h"

#include <chrono>
#include <numeric>

#include "backends/cpu/call.h"
#include "backends/cpu/reference.h"
#include "backends/cpu/stream.h"
#include "base/host.h"

namespace skiff {
namespace cpu {
namespace {

class CpuDevice : public Device {
public:
    explicit CpuDevice(std::unique_ptr<ThreadPool> pool) : pool_(std::move(pool)) {}

    std::string description() const override {
        return fmt::format("{} (reference, {} thread{})", processor_name(), pool_->size(), pool_->size() > 1 ? "s" : "");
    }
    int64_t free_memory() const override { return memory_.available(); }

    Result<double> measure_read_bandwidth() override {
        constexpr int64_t piece = 1 << 20, pieces = 128;
        SKIFF_ASSIGN(const auto buffer, allocate(piece * pieces));
        std::byte* data = address({buffer.get()});
        std::fill_n(data, piece * pieces, std::byte{1});
        std::atomic<uint64_t> total = 0;
        const auto start = std::chrono::steady_clock::now();
        pool_->for_each(pieces, [&](int64_t item, int) {
            const auto* words = reinterpret_cast<const uint64_t*>(data + item * piece);
            total += std::accumulate(words, words + piece / sizeof *words, uint64_t{0});
        });
        return piece * pieces / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }

    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override { return memory_.allocate(bytes); }
    Result<std::unique_ptr<Buffer>> reserve(int64_t bytes) override { return memory_.reserve(bytes); }

    Result<std::unique_ptr<Buffer>> load(const TensorType& /*type*/, const SharedBytes& source) override {
        if (source.owner && reinterpret_cast<uintptr_t>(source.bytes.data()) % alignof(float) == 0)
            return Memory::share(source);
        SKIFF_ASSIGN(auto buffer, allocate(std::ssize(source.bytes)));
        std::ranges::copy(source.bytes, address({buffer.get()}));
        source.release();
        return buffer;
    }

    std::optional<Kernel> select(const Node& node, const Bounds& /*bounds*/) const override {
        return reference_kernel(node, pool_->size());
    }
    Result<std::unique_ptr<Plan>> instantiate(Schedule schedule) override {
        return std::make_unique<Plan>(std::move(schedule));
    }
    Result<std::unique_ptr<Stream>> create_stream() override { return make_stream(*pool_); }

private:
    std::unique_ptr<ThreadPool> pool_;
    Memory memory_;
};

Result<std::unique_ptr<Device>> open(int /*index*/, const DeviceOptions& options) {
    SKIFF_ASSIGN(auto pool, ThreadPool::create(options.threads));
    return std::make_unique<CpuDevice>(std::move(pool));
}

}  // namespace
}  // namespace cpu

Backend cpu_backend() {
    return {"cpu", 0, []() -> Result<int> { return 1; }, cpu::open};
}

}  // namespace skiff
