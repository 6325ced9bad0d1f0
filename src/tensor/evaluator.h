// Computes tensors on one device. All that they depend on becomes one graph, whose plan serves again whenever the same
// ops meet the same types.
#pragma once

#include <list>

#include "device/registry.h"
#include "tensor/tensor.h"

namespace skiff::tensor {

// Any number of threads may use it, and take turns.
class Evaluator {
public:
    static Result<std::unique_ptr<Evaluator>> open(std::string_view device, const DeviceOptions& options);
    ~Evaluator();

    std::string description() const { return open_->device->description(); }

    // The same values, held by the device and without a history. Tensors that need no computing stay as they are.
    Result<std::vector<Tensor>> evaluate(std::span<const Tensor> tensors);

private:
    struct Program;

    Evaluator() = default;
    Result<std::shared_ptr<Program>> program_for(std::span<const Tensor::Origin* const> origins,
                                                 std::span<const Tensor> results);
    Result<std::vector<Tensor>> run(const Program& program, std::vector<std::shared_ptr<Buffer>> buffers,
                                    std::span<const Tensor> results);

    std::shared_ptr<OpenDevice> open_;
    std::shared_ptr<Buffer> counts_, workspace_;
    int64_t workspace_bytes_ = -1;
    std::list<std::shared_ptr<Program>> programs_;  // the latest first
};

}  // namespace skiff::tensor
