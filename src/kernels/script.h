// The kernel language as text, in which users write ops of their own. docs/custom-ops.md is its manual.
#pragma once

#include "graph/ops.h"
#include "kernels/language.h"

namespace skiff::kl {

// It is recorded anew for each device, since what team_reduce() becomes depends on that.
class Script : public op::Custom::Kernel {
public:
    struct Tensor {
        bool is_integer;
        std::vector<int64_t> sizes;
    };
    struct Definition {
        std::string source;
        std::vector<Tensor> tensors;  // the inputs, and then the result
        int64_t groups, group_size;
    };

    // Fails with the line of the first mistake.
    static Result<std::shared_ptr<const Script>> compile(Definition definition);

    const Definition& definition() const { return definition_; }
    // Declares the tensors as the next parameters. `group` may lie past the last.
    Status record(U32 group) const;
    Status run(std::span<const std::span<std::byte>> tensors) const override;

private:
    Definition definition_;
    Program on_host_;
};

}  // namespace skiff::kl
