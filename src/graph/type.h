#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/format.h"

namespace skiff {

// A size that changes from step to step. The values index the counts buffer, which holds the real sizes as i32.
enum class Symbol : int { none = -1, tokens, sequences, outputs, page_entries };
constexpr int symbol_count = 4;

// The largest sizes that a plan must handle. Real sizes may be anything up to these, zero included.
struct Bounds {
    int64_t tokens = 1;  // of all sequences together
    int64_t sequences = 1;
    int64_t outputs = 1;          // tokens whose logits are wanted
    int64_t page_entries = 1;     // of all page tables together
    int64_t sequence_tokens = 1;  // of any one sequence in the step

    int64_t operator[](Symbol symbol) const;
    auto operator<=>(const Bounds&) const = default;
};

struct Dim {
    int64_t size = 0;  // 0 for a symbol
    Symbol symbol = Symbol::none;

    Dim(int64_t constant) : size(constant) {}
    Dim(Symbol name) : symbol(name) {}
    bool is_symbol() const { return symbol != Symbol::none; }
    int64_t bound(const Bounds& bounds) const { return is_symbol() ? bounds[symbol] : size; }
    bool operator==(const Dim&) const = default;
};

// Slowest axis first, with at least one axis. Only the first may be a symbol.
using Shape = std::vector<Dim>;

// How one device arranges a tensor's bytes. Devices number their own layouts from 1.
enum class Layout : uint32_t { plain = 0 };  // row-major blocks, as in a file

struct TensorType {
    Format format = Format::f32;
    Shape shape;
    Layout layout = Layout::plain;

    int rank() const { return static_cast<int>(shape.size()); }
    int64_t size(int axis) const;  // of a constant axis; negative axes count from the end
    int64_t width() const { return size(-1); }
    int64_t inner_elements() const;  // under one index of the first axis
    int64_t elements(const Bounds& bounds) const { return shape[0].bound(bounds) * inner_elements(); }
    bool operator==(const TensorType&) const = default;
};

std::string to_string(const Shape& shape);      // "[tokens, 32, 128]"
std::string to_string(const TensorType& type);  // "f32[tokens, 4096]"

}  // namespace skiff
