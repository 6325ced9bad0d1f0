// What the host layers of the back ends that run only the portable kernels share.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "device/matrix_copier.h"
#include "device/registry.h"
#include "kernels/strips.h"

namespace skiff {

using KernelOf = std::function<Result<PortableKernel>(const Step&)>;

class PortableDevice : public Device, public Tunable, public MatrixCopier {
public:
    explicit PortableDevice(const GpuTraits& traits) : traits_(traits) {}

    Layout layout_for(const TensorType& type, Use use) const override { return portable_layout(type, use, traits_); }
    int64_t bytes_for(const TensorType& type, const Bounds& bounds) const override {
        return portable_bytes(type, bounds);
    }
    std::optional<Kernel> select(const Node& node, const Bounds& bounds) const override;
    Result<std::unique_ptr<Plan>> instantiate(Schedule schedule) override;
    void set_tuning(const Tuning& tuning) override { traits_.tuning = tuning; }

protected:
    const GpuTraits& traits() const { return traits_; }
    virtual Result<std::unique_ptr<Plan>> compile(Schedule schedule, const KernelOf& kernel_of) = 0;
    // For measure_read_bandwidth().
    Result<double> time_reading(int64_t largest_allocation, bool is_software);

private:
    GpuTraits traits_;
};

GpuTraits with_options(GpuTraits traits, const DeviceOptions& options);

// Starting an API loads every installed driver, which is slow. This is false only if none of them would find a GPU.
bool may_have_gpu();

Status check_fit(const kl::Program& program, std::string_view device, int64_t workgroup_memory_bytes,
                 int64_t largest_workgroup);

// Visits each step's launches in order, and different steps on different threads.
Status for_each_launch(const Schedule& schedule, const KernelOf& kernel_of,
                       const std::function<Status(size_t step, PortableLaunch)>& visit);

// Owns a driver's programs, each under a key. Any thread may call it, and different keys compile at once.
template <class Pointer>
class CompiledOnce {
public:
    Result<typename Pointer::pointer> find(const std::string& key, const std::function<Result<Pointer>()>& compile) {
        std::unique_lock lock(mutex_);
        Entry& entry = entries_[key];
        lock.unlock();
        const std::lock_guard compiling(entry.compiling);
        if (!entry.program) {
            SKIFF_ASSIGN(entry.program, compile());
        }
        return entry.program.get();
    }

private:
    struct Entry {
        std::mutex compiling;
        Pointer program;
    };
    std::mutex mutex_;
    std::map<std::string, Entry> entries_;
};

// The features that an environment variable lists, between commas and in either case. Fails for one not in `known`.
Result<std::set<std::string>> unwanted_features(const char* variable, std::initializer_list<std::string_view> known);

}  // namespace skiff
