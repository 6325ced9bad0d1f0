// A client's tensor once it is known to lie within its buffer, and the ways to read and write its elements.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "formats/format.h"

namespace skiff::ggml_rpc {

// Of the addresses that the client sees. No two buffers ever share one.
struct Range {
    uint64_t begin = 0, end = 0;

    bool overlaps(Range other) const { return begin < other.end && other.begin < end; }
    bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
    bool operator==(const Range&) const = default;
};

// Fastest axis first, as in ggml and unlike in a Shape.
using Axes = std::array<int64_t, 4>;

struct Tensor {
    Format format = Format::f32;
    Axes sizes = {};
    Axes strides = {};  // in bytes; the first is from block to block
    uint64_t buffer = 0, address = 0;
    std::byte* data = nullptr;

    int64_t width() const { return sizes[0]; }
    int64_t rows() const { return sizes[1] * sizes[2] * sizes[3]; }
    int64_t elements() const { return width() * rows(); }
    int64_t row_bytes() const { return stored_bytes(format, width()); }
    int64_t extent() const;  // from its first byte to past its last
    Range range() const { return {address, address + extent()}; }
    bool has_dense_rows() const;
    bool is_dense() const;

    // The first axis is cut only if the format is not quantized.
    Tensor part(int axis, int64_t first, int64_t count = 1) const;
    Tensor permuted(std::array<int, 4> order) const;  // axis i of the result is axis order[i]

    bool operator==(const Tensor&) const = default;
};

std::string to_string(const Tensor& tensor);  // "f16[64, 256, 8, 1]"

// Whether whole copies of `part`, side by side, fill `whole`.
bool tiles(const Axes& part, const Axes& whole);

Status expect_readable(const Tensor& tensor);  // by read_floats()
Status expect_writable(const Tensor& tensor);  // by write_floats()
Status expect_sizes(const Tensor& tensor, std::string_view role, const Axes& sizes);

// All of these go through the elements in order, and their other side is dense.
void pack(const Tensor& tensor, std::byte* packed);
void unpack(const std::byte* packed, const Tensor& tensor);
void read_floats(const Tensor& tensor, float* values);
void write_floats(const float* values, const Tensor& tensor);
// Of i32 or i64. One that is not from 0 to below `limit` is an error.
Result<std::vector<int64_t>> read_indices(const Tensor& tensor, int64_t limit);
// Repeats dense elements of any size so that they fill `whole`.
void tile(const std::byte* part, const Axes& sizes, int64_t element_bytes, const Axes& whole, std::byte* tiled);

}  // namespace skiff::ggml_rpc
