// What the printers of C's dialects share.
#pragma once

#include <string>
#include <string_view>

#include "kernels/program.h"

namespace skiff {

// Patterns have {} or {N} for their operands. A dialect's prelude defines pack_f16, unpack_f16, dot_i8, subgroup_sum,
// subgroup_max and the tile_ and row_dots_ functions, as far as its programs use them.
struct Dialect {
    std::string_view index_type, index_suffix;
    std::string_view workgroup_memory;  // type, name, size
    std::string_view table;             // name, words
    std::string_view load4;             // address space, vector type, pointer
    std::string_view store4;            // the same, then four values
    std::string_view store_half;        // pointer, position, value
    std::string_view barrier;
    std::array<std::string_view, 2> address_spaces;                   // of buffers, and of workgroup memory
    std::array<std::string_view, 3> workgroup_ids, workgroup_counts;  // by axis
    // For a result of this type. Empty, where plain C's form will do.
    std::string_view (*expression)(kl::Opcode, kl::Type);
    int factor_tile_words = 4;  // that an invocation holds, at most

    std::string_view type_name(kl::Type type) const;
};

bool has_tiles(const kl::Program& program);
// The buffers as parameters of a C++ function, named as print_body() expects.
std::string print_pointers(const kl::Program& program, const Dialect& dialect);

// A kernel's body, in which each buffer is a pointer named m and its place among the program's memories.
std::string print_body(const kl::Program& program, const Dialect& dialect);

}  // namespace skiff
