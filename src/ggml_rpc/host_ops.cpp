#include "ggml_rpc/host_ops.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace skiff::ggml_rpc {
namespace {

// A source may overlap its node's result, so each is read whole before anything is written.
std::vector<std::byte> packed_bytes(const Tensor& tensor) {
    std::vector<std::byte> bytes(tensor.rows() * tensor.row_bytes());
    pack(tensor, bytes.data());
    return bytes;
}

Result<std::vector<float>> float_values(const Tensor& tensor) {
    SKIFF_TRY(expect_readable(tensor));
    std::vector<float> values(tensor.elements());
    read_floats(tensor, values.data());
    return values;
}

// The elements in order, as `format` stores them.
Result<std::vector<std::byte>> converted(const Tensor& tensor, Format format) {
    if (tensor.format == format) return packed_bytes(tensor);
    Tensor run = {format, {tensor.elements(), 1, 1, 1}, {info(format).block_bytes}};
    SKIFF_TRY(expect_writable(run));
    SKIFF_ASSIGN(const std::vector<float> values, float_values(tensor));
    std::vector<std::byte> bytes(run.row_bytes());
    run.data = bytes.data();
    write_floats(values.data(), run);
    return bytes;
}

Status store_result(const void* packed, const ClientNode& node, Mirrors& mirrors) {
    unpack(static_cast<const std::byte*>(packed), node.result);
    mirrors.note_write(node.result);
    return {};
}

Status expect_same_elements(const Tensor& source, const Tensor& result) {
    if (source.format == result.format && !is_quantized(source.format)) return {};
    return fail("{} cannot become part of {}", to_string(source), to_string(result));
}

Status copy_elements(const ClientNode& node, Mirrors& mirrors) {
    if (node.source(0).elements() != node.result.elements())
        return fail("{} does not fit into {}", to_string(node.source(0)), to_string(node.result));
    SKIFF_ASSIGN(const std::vector<std::byte> bytes, converted(node.source(0), node.result.format));
    return store_result(bytes.data(), node, mirrors);
}

Status get_rows(const ClientNode& node, Mirrors& mirrors) {
    const Tensor &table = node.source(0), &list = node.source(1), &result = node.result;
    SKIFF_TRY(expect_sizes(list, "the index list", {list.width(), table.sizes[2], table.sizes[3], 1}));
    SKIFF_TRY(expect_sizes(result, "the result", {table.width(), list.width(), table.sizes[2], table.sizes[3]}));
    SKIFF_TRY(expect_readable(table));
    const bool is_integer = table.format == Format::i32;
    if (result.format != (is_integer ? Format::i32 : Format::f32))
        return fail("rows of {} cannot give {}", to_string(table), to_string(result));
    SKIFF_ASSIGN(const std::vector<int64_t> indices, read_indices(list, table.sizes[1]));
    std::vector<float> values(result.elements());
    for (int64_t i = 0; i < std::ssize(indices); i++) {
        const int64_t matrix = i / list.width();
        const Tensor row = table.part(1, indices[i]).part(2, matrix % table.sizes[2]).part(3, matrix / table.sizes[2]);
        if (is_integer)
            pack(row, reinterpret_cast<std::byte*>(&values[i * row.width()]));
        else
            read_floats(row, &values[i * row.width()]);
    }
    return store_result(values.data(), node, mirrors);
}

Status set_rows(const ClientNode& node, Mirrors& mirrors) {
    const Tensor &rows = node.source(0), &list = node.source(1), &table = node.result;
    SKIFF_TRY(expect_sizes(rows, "the source", {table.width(), list.width(), table.sizes[2], table.sizes[3]}));
    if (rows.elements() == 0) return {};
    if (!tiles(list.sizes, {list.width(), table.sizes[2], table.sizes[3], 1}))
        return fail("the index list {} does not fit {}", to_string(list), to_string(rows));
    SKIFF_ASSIGN(const std::vector<int64_t> indices, read_indices(list, table.sizes[1]));
    SKIFF_ASSIGN(const std::vector<std::byte> bytes, converted(rows, table.format));
    // Transposed values come as rows of one element, too many to report one by one.
    const bool reports_rows = table.width() > 1;
    const int64_t row_bytes = table.row_bytes();
    const std::byte* next = bytes.data();
    for (int64_t k = 0; k < table.sizes[3]; k++) {
        for (int64_t j = 0; j < table.sizes[2]; j++) {
            const Tensor matrix = table.part(2, j).part(3, k);
            const int64_t first = (k % list.sizes[2] * list.sizes[1] + j % list.sizes[1]) * list.width();
            for (int64_t i = 0; i < list.width(); i++, next += row_bytes) {
                const Tensor row = matrix.part(1, indices[first + i]);
                unpack(next, row);
                if (reports_rows) mirrors.note_write(row);
            }
        }
    }
    if (!reports_rows) mirrors.note_write(table);
    return {};
}

Status concatenate(const ClientNode& node, Mirrors& mirrors) {
    const int axis = node.parameters[0];
    if (axis < 0 || axis > 3) return fail("there is no axis {}", axis);
    const Tensor &first = node.source(0), &second = node.source(1);
    Axes rest = node.result.sizes;
    rest[axis] = first.sizes[axis];
    SKIFF_TRY(expect_sizes(first, "the first part", rest));
    rest[axis] = node.result.sizes[axis] - first.sizes[axis];
    SKIFF_TRY(expect_sizes(second, "the second part", rest));
    SKIFF_TRY(expect_same_elements(first, node.result));
    SKIFF_TRY(expect_same_elements(second, node.result));
    const std::vector<std::byte> head = packed_bytes(first), tail = packed_bytes(second);
    if (!head.empty()) unpack(head.data(), node.result.part(axis, 0, first.sizes[axis]));
    if (!tail.empty()) unpack(tail.data(), node.result.part(axis, first.sizes[axis], second.sizes[axis]));
    mirrors.note_write(node.result);
    return {};
}

Status repeat(const ClientNode& node, Mirrors& mirrors) {
    const Tensor &part = node.source(0), &result = node.result;
    SKIFF_TRY(expect_same_elements(part, result));
    if (!tiles(part.sizes, result.sizes))
        return fail("{} cannot be repeated to {}", to_string(part), to_string(result));
    std::vector<std::byte> bytes(result.rows() * result.row_bytes());
    tile(packed_bytes(part).data(), part.sizes, info(part.format).block_bytes, result.sizes, bytes.data());
    return store_result(bytes.data(), node, mirrors);
}

Status fill_result(const ClientNode& node, Mirrors& mirrors) {
    SKIFF_TRY(expect_writable(node.result));
    write_floats(std::vector(node.result.elements(), node.real_parameter(0)).data(), node.result);
    mirrors.note_write(node.result);
    return {};
}

// The places of each row's elements, in order: all of them for ARGSORT, and of the largest for TOP_K.
Status order_rows(const ClientNode& node, Mirrors& mirrors) {
    const Tensor &x = node.source(0), &result = node.result;
    const bool is_whole = node.op == "ARGSORT";
    const int64_t kept = is_whole ? x.width() : std::min(result.width(), x.width());
    SKIFF_TRY(expect_sizes(result, "the result", {kept, x.sizes[1], x.sizes[2], x.sizes[3]}));
    if (result.format != Format::i32 || x.width() > INT32_MAX)
        return fail("{} cannot hold places in {}", to_string(result), to_string(x));
    SKIFF_ASSIGN(std::vector<float> keys, float_values(x));
    const float sign = is_whole && node.parameters[0] == 0 ? 1 : -1;
    for (float& key : keys) key = std::isnan(key) ? INFINITY : sign * key;
    std::vector<int32_t> places(x.width()), chosen;
    for (int64_t first = 0; first < x.elements(); first += x.width()) {
        std::iota(places.begin(), places.end(), 0);
        std::partial_sort(places.begin(), places.begin() + kept, places.end(), [&](int32_t a, int32_t b) {
            return std::pair(keys[first + a], a) < std::pair(keys[first + b], b);
        });
        chosen.insert(chosen.end(), places.begin(), places.begin() + kept);
    }
    return store_result(chosen.data(), node, mirrors);
}

constexpr HostOp all_host_ops[] = {
    {"CPY", 1, copy_elements},        {"CONT", 1, copy_elements}, {"DUP", 1, copy_elements}, {"GET_ROWS", 2, get_rows},
    {"SET_ROWS", 2, set_rows, false}, {"CONCAT", 2, concatenate}, {"REPEAT", 1, repeat},     {"FILL", 0, fill_result},
    {"ARGSORT", 1, order_rows},       {"TOP_K", 1, order_rows},
};

}  // namespace

std::span<const HostOp> host_ops() { return all_host_ops; }

}  // namespace skiff::ggml_rpc
