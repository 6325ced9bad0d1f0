#include "ggml_rpc/tensor.h"

#include <algorithm>
#include <cmath>

#include "base/numeric.h"

namespace skiff::ggml_rpc {
namespace {

// Calls visit(the row's place, its number).
template <class Visit>
void for_each_row(const Tensor& tensor, const Visit& visit) {
    if (tensor.elements() == 0) return;
    const Axes& step = tensor.strides;
    for (int64_t k = 0, row = 0; k < tensor.sizes[3]; k++)
        for (int64_t j = 0; j < tensor.sizes[2]; j++)
            for (int64_t i = 0; i < tensor.sizes[1]; i++)
                visit(tensor.data + i * step[1] + j * step[2] + k * step[3], row++);
}

// Calls visit(the run's place, the elements before it, its elements) for runs that lie together.
template <class Visit>
void for_each_run(const Tensor& tensor, const Visit& visit) {
    const int64_t width = tensor.width(), run = tensor.has_dense_rows() ? width : 1;
    for_each_row(tensor, [&](std::byte* place, int64_t row) {
        for (int64_t i = 0; i < width; i += run) visit(place + i * tensor.strides[0], row * width + i, run);
    });
}

int32_t truncate_to_i32(float value) {
    return std::isnan(value) ? 0 : static_cast<int32_t>(std::clamp<double>(value, INT32_MIN, INT32_MAX));
}

}  // namespace

int64_t Tensor::extent() const {
    if (elements() == 0) return 0;
    const FormatInfo& block = info(format);
    int64_t bytes = (width() / block.block_elements - 1) * strides[0] + block.block_bytes;
    for (int axis = 1; axis < 4; axis++) bytes += (sizes[axis] - 1) * strides[axis];
    return bytes;
}

bool Tensor::has_dense_rows() const { return width() == 1 || strides[0] == info(format).block_bytes; }

bool Tensor::is_dense() const {
    for (int64_t axis = 1, stride = row_bytes(); axis < 4; stride *= sizes[axis++])
        if (sizes[axis] > 1 && strides[axis] != stride) return false;
    return has_dense_rows();
}

Tensor Tensor::part(int axis, int64_t first, int64_t count) const {
    SKIFF_ASSERT(first >= 0 && count > 0 && first + count <= sizes[axis] && (axis > 0 || !is_quantized(format)));
    Tensor cut = *this;
    cut.sizes[axis] = count;
    cut.address += first * strides[axis];
    cut.data += first * strides[axis];
    return cut;
}

Tensor Tensor::permuted(std::array<int, 4> order) const {
    SKIFF_ASSERT(order[0] == 0 || !is_quantized(format));
    Tensor turned = *this;
    for (int axis = 0; axis < 4; axis++) {
        turned.sizes[axis] = sizes[order[axis]];
        turned.strides[axis] = strides[order[axis]];
    }
    return turned;
}

std::string to_string(const Tensor& tensor) {
    const Axes& sizes = tensor.sizes;
    return fmt::format("{}[{}, {}, {}, {}]", info(tensor.format).name, sizes[0], sizes[1], sizes[2], sizes[3]);
}

bool tiles(const Axes& part, const Axes& whole) {
    return std::ranges::equal(part, whole, [](int64_t size, int64_t all) { return size > 0 && all % size == 0; });
}

Status expect_readable(const Tensor& tensor) {
    if (can_decode(tensor.format) || tensor.format == Format::i32) return {};
    return fail("Skiff does not compute with {}", to_string(tensor));
}

Status expect_writable(const Tensor& tensor) {
    if (can_encode(tensor.format) || tensor.format == Format::i32) return {};
    return fail("Skiff does not store results as {}", to_string(tensor));
}

Status expect_sizes(const Tensor& tensor, std::string_view role, const Axes& sizes) {
    if (tensor.sizes == sizes) return {};
    return fail("{} is {}, not {}", role, to_string(tensor), to_string(Tensor{tensor.format, sizes}));
}

void pack(const Tensor& tensor, std::byte* packed) {
    const int64_t run_bytes = tensor.has_dense_rows() ? tensor.row_bytes() : info(tensor.format).block_bytes;
    for_each_run(tensor, [&](std::byte* place, int64_t, int64_t) { packed = std::copy_n(place, run_bytes, packed); });
}

void unpack(const std::byte* packed, const Tensor& tensor) {
    const int64_t run_bytes = tensor.has_dense_rows() ? tensor.row_bytes() : info(tensor.format).block_bytes;
    for_each_run(tensor, [&](std::byte* place, int64_t, int64_t) {
        std::copy_n(packed, run_bytes, place);
        packed += run_bytes;
    });
}

void read_floats(const Tensor& tensor, float* values) {
    if (tensor.format == Format::f32) return pack(tensor, reinterpret_cast<std::byte*>(values));
    for_each_run(tensor, [&](const std::byte* place, int64_t before, int64_t count) {
        if (tensor.format != Format::i32) return decode(tensor.format, place, std::span(values + before, count));
        for (int64_t i = 0; i < count; i++) values[before + i] = load_unaligned<int32_t>(place + i * sizeof(int32_t));
    });
}

void write_floats(const float* values, const Tensor& tensor) {
    if (tensor.format == Format::f32) return unpack(reinterpret_cast<const std::byte*>(values), tensor);
    for_each_run(tensor, [&](std::byte* place, int64_t before, int64_t count) {
        if (tensor.format != Format::i32) return encode(tensor.format, std::span(values + before, count), place);
        for (int64_t i = 0; i < count; i++)
            store_unaligned(place + i * sizeof(int32_t), truncate_to_i32(values[before + i]));
    });
}

Result<std::vector<int64_t>> read_indices(const Tensor& tensor, int64_t limit) {
    const bool is_wide = info(tensor.format).name == "i64";
    if (!is_wide && tensor.format != Format::i32) return fail("{} cannot hold indices", to_string(tensor));
    std::vector<int64_t> indices(tensor.elements());
    for_each_row(tensor, [&](const std::byte* place, int64_t row) {
        for (int64_t i = 0; i < tensor.width(); i++) {
            const std::byte* index = place + i * tensor.strides[0];
            indices[row * tensor.width() + i] =
                is_wide ? load_unaligned<int64_t>(index) : load_unaligned<int32_t>(index);
        }
    });
    for (const int64_t index : indices)
        if (index < 0 || index >= limit) return fail("index {} is not from 0 to {}", index, limit - 1);
    return indices;
}

void tile(const std::byte* part, const Axes& sizes, int64_t element_bytes, const Axes& whole, std::byte* tiled) {
    const int64_t row_bytes = sizes[0] * element_bytes;
    for (int64_t k = 0; k < whole[3]; k++) {
        for (int64_t j = 0; j < whole[2]; j++) {
            for (int64_t i = 0; i < whole[1]; i++) {
                const int64_t row = (k % sizes[3] * sizes[2] + j % sizes[2]) * sizes[1] + i % sizes[1];
                for (int64_t at = 0; at < whole[0]; at += sizes[0])
                    tiled = std::copy_n(part + row * row_bytes, row_bytes, tiled);
            }
        }
    }
}

}  // namespace skiff::ggml_rpc
