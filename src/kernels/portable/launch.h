// What the portable kernels share: binding a node's tensors, and covering them with workgroups.
#pragma once

#include "base/numeric.h"
#include "kernels/language.h"
#include "kernels/portable.h"

namespace skiff::portable {

using namespace kl;

struct Job {
    const Node& node;
    const Bounds& bounds;
    const GpuTraits& gpu;

    bool has(int slot) const { return static_cast<bool>(node.inputs[slot]); }
    const TensorType& input(int slot) const { return node.inputs[slot].type; }
    const TensorType& output() const { return node.outputs[0].type; }
    int64_t token_bound() const { return output().shape[0].bound(bounds); }
};

// Records one launch. Bounds should reach only finish(): each distinct program costs a compilation.
class Launch {
public:
    Launch(const Job& job, std::string name, int workgroup_size);

    template <class Buffer>
    Buffer bind(Argument argument) {
        arguments_.push_back(argument);
        return Buffer();
    }
    template <class S>
    Input<S> input(int slot) {
        return bind<Input<S>>({Argument::input, slot});
    }
    template <class S>
    std::optional<Input<S>> optional_input(int slot) {
        return job_.has(slot) ? std::optional(input<S>(slot)) : std::nullopt;
    }
    Output<F32> output() { return bind<Output<F32>>({Argument::output}); }

    // The size of an axis in this step. Call it outside branches and loops.
    U32 real_size(const Dim& dim);

    // Launches at least `workgroups`, numbered by workgroup_index(), for each of `layers` along z. What is too
    // large gets no program, and build_portable() makes an error of that.
    PortableLaunch finish(int64_t workgroups, int layers = 1);

    // The whole of a kernel with one invocation for each of `items` under every index of the axis `first`.
    PortableLaunch for_each(const Dim& first, int64_t items, const std::function<void(Index)>& body);

private:
    const Job& job_;
    Recording recording_;
    std::vector<Argument> arguments_;
    std::optional<Input<I32>> counts_;
};

U32 workgroup_index();

inline U32 ceil_div(U32 value, U32 divisor) { return (value + divisor - 1) / divisor; }
using skiff::ceil_div;

// A tensor seen as rows of its last axis has this many under each index of its first. With one axis it is one row.
inline int64_t rows_per_index(const TensorType& type) {
    return type.rank() == 1 ? 1 : type.inner_elements() / type.width();
}
inline Dim row_axis(const TensorType& type) { return type.rank() == 1 ? Dim(1) : type.shape[0]; }

}  // namespace skiff::portable
