// Prints a program without matrix tiles as WGSL.
#pragma once

#include <string>

#include "kernels/lower.h"

namespace skiff {

struct WgslFeatures {
    kl::NativeOps native;            // WGSL never promises nearest_f16
    bool enables_subgroups = false;  // browsers need the directive, and wgpu refuses it
    bool exact_subgroups = false;    // the device's are never wider than the program's
    // WGSL lets a store to one word of a vector rewrite the other three. This says that the device never does.
    bool stores_components = false;
};

// Its number in group 0 is its place in WgslLayout::bindings.
struct WgslBinding {
    enum Kind { read, write, uniform } kind;
    int uniform_bytes = 0;

    bool operator==(const WgslBinding&) const = default;
};

// WGSL has no pointers into buffers, and bindings are limited in number and size. So operands may share a binding, and
// one operand may run on through several.
struct WgslLayout {
    struct Operand {
        std::vector<int> bindings;  // all but the last hold piece_words
        bool has_offset = false;    // whether it starts after the start of the first

        bool operator==(const Operand&) const = default;
    };

    std::vector<WgslBinding> bindings;
    std::vector<Operand> operands;  // one for each memory that is_wgsl_operand()
    int offsets_binding = -1;       // has a word for each operand: its offset in words
    uint32_t piece_words = 0;       // a power of two
    bool is_flat = false;           // the launch is one workgroup high, so positions derived from it are small

    bool operator==(const WgslLayout&) const = default;
};

// Each invocation would get its own copy of a table that is printed into the kernel.
inline bool is_wgsl_operand(const kl::Memory& memory) { return memory.is_buffer() || memory.space == kl::Space::table; }

// What a printed kernel may need beyond the program's own.
constexpr int64_t wgsl_workgroup_memory_bytes = 16;

// The entry point is "main".
std::string print_wgsl(const kl::Program& program, const WgslLayout& layout, const WgslFeatures& features);

// A kernel of one workgroup. Each invocation writes to binding 0 the size of its subgroup, or 1 if subgroups are not
// made of consecutive invocations.
constexpr int wgsl_probe_size = 128;
std::string print_wgsl_subgroup_probe(const WgslFeatures& features);

}  // namespace skiff
