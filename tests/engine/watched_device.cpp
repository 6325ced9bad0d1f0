#include "engine/watched_device.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "backends/builtin.h"
#include "base/numeric.h"
#include "device/collective.h"
#include "device/matrix_copier.h"
#include "device/registry.h"

namespace skiff::test {
namespace {

class LateStream : public Stream {
public:
    LateStream(std::unique_ptr<Stream> stream, Watch& state) : stream_(std::move(stream)), watch_(state) {}

    Status write(BufferRef to, std::span<const std::byte> from) override {
        watch_.writes++;
        return queue([=, this] { return stream_->write(to, from); });
    }
    Status read(std::span<std::byte> to, BufferRef from) override {
        watch_.reads++;
        watch_.read_bytes += std::ssize(to);
        return queue([=, this] { return stream_->read(to, from); });
    }
    Status copy(BufferRef to, BufferRef from, int64_t bytes) override {
        return queue([=, this] { return stream_->copy(to, from, bytes); });
    }
    Status fill(BufferRef to, std::byte value, int64_t bytes) override {
        return queue([=, this] { return stream_->fill(to, value, bytes); });
    }
    Status launch(Plan& plan, const Bindings& bindings) override {
        watch_.launches++;
        watch_.queued_launches++;
        int64_t busy = 0;
        for (int device = 0; device < watched_devices; device++) busy += watch(device).queued_launches > 0;
        watch_.most_busy_devices = std::max(watch_.most_busy_devices, busy);
        return queue([this, &plan, bindings]() -> Status {
            if (watch_.launches_fail) return fail("the device is lost");
            return stream_->launch(plan, bindings);
        });
    }
    Result<std::vector<double>> profile(Plan& plan, const Bindings& bindings) override {
        SKIFF_TRY(finish());
        return stream_->profile(plan, bindings);
    }
    Status finish() override {
        watch_.waits++;
        watch_.queued_launches = 0;
        for (const auto& work : std::exchange(queued_, {})) SKIFF_TRY(work());
        return stream_->finish();
    }

private:
    Status queue(std::function<Status()> work) {
        queued_.push_back(std::move(work));
        return {};
    }

    std::unique_ptr<Stream> stream_;
    Watch& watch_;
    std::vector<std::function<Status()>> queued_;
};

class SumOnTheSpot : public Collective {
public:
    Status all_reduce(std::span<Stream* const> streams, std::span<const BufferRef> places, int64_t floats) override {
        const auto saved = std::array{watch(0), watch(1), watch(2)};
        std::vector<float> sum(floats), term(floats);
        for (size_t i = 0; i < streams.size(); i++) {
            SKIFF_TRY(streams[i]->read(std::as_writable_bytes(std::span(term)), places[i]));
            SKIFF_TRY(streams[i]->finish());
            std::ranges::transform(sum, term, sum.begin(), std::plus());
        }
        for (size_t i = 0; i < streams.size(); i++) {
            SKIFF_TRY(streams[i]->write(places[i], std::as_bytes(std::span(sum))));
            SKIFF_TRY(streams[i]->finish());
        }
        for (int device = 0; device < watched_devices; device++) watch(device) = saved[device];
        watch().joint_sums++;
        return {};
    }
};

class WatchedDevice : public Device, public Joinable, public MatrixCopier {
public:
    WatchedDevice(std::unique_ptr<Device> cpu, Watch& state) : cpu_(std::move(cpu)), watch_(state) {}

    std::string description() const override { return "the watched device"; }
    int64_t free_memory() const override { return watch_.free_bytes; }
    Result<double> measure_read_bandwidth() override { return cpu_->measure_read_bandwidth(); }

    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override {
        watch_.allocated_bytes += bytes;
        return cpu_->allocate(bytes);
    }
    MemoryOverhead memory_overhead() const override { return {watch_.reserve_unit, watch_.loading_bytes}; }
    Result<std::unique_ptr<Buffer>> reserve(int64_t bytes) override {
        watch_.reserved_bytes += round_up(bytes, watch_.reserve_unit);
        return cpu_->reserve(bytes);
    }
    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        if (watch_.loads++ == 0) watch_.allocated_bytes += watch_.loading_bytes;
        watch_.loaded_bytes += std::ssize(source.bytes);
        return cpu_->load(type, source);
    }
    std::optional<Kernel> select(const Node& node, const Bounds& bounds) const override {
        std::optional<Kernel> kernel = cpu_->select(node, bounds);
        if (kernel && bounds.tokens == watch_.tokens_wanting_scratch) kernel->scratch_bytes += 16 << 20;
        return kernel;
    }
    Result<std::unique_ptr<Plan>> instantiate(Schedule schedule) override {
        watch_.plans++;
        return cpu_->instantiate(std::move(schedule));
    }
    Result<std::unique_ptr<Stream>> create_stream() override {
        SKIFF_ASSIGN(auto stream, cpu_->create_stream());
        return std::make_unique<LateStream>(std::move(stream), watch_);
    }

    Status can_join(std::span<Device* const> /*devices*/) const override {
        return watch_.joins ? Status() : fail("as the test asked");
    }
    Result<std::unique_ptr<Collective>> join(std::span<Device* const> /*devices*/) override {
        return std::make_unique<SumOnTheSpot>();
    }

private:
    std::unique_ptr<Device> cpu_;
    Watch& watch_;
};

Result<std::unique_ptr<Device>> open(int index, const DeviceOptions& /*options*/) {
    SKIFF_ASSIGN(auto cpu, open_device("cpu", {.threads = 1, .reference_kernels = true}));
    return std::make_unique<WatchedDevice>(std::move(cpu), watch(index));
}

}  // namespace

Watch& watch(int device) {
    static std::array<Watch, watched_devices> states;
    return states.at(device);
}

std::string watched_device() {
    register_builtin_backends();
    register_backend({"watched", -1, []() -> Result<int> { return watched_devices; }, open});
    for (int device = 0; device < watched_devices; device++) watch(device) = {};
    return "watched";
}

}  // namespace skiff::test
