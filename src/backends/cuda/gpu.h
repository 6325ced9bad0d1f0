#pragma once

#include <map>
#include <span>
#include <string>

#include "backends/cuda/driver.h"
#include "backends/cuda/launch.h"

namespace skiff::cuda {

// One GPU's context, and the kernels loaded into it.
class Gpu {
public:
    static Result<std::unique_ptr<Gpu>> open(int index, bool reference_attention, bool reference_kernels);
    Gpu(const Gpu&) = delete;
    Gpu& operator=(const Gpu&) = delete;
    ~Gpu();

    // Makes it the calling thread's GPU. Everything that calls the driver starts with this.
    const Driver& enter() const;

    int index() const { return index_; }
    const std::string& name() const { return name_; }
    const Target& target() const { return target_; }
    int attribute(Attribute which) const;
    int64_t free_memory() const;

    // One function for each launch. Those that are neither loaded nor on disk are compiled side by side.
    Result<std::vector<Handle>> functions(std::span<const Launch> launches);

    // `values` has one entry for each of the kernel's parameters.
    Status start(Handle function, const Launch& launch, std::vector<uint64_t> values, Handle stream, bool early) const;

private:
    Gpu() = default;
    Status load(const Launch& launch, const std::string& cubin);

    struct Loaded {
        Owned module;
        Handle function;
    };

    int index_ = 0;
    Handle context_ = nullptr;
    std::string name_;
    Target target_ = {};
    std::map<std::string, Loaded> loaded_;  // by source
};

}  // namespace skiff::cuda
