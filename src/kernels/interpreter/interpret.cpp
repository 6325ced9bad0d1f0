// A workgroup's invocations step through the tree together, so a barrier has nothing to wait for. What lockstep
// would hide, CheckedMemory finds.
#include "kernels/interpret.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "formats/half.h"
#include "kernels/interpreter/checked_memory.h"
#include "kernels/interpreter/registers.h"

namespace skiff::kl {
namespace {

class Machine {
public:
    Machine(const Program& program, std::array<uint32_t, 3> workgroups, std::span<const std::span<std::byte>> buffers)
        : program_(program),
          size_(program.workgroup_size),
          width_(program.target.subgroup_size),
          workgroups_(workgroups),
          registers_(program),
          everyone_(size_),
          words_(program.memories.size()),
          tiles_(program.memories.size()),
          checked_(program.memories.size()) {
        std::iota(everyone_.begin(), everyone_.end(), 0);
        size_t next_buffer = 0;
        for (size_t id = 0; id < program.memories.size(); id++) {
            const Memory& memory = program.memories[id];
            if (memory.is_buffer()) {
                checked_[id] = {fmt::format("buffer {}", next_buffer), memory.space, buffers[next_buffer]};
                next_buffer++;
            } else if (memory.space == Space::workgroup) {
                words_[id].resize(memory.size);
                checked_[id] = {fmt::format("workgroup array {}", shared_.size()), memory.space,
                                std::as_writable_bytes(std::span(words_[id]))};
                shared_.push_back(&checked_[id]);
            } else if (memory.space == Space::table) {
                words_[id].assign(memory.words.begin(), memory.words.end());
                checked_[id] = {"a table", Space::input, std::as_writable_bytes(std::span(words_[id]))};
            } else if (memory.space == Space::local) {
                words_[id].resize(memory.size * size_ * (memory.type == Type::index ? 2 : 1));
            } else {
                tiles_[id].resize(tile_elements * size_ / width_);
            }
        }
    }

    Status run_workgroup(std::array<uint32_t, 3> id) {
        id_ = id;
        for (CheckedMemory* memory : shared_) memory->start_workgroup();
        SKIFF_TRY(run(program_.body, everyone_));
        first_actor_ += size_ + size_ / width_;
        return {};
    }

private:
    Status run(const std::vector<Instruction>& block, Lanes running) {
        if (running.empty()) return {};
        for (const Instruction& instruction : block) SKIFF_TRY(step(instruction, running));
        return {};
    }

    Status step(const Instruction& instruction, Lanes running) {
        switch (instruction.opcode) {
            case Opcode::invocation: std::ranges::copy(everyone_, registers_.words(instruction.result)); return {};
            case Opcode::workgroup_id:
            case Opcode::workgroup_count: {
                const auto& axes = instruction.opcode == Opcode::workgroup_id ? id_ : workgroups_;
                std::fill_n(registers_.words(instruction.result), size_, axes[*operand(instruction, 0)]);
                return {};
            }
            case Opcode::load:
            case Opcode::store:
                if (program_.memories[instruction.memories[0]].space == Space::local)
                    return local(instruction, running);
                return instruction.opcode == Opcode::load ? load<1>(instruction, running) : store(instruction, running);
            case Opcode::load4: return load<4>(instruction, running);
            case Opcode::store4:
            case Opcode::store_half: return store(instruction, running);
            case Opcode::barrier:
                if (running.size() != size_)
                    return fail("only {} of {} invocations reach a barrier", running.size(), size_);
                for (CheckedMemory* memory : shared_) memory->pass_barrier();
                return {};
            case Opcode::subgroup_sum:
            case Opcode::subgroup_max:
            case Opcode::shuffle:
            case Opcode::tile_clear:
            case Opcode::tile_load:
            case Opcode::tile_multiply_add:
            case Opcode::tile_scale_rows:
            case Opcode::row_dots:
            case Opcode::tile_store: return each_subgroup(instruction, running);
            case Opcode::branch: return branch(instruction, running);
            case Opcode::loop: return loop(instruction, running);
            default: return registers_.compute(instruction, running);
        }
    }

    const uint32_t* operand(const Instruction& instruction, int slot) {
        return registers_.words(instruction.operands[slot]);
    }

    Status branch(const Instruction& instruction, Lanes running) {
        const uint32_t* condition = operand(instruction, 0);
        std::vector<uint32_t> lanes(running.size());
        const auto taking = std::ranges::count_if(running, [&](uint32_t lane) { return condition[lane]; });
        std::ranges::partition_copy(running, lanes.begin(), lanes.begin() + taking,
                                    [&](uint32_t lane) { return condition[lane]; });
        SKIFF_TRY(run(instruction.body, Lanes(lanes).first(taking)));
        return run(instruction.otherwise, Lanes(lanes).subspan(taking));
    }

    Status loop(const Instruction& instruction, Lanes running) {
        uint32_t* counter = registers_.words(instruction.result);
        const uint32_t *end = operand(instruction, 1), *increment = operand(instruction, 2);
        std::copy_n(operand(instruction, 0), size_, counter);
        std::vector<uint32_t> lanes(running.begin(), running.end());
        while (true) {
            std::erase_if(lanes, [&](uint32_t lane) { return counter[lane] >= end[lane]; });
            if (lanes.empty()) return {};
            SKIFF_TRY(run(instruction.body, lanes));
            for (const uint32_t lane : lanes) {
                if (counter[lane] + increment[lane] <= counter[lane]) return fail("a loop's counter stalls or wraps");
                counter[lane] += increment[lane];
            }
        }
    }

    Status local(const Instruction& instruction, Lanes running) {
        const bool loads = instruction.opcode == Opcode::load;
        const int value = loads ? instruction.result : instruction.operands[1];
        if (registers_.type(value) == Type::index) return move_local(instruction, running, registers_.indices(value));
        return move_local(instruction, running, registers_.words(value));
    }

    template <class T>
    Status move_local(const Instruction& instruction, Lanes running, T* values) {
        const uint32_t* position = operand(instruction, 0);
        const uint32_t size = program_.memories[instruction.memories[0]].size;
        auto* array = reinterpret_cast<std::byte*>(words_[instruction.memories[0]].data());
        const auto move = [&](uint32_t first_lane, size_t lanes) {
            if (position[first_lane] >= size) return false;
            std::byte* place = array + (position[first_lane] * size_ + first_lane) * sizeof(T);
            if (instruction.opcode == Opcode::load) {
                std::memcpy(values + first_lane, place, lanes * sizeof(T));
            } else {
                std::memcpy(place, values + first_lane, lanes * sizeof(T));
            }
            return true;
        };
        const bool all_at_once = program_.registers[instruction.operands[0]].constant &&
                                 (instruction.opcode == Opcode::load || running.size() == size_);
        if (all_at_once ? move(0, size_) : std::ranges::all_of(running, [&](uint32_t lane) { return move(lane, 1); }))
            return {};
        return fail("an access out of bounds of a private array of {}", size);
    }

    // Calls access(lane, position) for each lane, until one is refused.
    template <class Access>
    Status each_access(const Instruction& instruction, Lanes running, const Access& access) {
        const auto each = [&](const auto* positions) -> Status {
            for (const uint32_t lane : running)
                if (!access(lane, positions[lane]))
                    return checked_[instruction.memories[0]].fault().within(fmt::format("invocation {}", lane));
            return {};
        };
        const int position = instruction.operands[0];
        return registers_.type(position) == Type::index ? each(registers_.indices(position))
                                                        : each(registers_.words(position));
    }

    template <int count>
    Status load(const Instruction& instruction, Lanes running) {
        CheckedMemory& memory = checked_[instruction.memories[0]];
        std::array<uint32_t*, count> results;
        for (int i = 0; i < count; i++) results[i] = registers_.words(instruction.result + i);
        return each_access(instruction, running, [&](uint32_t lane, uint64_t position) {
            std::array<uint32_t, count> words;
            if (!memory.read(first_actor_ + lane, position, count, words.data())) return false;
            for (int i = 0; i < count; i++) results[i][lane] = words[i];
            return true;
        });
    }

    Status store(const Instruction& instruction, Lanes running) {
        CheckedMemory& memory = checked_[instruction.memories[0]];
        const int count = static_cast<int>(instruction.operands.size()) - 1;
        return each_access(instruction, running, [&](uint32_t lane, uint64_t position) {
            std::array<uint32_t, 4> words = {};
            for (int i = 0; i < count; i++) words[i] = operand(instruction, 1 + i)[lane];
            if (instruction.opcode == Opcode::store_half)
                return memory.write_half(first_actor_ + lane, position, words[0]);
            return memory.write(first_actor_ + lane, position, count, words.data());
        });
    }

    Status each_subgroup(const Instruction& instruction, Lanes running) {
        for (size_t at = 0; at < running.size(); at += width_) {
            const uint32_t first = running[at];
            if (first % width_ != 0 || at + width_ > running.size() || running[at + width_ - 1] != first + width_ - 1)
                return fail("only part of subgroup {} reaches a subgroup call", first / width_);
            SKIFF_TRY(instruction.opcode == Opcode::row_dots ? row_dots(instruction, first)
                      : instruction.memories[0] < 0          ? exchange(instruction, first)
                                                             : tile(instruction, first));
        }
        return {};
    }

    Status exchange(const Instruction& instruction, uint32_t first) {
        const uint32_t* values = operand(instruction, 0) + first;
        uint32_t* results = registers_.words(instruction.result) + first;
        if (instruction.opcode == Opcode::shuffle) {
            const uint32_t* sources = operand(instruction, 1) + first;
            for (uint32_t lane = 0; lane < width_; lane++) {
                if (sources[lane] >= width_) return fail("a shuffle from lane {} of {}", sources[lane], width_);
                results[lane] = values[sources[lane]];
            }
            return {};
        }
        float total = std::bit_cast<float>(values[0]);
        for (uint32_t lane = 1; lane < width_; lane++) {
            const float value = std::bit_cast<float>(values[lane]);
            total = instruction.opcode == Opcode::subgroup_sum ? total + value : std::fmax(total, value);
        }
        std::fill_n(results, width_, std::bit_cast<uint32_t>(total));
        return {};
    }

    // Words hold four signed bytes or two f16, by the type of the sum.
    static uint32_t add_dot(Type type, uint32_t sum, uint32_t a, uint32_t b) {
        if (type == Type::i32) {
            for (int shift = 0; shift < 32; shift += 8)
                sum += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
            return sum;
        }
        const float products =
            f16_to_float(a & 0xffff) * f16_to_float(b & 0xffff) + f16_to_float(a >> 16) * f16_to_float(b >> 16);
        return std::bit_cast<uint32_t>(std::bit_cast<float>(sum) + products);
    }

    Status row_dots(const Instruction& instruction, uint32_t first) {
        const uint32_t* positions = operand(instruction, 0) + first;
        if (std::count(positions, positions + width_, positions[0]) != width_)
            return fail("the invocations of subgroup {} disagree on the rows' position", first / width_);
        const auto [sums, rows, own] = instruction.memories;
        const CheckedMemory::Actor subgroup = first_actor_ + size_ + first / width_;
        for (uint32_t row = 0; row < row_dot_rows; row++) {
            for (uint32_t i = 0; i < row_dot_words; i++) {
                uint32_t word = 0;
                if (!checked_[rows].read(subgroup, positions[0] + row * *operand(instruction, 1) + i, 1, &word))
                    return checked_[rows].fault();
                for (uint32_t lane = first; lane < first + width_; lane++) {
                    uint32_t& sum = words_[sums][row * size_ + lane];
                    sum = add_dot(program_.memories[sums].type, sum, word, words_[own][i * size_ + lane]);
                }
            }
        }
        return {};
    }

    Status tile(const Instruction& instruction, uint32_t first) {
        const auto own = [&](int slot) { return &tiles_[instruction.memories[slot]][first / width_ * tile_elements]; };
        float* elements = own(0);
        if (instruction.opcode == Opcode::tile_clear) {
            std::fill_n(elements, tile_elements, 0.0f);
        } else if (instruction.opcode == Opcode::tile_multiply_add) {
            const float *left = own(1), *right = own(2);
            for (int i = 0; i < tile_elements; i++) {
                const float* row = left + i / tile_size * tile_size;
                elements[i] += std::inner_product(row, row + tile_size, right + i % tile_size * tile_size, 0.0f);
            }
        } else {
            return move_tile(instruction, first, elements);
        }
        return {};
    }

    Status move_tile(const Instruction& instruction, uint32_t first, float* elements) {
        const uint32_t* positions = operand(instruction, 0) + first;
        if (std::count(positions, positions + width_, positions[0]) != width_)
            return fail("the invocations of subgroup {} disagree on a tile's position", first / width_);
        CheckedMemory& memory = checked_[instruction.memories[1]];
        const CheckedMemory::Actor subgroup = first_actor_ + size_ + first / width_;
        if (instruction.opcode == Opcode::tile_scale_rows) {
            std::array<uint32_t, tile_size> factors;
            for (int row = 0; row < tile_size; row += 4)
                if (!memory.read(subgroup, positions[0] + row, 4, &factors[row])) return memory.fault();
            for (int i = 0; i < tile_elements; i++) elements[i] *= std::bit_cast<float>(factors[i / tile_size]);
            return {};
        }
        const uint32_t stride = *operand(instruction, 1);
        const int per_word = instruction.opcode == Opcode::tile_load ? 2 : 1;
        for (int i = 0; i < tile_elements; i += 4 * per_word) {
            const uint64_t position = positions[0] + i / tile_size * stride + i % tile_size / per_word;
            std::array<uint32_t, 4> words;
            if (instruction.opcode == Opcode::tile_load) {
                if (!memory.read(subgroup, position, 4, words.data())) return memory.fault();
                for (int j = 0; j < 8; j++) elements[i + j] = f16_to_float(words[j / 2] >> j % 2 * 16 & 0xffff);
            } else {
                std::memcpy(words.data(), elements + i, sizeof words);
                if (!memory.write(subgroup, position, 4, words.data())) return memory.fault();
            }
        }
        return {};
    }

    const Program& program_;
    const uint32_t size_, width_;  // of a workgroup and a subgroup
    const std::array<uint32_t, 3> workgroups_;
    std::array<uint32_t, 3> id_ = {};
    CheckedMemory::Actor first_actor_ = 1;  // this workgroup's invocations, then its subgroups
    Registers registers_;
    std::vector<uint32_t> everyone_;
    // These three have an entry for each of the program's memories.
    std::vector<std::vector<uint32_t>> words_;
    std::vector<std::vector<float>> tiles_;
    std::vector<CheckedMemory> checked_;
    std::vector<CheckedMemory*> shared_;
};

Status check_buffers(const Program& program, std::span<const std::span<std::byte>> buffers) {
    std::vector<Space> spaces;
    for (const Memory& memory : program.memories)
        if (memory.is_buffer()) spaces.push_back(memory.space);
    if (spaces.size() != buffers.size()) return fail("{} buffers for {} parameters", buffers.size(), spaces.size());
    const auto starts_before_end = [&](size_t a, size_t b) {
        return std::less()(buffers[a].data(), buffers[b].data() + buffers[b].size());
    };
    for (size_t a = 0; a < buffers.size(); a++)
        for (size_t b = 0; b < buffers.size(); b++)
            if (a != b && spaces[a] == Space::output && starts_before_end(a, b) && starts_before_end(b, a))
                return fail("buffer {} is written, and overlaps buffer {}", a, b);
    return {};
}

}  // namespace

Status interpret(const Program& program, std::array<uint32_t, 3> workgroups,
                 std::span<const std::span<std::byte>> buffers) {
    if (const Status status = check_buffers(program, buffers); !status)
        return status.error().within("kernel " + program.name);
    Machine machine(program, workgroups, buffers);
    for (uint32_t z = 0; z < workgroups[2]; z++)
        for (uint32_t y = 0; y < workgroups[1]; y++)
            for (uint32_t x = 0; x < workgroups[0]; x++)
                if (const Status status = machine.run_workgroup({x, y, z}); !status)
                    return status.error().within(
                        fmt::format("kernel {}, workgroup ({}, {}, {})", program.name, x, y, z));
    return {};
}

}  // namespace skiff::kl
