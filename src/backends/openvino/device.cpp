// Tensors lie in the CPU's memory, and a plan is one compiled model.
#include <algorithm>

#include "backends/cpu/backend.h"
#include "backends/openvino/session.h"
#include "backends/openvino/weights.h"
#include "base/thread_pool.h"

namespace skiff {
namespace openvino {
namespace {

// The weights are compiled in, and known only at the first launch.
struct LatePlan : Plan {
    using Plan::Plan;

    std::vector<std::optional<ConstantId>> constants;  // by input
    Translation translation;
    std::shared_ptr<Session> session;
};

class OpenVinoDevice : public Device {
public:
    OpenVinoDevice(Plugin plugin, CompiledModel::Settings settings, std::unique_ptr<Device> host,
                   std::unique_ptr<ThreadPool> pool)
        : plugin_(std::move(plugin)), settings_(settings), host_(std::move(host)), pool_(std::move(pool)) {}

    std::string description() const override {
        return fmt::format("{} (OpenVINO's {})", plugin_.product, plugin_.name);
    }
    // The plug-in keeps a copy of the weights in its own order, and one of the cache's rows in use.
    int64_t free_memory() const override { return host_->free_memory() / 2; }
    Result<double> measure_read_bandwidth() override { return host_->measure_read_bandwidth(); }

    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) override { return host_->allocate(bytes); }
    Result<std::unique_ptr<Buffer>> reserve(int64_t bytes) override { return host_->reserve(bytes); }

    Layout layout_for(const TensorType& type, Use use) const override {
        const bool is_cache = use == Use::keys || use == Use::values || use == Use::rows;
        return !is_cache && use != Use::filters && block_traits(type.format) ? compressed_layout : Layout::plain;
    }
    int64_t bytes_for(const TensorType& type, const Bounds& bounds) const override {
        return type.layout == compressed_layout ? compressed_bytes(type) : Device::bytes_for(type, bounds);
    }

    Result<std::unique_ptr<Buffer>> load(const TensorType& type, const SharedBytes& source) override {
        if (type.layout == Layout::plain) {
            SKIFF_ASSIGN(auto plain, host_->load(type, source));
            return std::make_unique<Weights>(std::move(plain));
        }
        SKIFF_ASSIGN(auto memory, allocate(compressed_bytes(type)));
        pool_->for_runs(type.elements({}) / type.width(), 64, [&](ItemRun rows, int) {
            compress_rows(type, source.bytes.data(), rows.first, rows.count, cpu::address({memory.get()}));
        });
        source.release();
        return std::make_unique<Weights>(std::move(memory));
    }

    std::optional<Kernel> select(const Node& node, const Bounds& /*bounds*/) const override {
        if (!can_translate(node)) return std::nullopt;
        return Kernel{std::string(op_name(node.op))};
    }
    Result<std::unique_ptr<Plan>> instantiate(Schedule schedule) override {
        return std::make_unique<LatePlan>(std::move(schedule));
    }
    Result<std::unique_ptr<Stream>> create_stream() override;

    Status launch(LatePlan& plan, const Bindings& bindings) {
        if (plan.schedule().steps.empty()) return {};
        const std::lock_guard lock(mutex_);
        std::vector<std::optional<ConstantId>> constants(bindings.inputs.size());
        std::ranges::transform(bindings.inputs, constants.begin(), constant_id);
        if (!plan.session || constants != plan.constants) {
            plan.session.reset();
            SKIFF_ASSIGN(plan.translation, translate(plan.schedule(), bindings));
            SKIFF_ASSIGN(plan.session, session_for(std::move(plan.translation.ir)));
            plan.constants = std::move(constants);
        }
        return plan.session->run(plan.translation, bindings, clock_);
    }

    void note_write(BufferRef place) {
        const std::lock_guard lock(mutex_);
        clock_.note_write(place.buffer);
    }

private:
    Result<std::shared_ptr<Session>> session_for(Ir ir) {
        std::erase_if(sessions_, [](const auto& session) { return session.expired(); });
        for (const auto& known : sessions_)
            if (auto session = known.lock(); session && session->identity() == ir.identity()) return session;
        SKIFF_ASSIGN(CompiledModel model, CompiledModel::compile(ir.xml(), ir.memory(), plugin_, settings_));
        auto session = std::make_shared<Session>(std::move(ir), std::move(model));
        sessions_.emplace_back(session);
        return session;
    }

    Plugin plugin_;
    CompiledModel::Settings settings_;
    std::unique_ptr<Device> host_;
    std::unique_ptr<ThreadPool> pool_;
    std::mutex mutex_;
    WriteClock clock_;
    std::vector<std::weak_ptr<Session>> sessions_;
};

class OpenVinoStream : public Stream {
public:
    OpenVinoStream(OpenVinoDevice& device, std::unique_ptr<Stream> host) : device_(device), host_(std::move(host)) {}

    Status write(BufferRef destination, std::span<const std::byte> source) override {
        device_.note_write(destination);
        return host_->write(destination, source);
    }
    Status read(std::span<std::byte> destination, BufferRef source) override {
        return host_->read(destination, source);
    }
    Status copy(BufferRef destination, BufferRef source, int64_t bytes) override {
        device_.note_write(destination);
        return host_->copy(destination, source, bytes);
    }
    Status fill(BufferRef destination, std::byte value, int64_t bytes) override {
        device_.note_write(destination);
        return host_->fill(destination, value, bytes);
    }
    Status launch(Plan& plan, const Bindings& bindings) override {
        return device_.launch(static_cast<LatePlan&>(plan), bindings);
    }
    Result<std::vector<double>> profile(Plan& /*plan*/, const Bindings& /*bindings*/) override {
        return fail("OpenVINO runs a graph as a whole, so its ops have no times of their own");
    }
    Status finish() override { return {}; }

private:
    OpenVinoDevice& device_;
    std::unique_ptr<Stream> host_;
};

Result<std::unique_ptr<Stream>> OpenVinoDevice::create_stream() {
    SKIFF_ASSIGN(auto host, host_->create_stream());
    return std::make_unique<OpenVinoStream>(*this, std::move(host));
}

Result<int> count_plugins() {
    SKIFF_TRY(plugins());
    return static_cast<int>(plugins()->size());
}

Result<std::unique_ptr<Device>> open_plugin(int index, const DeviceOptions& options) {
    SKIFF_ASSIGN(auto host, cpu_backend().open(0, options));
    SKIFF_ASSIGN(auto pool, ThreadPool::create(options.threads));
    const CompiledModel::Settings settings = {pool->size(), options.reference_attention};
    return std::make_unique<OpenVinoDevice>((*plugins())[index], settings, std::move(host), std::move(pool));
}

}  // namespace
}  // namespace openvino

Backend openvino_backend() { return {"openvino", -1, openvino::count_plugins, openvino::open_plugin}; }

}  // namespace skiff
