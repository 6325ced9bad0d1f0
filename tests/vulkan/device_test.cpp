// The back end on whichever driver comes first, which without a GPU is a software one. Where the validation layers are
// installed, any complaint of theirs fails a test.
#include "backends/vulkan/gpu.h"
#include "base/shared_library.h"
#include "support/portable_backend.h"

namespace skiff::vulkan {
namespace {

using namespace test;

class Vulkan : public testing::Test {
protected:
    static bool has_layers() { return SharedLibrary::open({"libVkLayer_khronos_validation.so"}).ok(); }

    void SetUp() override {
        if (has_layers()) setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation", 0);
        setenv("VK_LAYER_ENABLES", "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT", 0);
        setenv("SKIFF_CACHE", cache.path().c_str(), 1);
        unsetenv("SKIFF_VULKAN_WITHOUT");
        register_builtin_backends();
        if (const auto device = open_device("vulkan"); !device) GTEST_SKIP() << device.error().message;
        functions_ = vk;
        testing::internal::CaptureStdout();  // where the layers write
    }

    void TearDown() override {
        if (!functions_) return;
        vk = *functions_;
        const std::string output = testing::internal::GetCapturedStdout();
        std::fputs(output.c_str(), stdout);
        EXPECT_EQ(output.find("Validation Error") != std::string::npos, expects_complaint);
    }

    TemporaryFolder cache;
    bool expects_complaint = false;

private:
    std::optional<Functions> functions_;
};

// A software driver's time goes into compiling, about half a second for each kernel.
TEST_F(Vulkan, RunsTheFirstCaseOfEachOp) { expect_all_pass("vulkan", first_case_of_each_op()); }

TEST_F(Vulkan, RunsTheKernelsOfGeneration) {
    expect_all_pass("vulkan",
                    cases_named({"matmul/rms_silu_gated/q4_K+q4_K/600+600x768/t1", "attention/chain/q4_0-q4_0/d64"}));
}

TEST_F(Vulkan, RunsWithNoOptionalFeature) {
    setenv("SKIFF_VULKAN_WITHOUT", "matrices,dot,f16,subgroups,sparse", 1);
    EXPECT_NE(must(open_device("vulkan"))->description().find("subgroups of 1;"), std::string::npos);
    expect_all_pass("vulkan", cases_named({"matmul/tiny/q6_K/19x256/t1", "gather/matrix/iq2_xxs/", "norm/rms/",
                                           "cache_write/q4_0"}));
    setenv("SKIFF_VULKAN_WITHOUT", "colour", 1);
    EXPECT_TRUE(fails_with(open_device("vulkan"), "has 'colour'"));
}

TEST_F(Vulkan, KeepsPipelinesOnDisk) {
    static PFN_vkCreatePipelineCache create;
    static size_t stored_bytes;
    create = std::exchange(vk.CreatePipelineCache, [](VkDevice device, const VkPipelineCacheCreateInfo* info,
                                                      const VkAllocationCallbacks* callbacks, VkPipelineCache* made) {
        stored_bytes = info->initialDataSize;
        return create(device, info, callbacks, made);
    });
    for (const bool is_known : {false, true}) {
        expect_all_pass("vulkan", cases_named({"sum/1/"}));
        EXPECT_EQ(stored_bytes > 0, is_known);
    }
}

TEST_F(Vulkan, TransfersHappenInOrderAtAnyOffset) { expect_transfers_in_order("vulkan"); }

TEST_F(Vulkan, LackOfMemoryIsAnErrorThatPasses) {
    const auto device = must(open_device("vulkan"));
    EXPECT_TRUE(fails_with(device->allocate(int64_t{1} << 50), "out of memory"));
    const PFN_vkAllocateMemory allocate =
        std::exchange(vk.AllocateMemory, [](auto...) { return VK_ERROR_OUT_OF_DEVICE_MEMORY; });
    EXPECT_TRUE(fails_with(device->allocate(1 << 20), "1.00 MiB more are needed"));
    vk.AllocateMemory = allocate;
    EXPECT_TRUE(device->allocate(1 << 20));
}

TEST_F(Vulkan, LossOfTheDeviceIsAnErrorThatStays) {
    const auto device = must(open_device("vulkan"));
    const auto buffer = must(device->allocate(4));
    const auto stream = must(device->create_stream());
    std::array<std::byte, 4> word = {};
    must(stream->read(word, {buffer.get()}));
    const PFN_vkQueueSubmit submit = std::exchange(vk.QueueSubmit, [](auto...) { return VK_ERROR_DEVICE_LOST; });
    EXPECT_TRUE(fails_with(stream->finish(), "the device was lost"));
    vk.QueueSubmit = submit;
    EXPECT_TRUE(fails_with(stream->write({buffer.get()}, word), "the device was lost"));
    EXPECT_TRUE(fails_with(stream->finish(), "the device was lost"));
}

TEST_F(Vulkan, AKernelThatTheDriverRefusesIsNamed) {
    vk.CreateComputePipelines = [](auto...) { return VK_ERROR_OUT_OF_HOST_MEMORY; };
    const checks::Outcome outcome = cases_named({"sum/1/"})[0].run(*must(open_device("vulkan")));
    EXPECT_NE(outcome.note.find("ran out of memory while compiling kernel sum"), std::string::npos) << outcome.note;
}

TEST_F(Vulkan, TheLayersAreWatching) {
    if (!has_layers()) GTEST_SKIP() << "the validation layers are not installed";
    VkPhysicalDevice physical = physical_devices()->at(0);
    const auto gpu = must(Gpu::open(physical, must(capabilities_of(physical))));
    static_cast<void>(gpu->create(vk.CreateFence, vk.DestroyFence, {VK_STRUCTURE_TYPE_EVENT_CREATE_INFO}, "erring"));
    expects_complaint = true;
}

}  // namespace
}  // namespace skiff::vulkan
