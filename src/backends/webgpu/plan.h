#pragma once

#include "backends/webgpu/bindings.h"
#include "backends/webgpu/pipelines.h"

namespace skiff::webgpu {

// A pipeline and a bind group for each launch. WebGPU cannot replay commands, so those are encoded each time.
class BoundPlan : public Plan {
public:
    static Result<std::unique_ptr<Plan>> create(Heap& heap, Pipelines& pipelines, Schedule schedule,
                                                const KernelOf& kernel_of);

    // It compiles at the first call, and later does nothing unless the bindings or a buffer's pieces have changed.
    Status bind(const Bindings& bindings);
    // Those of the steps from `first` to before `end`, once bound.
    std::span<const Dispatch> dispatches(size_t first, size_t end) const;

private:
    struct Launch {
        size_t step;
        const Pipelines::Kept* kept;
        std::array<uint32_t, 3> workgroups;
        std::vector<Argument> arguments;
        Assignment assignment;
        Object* pipeline = nullptr;  // for the assignment's layout
        Owned bind_group;
    };

    BoundPlan(Heap& heap, Pipelines& pipelines, Schedule schedule)
        : Plan(std::move(schedule)), heap_(heap), pipelines_(pipelines) {}

    Status assign(Launch& launch, const Bindings& bindings) const;
    Status compile_missing();
    Status upload_offsets();

    Heap& heap_;
    Pipelines& pipelines_;
    std::vector<Launch> launches_;
    std::vector<Dispatch> dispatches_;  // by launch
    Owned offsets_;
    std::optional<Bindings> bound_;
    int64_t bound_changes_ = 0;
};

}  // namespace skiff::webgpu
