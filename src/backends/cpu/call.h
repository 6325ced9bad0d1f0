// How a step of a plan runs on the CPU.
#pragma once

#include <algorithm>
#include <functional>

#include "backends/cpu/memory.h"
#include "base/numeric.h"
#include "base/thread_pool.h"
#include "device/plan.h"

namespace skiff::cpu {

inline int64_t real_size(Dim dim, const Bindings& bindings) {
    if (!dim.is_symbol()) return dim.size;
    return reinterpret_cast<const int32_t*>(address(bindings.counts))[static_cast<int>(dim.symbol)];
}

// A step with the memory and the sizes of one launch.
class Call {
public:
    Call(const Step& step, const Bindings& bindings, ThreadPool& pool, Status& status)
        : step_(step), bindings_(bindings), pool_(pool), status_(status) {}

    // Only users' kernels can fail.
    void report(Status status) const { status_ = std::move(status); }
    int input_count() const { return static_cast<int>(step_.inputs.size()); }

    template <class Kind>
    const Kind& op() const {
        return *step_.node.as<Kind>();
    }
    const TensorType& input_type(int slot) const { return step_.node.inputs[slot].type; }
    const TensorType& output_type(int slot = 0) const { return step_.node.outputs[slot].type; }

    // Null for an absent input.
    template <class T = float>
    const T* input(int slot) const {
        return at<T>(step_.inputs[slot]);
    }
    template <class T = float>
    T* output(int slot = 0) const {
        return at<T>(step_.outputs[slot]);
    }
    template <class T = std::byte>
    T* scratch() const {
        return at<T>(step_.scratch);
    }

    bool is_shared(int slot) const {
        return static_cast<CpuBuffer*>(step_.inputs[slot].resolve(bindings_).buffer)->is_shared();
    }

    int64_t size(Dim dim) const { return real_size(dim, bindings_); }
    // Runs of the last axis.
    int64_t rows(const TensorType& type) const {
        return type.rank() == 1 ? 1 : size(type.shape[0]) * (type.inner_elements() / type.width());
    }

    ThreadPool& pool() const { return pool_; }

    // Calls body(row, thread) for light rows of `width` elements, in runs that are worth handing to another thread.
    template <class Body>
    void for_rows(int64_t count, int64_t width, const Body& body) const {
        constexpr int64_t run_elements = 8192;
        const int64_t run = ceil_div(run_elements, std::max<int64_t>(width, 1));
        pool_.for_each(ceil_div(count, run), [&](int64_t item, int thread) {
            for (int64_t row = item * run; row < std::min(count, (item + 1) * run); row++) body(row, thread);
        });
    }

private:
    template <class T>
    T* at(const Location& location) const {
        return reinterpret_cast<T*>(address(location.resolve(bindings_)));
    }

    const Step& step_;
    const Bindings& bindings_;
    ThreadPool& pool_;
    Status& status_;
};

// The body of every CPU Kernel.
using Task = std::function<void(const Call&)>;

inline Kernel make_kernel(std::string name, Task task, int64_t scratch_bytes = 0) {
    return {std::move(name), scratch_bytes, std::move(task)};
}

}  // namespace skiff::cpu
