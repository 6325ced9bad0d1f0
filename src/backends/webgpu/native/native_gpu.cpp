#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "backends/webgpu/native/abort_guard.h"
#include "backends/webgpu/native/library.h"

namespace skiff::webgpu {
namespace {

template <class Handle>
using Held = std::unique_ptr<std::remove_pointer_t<Handle>, void (*)(Handle)>;

template <class Handle>
struct Native : Object {
    Native(Handle made, void (*release)(Handle)) : handle(made, release) {}
    Held<Handle> handle;
};

struct NativePipeline : Native<WGPUComputePipeline> {
    using Native::Native;
    Held<WGPUBindGroupLayout> layout = {nullptr, nullptr};
};

template <class Handle>
Handle handle_of(const Object* object) {
    return static_cast<const Native<Handle>*>(object)->handle.get();
}

// wgpu-native reports an error at once, on the thread whose call caused it.
thread_local Status reported;

void keep_report(const WGPUDevice* /*device*/, WGPUErrorType type, WGPUStringView message, void* /*first*/,
                 void* /*second*/) {
    if (!reported) return;
    reported = type == WGPUErrorType_OutOfMemory ? fail("the device ran out of memory")
                                                 : fail("WebGPU refused it: {}", text_of(message));
}

class NativeGpu : public Gpu {
public:
    using Gpu::Gpu;

    // Releasing a device waits for it, which a lost one does not survive.
    ~NativeGpu() override {
        staging_.reset();
        if (!device_ || is_lost_) return;
        static_cast<void>(guarded([&] {
            wgpu.QueueRelease(queue_);
            wgpu.DeviceRelease(device_);
        }));
    }

    Status open(WGPUAdapter native) {
        WGPULimits limits = {};
        wgpu.AdapterGetLimits(native, &limits);
        const auto on_loss = [](const WGPUDevice*, WGPUDeviceLostReason, WGPUStringView, void* self, void*) {
            static_cast<NativeGpu*>(self)->is_lost_ = true;
        };
        const WGPUDeviceDescriptor descriptor = {.requiredFeatureCount = adapter.least_subgroup_size > 1 ? 1u : 0u,
                                                 .requiredFeatures = &subgroup_feature,
                                                 .requiredLimits = &limits,
                                                 .deviceLostCallbackInfo = {nullptr, at_once, on_loss, this},
                                                 .uncapturedErrorCallbackInfo = {nullptr, keep_report}};
        const auto on_answer = [](WGPURequestDeviceStatus, WGPUDevice device, WGPUStringView message, void* made,
                                  void* reason) {
            *static_cast<WGPUDevice*>(made) = device;
            *static_cast<std::string*>(reason) = text_of(message);
        };
        std::string reason;
        wgpu.AdapterRequestDevice(native, &descriptor,
                                  {nullptr, at_once, on_answer, static_cast<void*>(&device_), &reason});
        if (!device_) return fail("{} did not open: {}", adapter.name, reason);
        queue_ = wgpu.DeviceGetQueue(device_);
        return {};
    }

    Result<Owned> create_buffer(int64_t bytes) override {
        return new_buffer(bytes, WGPUBufferUsage_Storage | WGPUBufferUsage_Uniform | WGPUBufferUsage_CopySrc);
    }

    Result<Owned> compile(const std::string& source, std::span<const WgslBinding> bindings) override {
        const WGPUShaderSourceWGSL text = {{nullptr, WGPUSType_ShaderSourceWGSL}, {source.data(), source.size()}};
        const WGPUShaderModuleDescriptor code = {&text.chain};
        const Held<WGPUShaderModule> module(wgpu.DeviceCreateShaderModule(device_, &code), wgpu.ShaderModuleRelease);
        SKIFF_TRY(outcome());

        std::vector<WGPUBindGroupLayoutEntry> entries;
        for (const WgslBinding& binding : bindings) {
            constexpr std::array types = {WGPUBufferBindingType_ReadOnlyStorage, WGPUBufferBindingType_Storage,
                                          WGPUBufferBindingType_Uniform};
            entries.push_back({.binding = static_cast<uint32_t>(entries.size()),
                               .visibility = WGPUShaderStage_Compute,
                               .buffer = {.type = types[binding.kind]}});
        }
        const WGPUBindGroupLayoutDescriptor group = {.entryCount = entries.size(), .entries = entries.data()};
        Held<WGPUBindGroupLayout> layout(wgpu.DeviceCreateBindGroupLayout(device_, &group),
                                         wgpu.BindGroupLayoutRelease);
        const std::array groups = {layout.get()};
        const WGPUPipelineLayoutDescriptor all = {.bindGroupLayoutCount = 1, .bindGroupLayouts = groups.data()};
        const Held<WGPUPipelineLayout> whole(wgpu.DeviceCreatePipelineLayout(device_, &all),
                                             wgpu.PipelineLayoutRelease);
        SKIFF_TRY(outcome());

        const WGPUComputePipelineDescriptor descriptor = {
            .layout = whole.get(), .compute = {.module = module.get(), .entryPoint = {"main", WGPU_STRLEN}}};
        auto pipeline = std::make_unique<NativePipeline>(wgpu.DeviceCreateComputePipeline(device_, &descriptor),
                                                         wgpu.ComputePipelineRelease);
        pipeline->layout = std::move(layout);
        SKIFF_TRY(outcome());
        return pipeline;
    }

    Result<Owned> bind(const Object& pipeline, std::span<const Range> ranges) override {
        std::vector<WGPUBindGroupEntry> entries;
        for (const Range& range : ranges)
            entries.push_back({nullptr, static_cast<uint32_t>(entries.size()), handle_of<WGPUBuffer>(range.buffer),
                               static_cast<uint64_t>(range.offset), static_cast<uint64_t>(range.bytes)});
        const WGPUBindGroupDescriptor descriptor = {.layout = static_cast<const NativePipeline&>(pipeline).layout.get(),
                                                    .entryCount = entries.size(),
                                                    .entries = entries.data()};
        return checked(wgpu.DeviceCreateBindGroup(device_, &descriptor), wgpu.BindGroupRelease);
    }

    Status write(const Range& destination, const std::byte* source) override {
        SKIFF_TRY(outcome());
        wgpu.QueueWriteBuffer(queue_, handle_of<WGPUBuffer>(destination.buffer), destination.offset, source,
                              destination.bytes);
        has_unsent_writes_ = true;
        return outcome();
    }

    Status copy(const Range& destination, const Range& source) override {
        return submit([&](WGPUCommandEncoder encoder) {
            wgpu.CommandEncoderCopyBufferToBuffer(encoder, handle_of<WGPUBuffer>(source.buffer), source.offset,
                                                  handle_of<WGPUBuffer>(destination.buffer), destination.offset,
                                                  source.bytes);
        });
    }

    Status run(std::span<const Dispatch> dispatches) override {
        return submit([&](WGPUCommandEncoder encoder) {
            const Held<WGPUComputePassEncoder> pass(wgpu.CommandEncoderBeginComputePass(encoder, nullptr),
                                                    wgpu.ComputePassEncoderRelease);
            for (const auto& [pipeline, group, workgroups] : dispatches) {
                wgpu.ComputePassEncoderSetPipeline(pass.get(), handle_of<WGPUComputePipeline>(pipeline));
                wgpu.ComputePassEncoderSetBindGroup(pass.get(), 0, handle_of<WGPUBindGroup>(group), 0, nullptr);
                wgpu.ComputePassEncoderDispatchWorkgroups(pass.get(), workgroups[0], workgroups[1], workgroups[2]);
            }
            wgpu.ComputePassEncoderEnd(pass.get());
        });
    }

    Status read(std::byte* destination, const Range& source) override {
        const std::lock_guard lock(reading_);
        if (staging_bytes_ < source.bytes) {
            SKIFF_ASSIGN(staging_, new_buffer(source.bytes, WGPUBufferUsage_MapRead));
            staging_bytes_ = source.bytes;
        }
        SKIFF_TRY(copy({staging_.get(), 0, source.bytes}, source));
        const auto on_map = [](WGPUMapAsyncStatus status, WGPUStringView, void* self, void*) {
            static_cast<NativeGpu*>(self)->map_status_ = status;
        };
        WGPUBuffer staging = handle_of<WGPUBuffer>(staging_.get());
        map_status_ = 0;
        wgpu.BufferMapAsync(staging, WGPUMapMode_Read, 0, source.bytes, {nullptr, at_once, on_map, this});
        // Another thread's wait may be the one that answers.
        while (map_status_ == 0) SKIFF_TRY(wait());
        SKIFF_TRY(outcome());
        if (map_status_ != WGPUMapAsyncStatus_Success) return fail("{} did not give its results", adapter.name);
        SKIFF_TRY(guarded([&] {
            const void* mapped = wgpu.BufferGetConstMappedRange(staging, 0, source.bytes);
            std::copy_n(static_cast<const std::byte*>(mapped), source.bytes, destination);
        }));
        wgpu.BufferUnmap(staging);
        return outcome();
    }

    Status wait() override {
        return guarded([&] {
            if (has_unsent_writes_.exchange(false)) wgpu.QueueSubmit(queue_, 0, nullptr);
            wgpu.DevicePoll(device_, /*wait=*/1, nullptr);
        });
    }

private:
    static constexpr WGPUCallbackMode at_once = WGPUCallbackMode_AllowSpontaneous;

    // Of this thread's calls since the last.
    Status outcome() const {
        Status status = std::exchange(reported, {});
        if (is_lost_) return fail("the device was lost (a reset, a hang, lack of memory or a fault in its driver)");
        return status;
    }

    // After an error there is no call: wgpu-native would abort on what the failed one left.
    Status guarded(const std::function<void()>& call) {
        SKIFF_TRY(outcome());
        if (!survives(call)) is_lost_ = true;
        return outcome();
    }

    template <class Handle>
    Result<Owned> checked(Handle handle, void (*release)(Handle)) const {
        auto object = std::make_unique<Native<Handle>>(handle, release);
        SKIFF_TRY(outcome());
        return object;
    }

    Result<Owned> new_buffer(int64_t bytes, WGPUBufferUsage usage) const {
        const WGPUBufferDescriptor descriptor = {.usage = usage | WGPUBufferUsage_CopyDst,
                                                 .size = static_cast<uint64_t>(bytes)};
        return checked(wgpu.DeviceCreateBuffer(device_, &descriptor), wgpu.BufferRelease);
    }

    Status submit(const std::function<void(WGPUCommandEncoder)>& encode) {
        SKIFF_TRY(outcome());
        const Held<WGPUCommandEncoder> encoder(wgpu.DeviceCreateCommandEncoder(device_, nullptr),
                                               wgpu.CommandEncoderRelease);
        encode(encoder.get());
        const Held<WGPUCommandBuffer> commands(wgpu.CommandEncoderFinish(encoder.get(), nullptr),
                                               wgpu.CommandBufferRelease);
        return guarded([&] {
            has_unsent_writes_ = false;
            wgpu.QueueSubmit(queue_, 1, std::array{commands.get()}.data());
        });
    }

    WGPUDevice device_ = nullptr;
    WGPUQueue queue_ = nullptr;
    std::atomic<bool> is_lost_ = false, has_unsent_writes_ = false;
    std::mutex reading_;
    Owned staging_;
    int64_t staging_bytes_ = 0;
    std::atomic<int> map_status_ = 0;
};

}  // namespace

Result<std::unique_ptr<Gpu>> open_adapter(int index) {
    SKIFF_TRY(adapters());
    auto gpu = std::make_unique<NativeGpu>((*adapters())[index]);
    SKIFF_TRY(gpu->open(native_adapter(index)));
    return gpu;
}

}  // namespace skiff::webgpu
