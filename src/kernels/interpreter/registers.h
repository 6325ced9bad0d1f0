#pragma once

#include <span>

#include "base/result.h"
#include "kernels/program.h"

namespace skiff::kl {

using Lanes = std::span<const uint32_t>;  // the invocations that are running, ascending

// A workgroup's values, each as one array over its invocations.
class Registers {
public:
    explicit Registers(const Program& program);

    uint32_t* words(int id) { return &words_[starts_[id]]; }  // of any type but index
    uint64_t* indices(int id) { return &indices_[starts_[id]]; }
    Type type(int id) const { return program_.registers[id].type; }

    // Runs an instruction that only computes. Idle invocations compute too, which is faster, but cannot fail.
    Status compute(const Instruction& instruction, Lanes running);

private:
    template <class T>
    auto* array(int id);
    template <class Result, class... Operands, class Function>
    void apply(const Instruction& instruction, Function function);
    template <class T>
    bool compare(const Instruction& instruction);
    template <class T>
    Status compute_integer(const Instruction& instruction, Lanes running);
    void compute_float(const Instruction& instruction);

    const Program& program_;
    std::vector<size_t> starts_;
    std::vector<uint32_t> words_;
    std::vector<uint64_t> indices_;
};

}  // namespace skiff::kl
