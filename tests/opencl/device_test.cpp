// The back end on whichever driver comes first, which without a GPU is a software one such as PoCL.
#include "backends/opencl/loader.h"
#include "support/portable_backend.h"

namespace skiff::opencl {
namespace {

using namespace test;

class OpenCl : public testing::Test {
protected:
    void SetUp() override {
        setenv("SKIFF_CACHE", cache.path().c_str(), 1);
        setenv("POCL_WORK_GROUP_SPECIALIZATION", "0", 0);  // or it compiles each kernel twice
        register_builtin_backends();
        if (const auto device = open_device("opencl"); !device) GTEST_SKIP() << device.error().message;
        functions_ = cl;
    }
    void TearDown() override { cl = functions_.value_or(cl); }

    TemporaryFolder cache;

private:
    std::optional<Functions> functions_;
};

// The kernels are Vulkan's too, so these are chosen for the instructions that they print.
TEST_F(OpenCl, RunsEveryKindOfInstruction) {
    expect_all_pass("opencl", cases_named({"elementwise/every_function/", "matmul/tiny/q6_K/19x256/t1",
                                           "gather/matrix/iq2_xs/", "attention/chain/q4_0-q4_0/d64"}));
}

TEST_F(OpenCl, KeepsProgramsOnDisk) {
    expect_all_pass("opencl", cases_named({"elementwise/add/"}));
    cl.CreateProgramWithSource = [](auto...) -> cl_program { throw std::runtime_error("compiled again"); };
    expect_all_pass("opencl", cases_named({"elementwise/add/"}));
}

TEST_F(OpenCl, AKeptProgramThatTheDriverRefusesIsCompiledAgain) {
    expect_all_pass("opencl", cases_named({"elementwise/add/"}));
    cl.CreateProgramWithBinary = [](cl_context, cl_uint, const cl_device_id*, const size_t*, const unsigned char**,
                                    cl_int*, cl_int* result) -> cl_program {
        *result = CL_INVALID_BINARY;
        return nullptr;
    };
    expect_all_pass("opencl", cases_named({"elementwise/add/"}));
}

TEST_F(OpenCl, TransfersHappenInOrderAtAnyOffset) { expect_transfers_in_order("opencl"); }

TEST_F(OpenCl, LackOfMemoryIsAnError) {
    const auto device = must(open_device("opencl"));
    EXPECT_TRUE(fails_with(device->allocate(int64_t{1} << 50), "out of memory"));
    cl.CreateBuffer = [](cl_context, cl_mem_flags, size_t, void*, cl_int* result) -> cl_mem {
        *result = CL_MEM_OBJECT_ALLOCATION_FAILURE;
        return nullptr;
    };
    EXPECT_TRUE(fails_with(device->allocate(1 << 20), "ran out of memory while allocating 1.00 MiB"));
}

TEST_F(OpenCl, LossOfTheDeviceIsAnErrorThatStays) {
    const auto device = must(open_device("opencl"));
    const auto buffer = must(device->allocate(4));
    const auto stream = must(device->create_stream());
    const auto finish = std::exchange(cl.Finish, [](cl_command_queue) { return CL_INVALID_COMMAND_QUEUE; });
    EXPECT_TRUE(fails_with(stream->finish(), "the device was lost"));
    cl.Finish = finish;
    EXPECT_TRUE(fails_with(stream->fill({buffer.get()}, {}, 4), "the device was lost"));
    EXPECT_TRUE(fails_with(stream->finish(), "the device was lost"));
}

TEST_F(OpenCl, AKernelThatTheDriverRefusesIsNamed) {
    cl.BuildProgram = [](auto...) { return CL_BUILD_PROGRAM_FAILURE; };
    const checks::Outcome outcome = cases_named({"sum/1/"})[0].run(*must(open_device("opencl")));
    EXPECT_NE(outcome.note.find("compiler failed while compiling kernel sum"), std::string::npos) << outcome.note;
}

}  // namespace
}  // namespace skiff::opencl
