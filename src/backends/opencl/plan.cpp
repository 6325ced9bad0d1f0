#include "backends/opencl/plan.h"

#include "base/log.h"
#include "base/strings.h"

namespace skiff::opencl {

Result<cl_program> Programs::find(const kl::Program& program) {
    SKIFF_TRY(check_fit(program, capabilities_.name, capabilities_.traits.workgroup_memory_bytes,
                        capabilities_.largest_workgroup));
    const std::string source = print_opencl(program, capabilities_.features);
    return compiled_.find(fingerprint(source), [&] { return compile(program.name, source); });
}

Result<Owned<cl_program>> Programs::build(Result<Owned<cl_program>> program, const std::string& doing) const {
    SKIFF_TRY(program);
    const char* options = capabilities_.build_options.c_str();
    const Status built =
        check(cl.BuildProgram(program->get(), 1, &capabilities_.device, options, nullptr, nullptr), doing);
    if (built) return program;
    const std::string log = text_of(cl.GetProgramBuildInfo, program->get(), capabilities_.device, CL_PROGRAM_BUILD_LOG);
    return fail("{}{}{}", built.error().message, log.empty() ? "" : ": ", printable(log, 600));
}

Result<Owned<cl_program>> Programs::compile(const std::string& name, const std::string& source) const {
    const std::string doing = "compiling kernel " + name;
    const std::string key =
        fmt::format("{} {} {} {}", capabilities_.name, capabilities_.driver, capabilities_.build_options, source);
    // A binary that the driver no longer takes is only a miss.
    if (const std::optional<std::string> stored = disk_.find(key)) {
        const size_t size = stored->size();
        const auto* binary = reinterpret_cast<const unsigned char*>(stored->data());
        if (auto program = build(create(doing, cl.ReleaseProgram, cl.CreateProgramWithBinary, context_, 1,
                                        &capabilities_.device, &size, &binary, nullptr),
                                 doing))
            return program;
    }
    log_message(LogLevel::debug, "{}", doing);
    const char* text = source.c_str();
    SKIFF_ASSIGN(
        Owned<cl_program> program,
        build(create(doing, cl.ReleaseProgram, cl.CreateProgramWithSource, context_, 1, &text, nullptr), doing));
    size_t size = 0;
    cl.GetProgramInfo(program.get(), CL_PROGRAM_BINARY_SIZES, sizeof size, &size, nullptr);
    std::string binary(size, '\0');
    std::array places = {binary.data()};
    if (size > 0 &&
        cl.GetProgramInfo(program.get(), CL_PROGRAM_BINARIES, sizeof places, &places, nullptr) == CL_SUCCESS)
        disk_.store(key, binary);
    return program;
}

Result<std::unique_ptr<Plan>> QueuedPlan::create(Programs& programs, Schedule schedule, const KernelOf& kernel_of) {
    std::unique_ptr<QueuedPlan> plan(new QueuedPlan(std::move(schedule)));
    SKIFF_TRY(for_each_launch(plan->schedule(), kernel_of, [&](size_t step, PortableLaunch launch) -> Status {
        SKIFF_ASSIGN(cl_program program, programs.find(*launch.program));
        const std::string doing = "starting kernel " + launch.program->name;
        SKIFF_ASSIGN(auto kernel, opencl::create(doing, cl.ReleaseKernel, cl.CreateKernel, program, opencl_entry));
        const auto size = static_cast<size_t>(launch.program->workgroup_size);
        const auto [x, y, z] = launch.workgroups;
        plan->dispatches_[step].push_back(
            {std::move(kernel), doing, {x * size, y, z}, {size, 1, 1}, std::move(launch.arguments)});
        return {};
    }));
    return plan;
}

Status QueuedPlan::bind(const Bindings& bindings) {
    bound_.reset();
    for (size_t step = 0; step < dispatches_.size(); step++) {
        for (const Dispatch& dispatch : dispatches_[step]) {
            cl_uint index = 0;
            for (const Argument& argument : dispatch.arguments) {
                const BufferRef place = locate(argument, schedule().steps[step], schedule().bounds, bindings).place;
                const std::array memory = {memory_of(place)};
                const cl_ulong offset = place.offset;
                SKIFF_TRY(
                    check(cl.SetKernelArg(dispatch.kernel.get(), index++, sizeof memory, &memory), dispatch.doing));
                SKIFF_TRY(
                    check(cl.SetKernelArg(dispatch.kernel.get(), index++, sizeof offset, &offset), dispatch.doing));
            }
        }
    }
    bound_ = bindings;
    return {};
}

Status QueuedPlan::enqueue(cl_command_queue queue, const Bindings& bindings, Events* events) {
    if (bound_ != bindings) SKIFF_TRY(bind(bindings));
    for (const std::vector<Dispatch>& step : dispatches_) {
        if (events) events->emplace_back();
        for (const Dispatch& dispatch : step) {
            cl_event event = nullptr;
            SKIFF_TRY(
                check(cl.EnqueueNDRangeKernel(queue, dispatch.kernel.get(), 3, nullptr, dispatch.invocations.data(),
                                              dispatch.workgroup.data(), 0, nullptr, events ? &event : nullptr),
                      dispatch.doing));
            if (events) events->back().emplace_back(event, cl.ReleaseEvent);
        }
    }
    return check(cl.Flush(queue), "starting kernels");
}

}  // namespace skiff::opencl
