// A recorded kernel: what printers and the interpreter read. Kernels are written with language.h.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace skiff::kl {

enum class Type : uint8_t { boolean, i32, u32, f32, index };

constexpr int tile_size = 16, tile_elements = tile_size * tile_size, row_dot_rows = 8, row_dot_words = 8;

// language.h says what each one means. Comments here give the operands where they are not the function's arguments.
enum class Opcode : uint8_t {
    invocation,
    workgroup_id,     // a constant axis
    workgroup_count,  // a constant axis

    add,
    subtract,
    multiply,
    divide,
    remainder,
    minimum,
    maximum,
    bit_and,
    bit_or,
    bit_xor,
    shift_left,
    shift_right,
    equal,
    not_equal,
    less,
    less_equal,
    choose,
    convert,
    reinterpret,

    negate,
    abs,
    round,
    sqrt,
    exp,
    log,
    tanh,
    sin,
    cos,
    fma,
    pack_f16,
    unpack_f16,
    dot_i8,

    subgroup_sum,
    subgroup_max,
    shuffle,

    load,        // position
    load4,       // position; defines four consecutive values
    store,       // position, value
    store4,      // position, four values
    store_half,  // position in 16-bit units, value
    barrier,

    tile_clear,         // memories: the sum
    tile_load,          // position, stride; memories: the tile, the source
    tile_multiply_add,  // memories: the sum, left, right
    tile_scale_rows,    // position; memories: the sum, the factors
    tile_store,         // position, stride; memories: the sum, the destination
    row_dots,           // position, stride; memories: the sums, the rows, the invocation's own row

    branch,  // condition
    loop,    // begin, end, step; defines the counter
};

// Assigned once, and visible from there to the end of its block. Constants are visible everywhere.
struct Register {
    Type type;
    std::optional<uint64_t> constant;  // the bits, zero-extended
};

enum class Space : uint8_t { input, output, workgroup, local, table, left_tile, right_tile, sum_tile };

struct Memory {
    Space space;
    Type type;
    int size = 0;                     // elements; 0 for buffers and tiles
    std::span<const uint32_t> words;  // of a table

    bool is_buffer() const { return space == Space::input || space == Space::output; }
};

struct Instruction {
    Opcode opcode;
    int result = -1;
    std::vector<int> operands;
    std::array<int, 3> memories = {-1, -1, -1};
    std::vector<Instruction> body, otherwise;
};

// What a kernel may rely on. A program is right only on a device that matches.
struct Target {
    int subgroup_size;         // a power of two
    bool matrix_tiles = true;  // if not, tiles are recorded as plain arithmetic
};

struct Program {
    std::string name;
    int workgroup_size;  // whole subgroups, each of consecutive invocations
    Target target;
    std::vector<Register> registers;
    std::vector<Memory> memories;  // the buffers among them, in order, are the parameters
    std::vector<Instruction> body;

    int64_t workgroup_memory_bytes() const;
};

}  // namespace skiff::kl
