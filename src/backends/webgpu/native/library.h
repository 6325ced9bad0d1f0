// wgpu-native, opened at run time, and what its adapters offer.
#pragma once

#include <wgpu.h>

#include "backends/webgpu/gpu.h"

namespace skiff::webgpu {

// clang-format off
#define SKIFF_WGPU_FUNCTIONS(X) \
    X(AdapterGetInfo) X(AdapterGetLimits) X(AdapterHasFeature) X(AdapterInfoFreeMembers) X(AdapterRequestDevice) \
    X(BindGroupLayoutRelease) X(BindGroupRelease) X(BufferGetConstMappedRange) X(BufferMapAsync) X(BufferRelease) \
    X(BufferUnmap) X(CommandBufferRelease) X(CommandEncoderBeginComputePass) X(CommandEncoderCopyBufferToBuffer) \
    X(CommandEncoderFinish) X(CommandEncoderRelease) X(ComputePassEncoderDispatchWorkgroups) X(ComputePassEncoderEnd) \
    X(ComputePassEncoderRelease) X(ComputePassEncoderSetBindGroup) X(ComputePassEncoderSetPipeline) \
    X(ComputePipelineRelease) X(CreateInstance) X(DeviceCreateBindGroup) X(DeviceCreateBindGroupLayout) \
    X(DeviceCreateBuffer) X(DeviceCreateCommandEncoder) X(DeviceCreateComputePipeline) X(DeviceCreatePipelineLayout) \
    X(DeviceCreateShaderModule) X(DeviceGetQueue) X(DevicePoll) X(DeviceRelease) X(GetVersion) \
    X(InstanceEnumerateAdapters) X(PipelineLayoutRelease) X(QueueRelease) X(QueueSubmit) X(QueueWriteBuffer) \
    X(ShaderModuleRelease)
// clang-format on

struct Functions {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SKIFF_DECLARE(name) decltype(&wgpu##name) name;
    SKIFF_WGPU_FUNCTIONS(SKIFF_DECLARE)
#undef SKIFF_DECLARE
};

// Filled by the first successful adapters().
extern Functions wgpu;

// By its place in adapters(). It lasts as long as the process, as the drivers do.
WGPUAdapter native_adapter(int index);

inline const auto subgroup_feature = static_cast<WGPUFeatureName>(WGPUNativeFeature_Subgroup);

// On one line.
std::string text_of(WGPUStringView view);

}  // namespace skiff::webgpu
