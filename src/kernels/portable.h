// The kernels that every GPU back end can run, on plain layouts and that of strips.h.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/plan.h"
#include "device/tuning.h"

namespace skiff {

namespace kl {
struct Program;
}

// Where one buffer parameter of a launch points.
struct Argument {
    enum Source { input, output, scratch, counts } source;
    int index = 0;       // the node's input slot or output
    int64_t offset = 0;  // bytes
};

// The memory that an argument stands for, to the end of its tensor.
struct Extent {
    BufferRef place;
    int64_t bytes;
};
Extent locate(const Argument& argument, const Step& step, const Bounds& bounds, const Bindings& bindings);

// The most workgroups along an axis: CUDA's for y and z, and that of other APIs for x too.
constexpr int64_t max_grid_side = 65535;

struct PortableLaunch {
    std::shared_ptr<const kl::Program> program;
    std::array<uint32_t, 3> workgroups;
    std::vector<Argument> arguments;  // one for each of the program's buffers
};

struct PortableKernel {
    int64_t scratch_bytes = 0;
    std::vector<PortableLaunch> launches;  // each sees the results of those before it
};

struct GpuTraits {
    int subgroup_size;
    int compute_units;
    int64_t workgroup_memory_bytes;
    bool reference_attention = false;
    bool matrix_tiles = true;    // whether it has matrix units that the printer can reach
    bool plain_weights = false;  // rules out the layout of strips.h, and integer products
    bool deterministic = false;  // with reference_attention, rules out what is chosen by the size of a step
    int row_dot_lanes = 0;       // the size of the subgroups that have row_dots.h, if any do
    Tuning tuning;
};

// Whether build_portable() has a kernel for the node. It traces nothing, and so is cheap.
bool has_portable(const Node& node);
// The scratch_bytes of that kernel, as cheaply.
int64_t portable_scratch_bytes(const Node& node, const Bounds& bounds, const GpuTraits& gpu);
// Fails for tensors that one launch cannot cover.
Result<PortableKernel> build_portable(const Node& node, const Bounds& bounds, const GpuTraits& gpu);

// For measuring bandwidth: reads an input of whole mebibytes, and writes its output only if the words differ.
PortableKernel build_read_test(int64_t bytes, const GpuTraits& gpu);

}  // namespace skiff
