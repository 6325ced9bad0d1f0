#pragma once

#include <functional>
#include <map>

#include "kernels/program.h"

namespace skiff::kl {

// While one exists, this thread's operations on the types of language.h are recorded into its program.
class Recording {
public:
    Recording(std::string name, int workgroup_size, Target target);
    explicit Recording(Program program);  // goes on with it; all its registers count as visible
    Recording(const Recording&) = delete;
    Recording& operator=(const Recording&) = delete;
    ~Recording();

    // Whether a literal, such as the size of a huge tensor, did not fit its type. Then it must not be finished.
    bool has_overflowed() const { return has_overflowed_; }
    Program finish();

    // The rest is for the language itself.
    static Recording& current();
    const Program& program() const { return program_; }
    int constant(Type type, uint64_t bits);
    void note_overflow() { has_overflowed_ = true; }
    int declare(Memory memory);
    int new_register(Type type);
    int compute(Opcode opcode, Type type, std::initializer_list<int> operands);
    void append(Instruction instruction);
    std::vector<Instruction> record_block(const std::function<void()>& body);

private:
    Program program_;
    std::vector<Instruction>* block_ = &program_.body;
    std::vector<bool> visible_;  // for each register
    std::map<std::pair<Type, uint64_t>, int> constants_;
    bool has_overflowed_ = false;
};

}  // namespace skiff::kl
