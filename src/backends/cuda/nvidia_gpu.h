#pragma once

#include "backends/cuda/compiler.h"
#include "backends/cuda/gpu.h"
#include "device/registry.h"

namespace skiff::cuda {

class NvidiaGpu : public Gpu {
public:
    static Result<std::unique_ptr<NvidiaGpu>> open(int index, const DeviceOptions& options);

    const Target& target() const { return target_; }

private:
    explicit NvidiaGpu(int index) : Gpu(driver(), index) {}

    std::optional<std::string> find_compiled(const std::string& source) const override {
        return cuda::find_compiled(source, target_);
    }
    Result<std::string> compile(const std::string& source) const override { return compile_source(source, target_); }
    bool has_dependent_launch() const override { return target_.has_dependent_launch(); }

    Target target_ = {};
};

}  // namespace skiff::cuda
