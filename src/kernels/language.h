// The kernel language: memory, control flow and cooperation. docs/kernel-language.md is its manual.
#pragma once

#include "kernels/scalar.h"

namespace skiff::kl {

template <class S>
using Four = std::array<S, 4>;

// One element of some memory. It is read at the moment it is converted to a value.
template <class S>
class Ref {
public:
    Ref(int memory, int position) : memory_(memory), position_(position) {}
    Ref(const Ref&) = delete;

    S get() const {
        Recording& recording = Recording::current();
        const int result = recording.new_register(S::type);
        recording.append({Opcode::load, result, {position_}, {memory_}});
        return S::in_register(result);
    }
    operator S() const { return get(); }

    void operator=(S value) const {
        Recording::current().append({Opcode::store, -1, {position_, value.id()}, {memory_}});
    }
    void operator=(const Ref& other) const { *this = other.get(); }
    void operator+=(S value) const { *this = get() + value; }
    void operator*=(S value) const { *this = get() * value; }

private:
    int memory_, position_;
};

// A mutable variable of one invocation.
template <class S>
class Var : public Ref<S> {
public:
    explicit Var(S initial) : Ref<S>(Recording::current().declare({Space::local, S::type, 1}), U32(0).id()) {
        *this = initial;
    }
    using Ref<S>::operator=;
};

// A small array of one invocation. It stays in registers while every position is a constant.
template <class S>
class Array {
public:
    Array(int size, S initial) : memory_(Recording::current().declare({Space::local, S::type, size})) {
        for (int i = 0; i < size; i++) (*this)[i] = initial;
    }
    Ref<S> operator[](U32 position) const { return {memory_, position.id()}; }
    int memory() const { return memory_; }

private:
    int memory_;
};

// Memory of 32-bit words. Accesses to four of them start at a multiple of four.
template <class S, class Position>
class Words {
    static_assert(S::type != Type::boolean && S::type != Type::index);

public:
    Four<S> load4(Position position) const {
        Recording& recording = Recording::current();
        const auto next = [&] { return S::in_register(recording.new_register(S::type)); };
        const Four<S> words = {next(), next(), next(), next()};
        recording.append({Opcode::load4, words[0].id(), {position.id()}, {memory_}});
        return words;
    }
    int memory() const { return memory_; }

protected:
    Words(Space space, int size) : memory_(Recording::current().declare({space, S::type, size})) {}

private:
    int memory_;
};

template <class S, class Position>
class WritableWords : public Words<S, Position> {
public:
    Ref<S> operator[](Position position) const { return {this->memory(), position.id()}; }
    void store4(Position position, const Four<S>& words) const {
        const std::vector operands = {position.id(), words[0].id(), words[1].id(), words[2].id(), words[3].id()};
        Recording::current().append({Opcode::store4, -1, operands, {this->memory()}});
    }

protected:
    using Words<S, Position>::Words;
};

// Constructing an Input or an Output declares the kernel's next parameter. An Output overlaps no other.
template <class S>
class Input : public Words<S, Index> {
public:
    Input() : Words<S, Index>(Space::input, 0) {}
    S operator[](Index position) const { return Ref<S>(this->memory(), position.id()).get(); }
};

// A word that one invocation writes, no other may touch during the launch.
template <class S>
class Output : public WritableWords<S, Index> {
public:
    Output() : WritableWords<S, Index>(Space::output, 0) {}
    // Writes the low 16 bits, at a position counted in halves. The word's other half may belong to anyone.
    void store_half(Index position, U32 bits) const {
        Recording::current().append({Opcode::store_half, -1, {position.id(), bits.id()}, {this->memory()}});
    }
};

// Workgroup memory. It starts undefined, and a barrier must lie between a write and another invocation's access.
template <class S>
class Shared : public WritableWords<S, U32> {
public:
    explicit Shared(int size) : WritableWords<S, U32>(Space::workgroup, size) {}
};

// A word of a constant table, which is printed into the kernel. The words must outlive the program.
U32 table_entry(std::span<const uint32_t> words, U32 position);

void when(Bool condition, const std::function<void()>& body, const std::function<void()>& otherwise = {});
// for (i = begin; i < end; i += step) body(i)
void loop(U32 begin, U32 end, U32 step, const std::function<void(U32)>& body);

inline int workgroup_size() { return Recording::current().program().workgroup_size; }
inline int subgroup_size() { return Recording::current().program().target.subgroup_size; }
inline U32 invocation() { return U32::compute(Opcode::invocation); }  // within the workgroup
inline U32 workgroup_id(int axis) { return U32::compute(Opcode::workgroup_id, U32(axis)); }
inline U32 workgroup_count(int axis) { return U32::compute(Opcode::workgroup_count, U32(axis)); }

// The whole workgroup must reach it together. It orders workgroup memory only.
inline void barrier() { Recording::current().append({Opcode::barrier}); }

// The whole subgroup must reach these together.
inline F32 subgroup_sum(F32 x) { return F32::compute(Opcode::subgroup_sum, x); }
inline F32 subgroup_max(F32 x) { return F32::compute(Opcode::subgroup_max, x); }
inline F32 shuffle(F32 x, U32 lane) { return F32::compute(Opcode::shuffle, x, lane); }  // x as that lane has it

// Replaces each value by its sum or maximum over a team: `team_size` consecutive invocations, a power of two that may
// be above or below the subgroup's size. The whole workgroup must reach it together.
enum class Reduction { sum, max };
void team_reduce(Reduction reduction, int team_size, std::vector<F32>& values);
F32 team_reduce(Reduction reduction, int team_size, F32 value);

}  // namespace skiff::kl
