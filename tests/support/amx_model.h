// A software model of AMX's tiles, after Intel's manual. A processor without them traps each of their instructions;
// the model decodes it and carries it out. So tests run the very code that is shipped.
#pragma once

#ifdef __x86_64__
#include <ucontext.h>

#include <csignal>
#include <cstdint>
#include <cstring>

#include "base/numeric.h"

namespace skiff::test {

class AmxModel {
public:
    // It needs AVX-512, as the kernels do.
    static void install() {
        struct sigaction action = {};
        action.sa_sigaction = on_trap;
        action.sa_flags = SA_SIGINFO;
        sigaction(SIGILL, &action, nullptr);
    }

private:
    static constexpr int tiles = 8, max_rows = 16, max_row_bytes = 64;

    struct Shapes {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    };

    // With a VEX prefix of three bytes, in the opcode map 0F38.
    struct Instruction {
        enum Code {
            configure = 0x049,
            clear = 0x349,
            store = 0x24b,
            load = 0x34b,
            stream = 0x14b,
            multiply = 0x35e,
            multiply_unsigned = 0x25e
        };
        int code = 0;  // the implied prefix and the opcode
        int first = 0, second = 0, third = 0;
        bool has_memory = false;
        int64_t base = 0, stride = 0;
        int length = 5;

        Instruction(const uint8_t* at, const greg_t* registers) {
            if (at[0] != 0xc4 || (at[1] & 0x9f) != 0x82 || (at[2] & 0x84) != 0) return;
            constexpr int by_number[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                         REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
            const int mode = at[4] >> 6, high_index = ~at[1] >> 3 & 8, high_base = ~at[1] >> 2 & 8;
            code = (at[2] & 3) << 8 | at[3];
            first = at[4] >> 3 & 7;
            second = at[4] & 7;
            third = ~at[2] >> 3 & 15;
            has_memory = mode != 3;
            if (!has_memory) return;
            int low_base = second;
            if (second == 4) {
                const int scaled = at[length++], index = (scaled >> 3 & 7) | high_index;
                if (index != 4) stride = registers[by_number[index]] * (1 << (scaled >> 6));
                low_base = scaled & 7;
            }
            const bool has_base = mode != 0 || low_base != 5;
            if (has_base) base = registers[by_number[low_base | high_base]];
            if (mode == 1) base += load_unaligned<int8_t>(at + length++);
            if (mode == 2 || !has_base) {
                base += load_unaligned<int32_t>(at + length);
                length += 4;
            }
            if (!has_base && second != 4) base += registers[REG_RIP] + length;
        }

        void* row(int64_t index) const { return std::bit_cast<void*>(base + index * stride); }
    };

    // An instruction that the model refuses traps again, and ends the program as it would on hardware.
    static void on_trap(int /*signal*/, siginfo_t* /*info*/, void* context) {
        static thread_local AmxModel model;
        greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
        for (bool trapped = true;; trapped = false) {
            const Instruction next(std::bit_cast<const uint8_t*>(registers[REG_RIP]), registers);
            if (!model.run(next)) {
                if (trapped) (void)std::signal(SIGILL, SIG_DFL);
                return;
            }
            registers[REG_RIP] += next.length;
        }
    }

    bool run(const Instruction& op) {
        if (op.code == Instruction::configure) return configure(op.has_memory ? op.row(1) : nullptr);
        const int rows = shapes_.rows[op.first], row_bytes = shapes_.row_bytes[op.first];
        if (rows == 0 || row_bytes % 4 != 0) return false;
        if (op.code == Instruction::multiply || op.code == Instruction::multiply_unsigned)
            return multiply(op.first, op.second, op.third, op.code == Instruction::multiply ? -1 : 255);
        auto& tile = data_[op.first];
        if (op.code == Instruction::clear) {
            std::memset(tile, 0, sizeof tile);
        } else if (op.code == Instruction::load || op.code == Instruction::stream) {
            for (int row = 0; row < rows; row++) std::memcpy(tile[row], op.row(row), row_bytes);
        } else if (op.code == Instruction::store) {
            for (int row = 0; row < rows; row++) std::memcpy(op.row(row), tile[row], row_bytes);
        } else {
            return false;
        }
        return true;
    }

    // Null releases the tiles.
    bool configure(const void* source) {
        const Shapes shapes = source ? load_unaligned<Shapes>(source) : Shapes{};
        bool valid = shapes.palette == (source ? 1 : 0) && shapes.start_row == 0;
        for (const uint8_t byte : shapes.reserved) valid &= byte == 0;
        for (int tile = 0; tile < 16; tile++)
            valid &= shapes.rows[tile] <= (tile < tiles ? max_rows : 0) && shapes.row_bytes[tile] <= max_row_bytes &&
                     (shapes.rows[tile] == 0) == (shapes.row_bytes[tile] == 0);
        if (!valid) return false;
        shapes_ = shapes;
        std::memset(data_, 0, sizeof data_);
        return true;
    }

    // sums[m][n] += left[m][4 * k + i] * right[k][4 * n + i], in signed bytes, of which `mask` may make the right ones
    // unsigned.
    __attribute__((target("avx512f"), no_sanitize("address", "undefined"))) bool multiply(int sums, int left, int right,
                                                                                          int mask) {
        using Row [[gnu::vector_size(max_row_bytes)]] = int32_t;
        const int rows = shapes_.rows[sums], quads = shapes_.rows[right];
        if (sums == left || sums == right || left == right || shapes_.rows[left] != rows ||
            shapes_.row_bytes[left] != 4 * quads || shapes_.row_bytes[right] != shapes_.row_bytes[sums])
            return false;
        for (int at = 0; at < 4 * quads; at++) {
            const Row column = *reinterpret_cast<const Row*>(data_[right][at / 4]) << (24 - at % 4 * 8) >> 24 & mask;
            for (int m = 0; m < rows; m++) *reinterpret_cast<Row*>(data_[sums][m]) += data_[left][m][at] * column;
        }
        return true;
    }

    Shapes shapes_ = {};
    alignas(max_row_bytes) int8_t data_[tiles][max_rows][max_row_bytes] = {};
};

}  // namespace skiff::test
#endif
