#include "gguf/hf/convert.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>

#include "base/byte_order.h"
#include "gguf/layout.h"
#include "gguf/writer.h"

namespace skiff::hf {
namespace {

StoredTensor widened(const StoredTensor& tensor) {
    const size_t count = tensor.elements();
    return followed_by(tensor, {tensor.name, Format::f32, tensor.shape},
                       [format = tensor.format, count](const std::byte* from, std::byte* to) {
                           decode(format, from, {reinterpret_cast<float*>(to), count});
                       });
}

StoredTensor mapped(const StoredTensor& tensor, float (*function)(float)) {
    const size_t count = tensor.elements();
    return followed_by(tensor, {tensor.name, Format::f32, tensor.shape},
                       [format = tensor.format, count, function](const std::byte* from, std::byte* to) {
                           const std::span values(reinterpret_cast<float*>(to), count);
                           decode(format, from, values);
                           for (float& value : values) value = function(value);
                       });
}

// A band of rows at a time, so that its cache lines are still there for the next column.
template <size_t Size>
void transpose_elements(const std::byte* from, std::byte* to, int64_t rows, int64_t columns) {
    constexpr int64_t band = 64 / Size;
    for (int64_t first = 0; first < rows; first += band) {
        const int64_t end = std::min(rows, first + band);
        for (int64_t column = 0; column < columns; column++) {
            for (int64_t row = first; row < end; row++)
                std::memcpy(to + (column * rows + row) * Size, from + (row * columns + column) * Size, Size);
        }
    }
}

StoredTensor interleaved(const StoredTensor& tensor, int64_t head_size) {
    const int64_t rows = tensor.shape[0], row_bytes = tensor.byte_size() / rows;
    return followed_by(tensor, tensor, [=](const std::byte* from, std::byte* to) {
        for (int64_t row = 0; row < rows; row++) {
            const int64_t within = row % head_size, source = row - within + within / 2 + within % 2 * (head_size / 2);
            std::memcpy(to + row * row_bytes, from + source * row_bytes, row_bytes);
        }
    });
}

Status check_bytes(const TensorInfo& info, const RawTensor& raw) {
    SKIFF_TRY(gguf::check_shape(info));
    if (info.byte_size() == std::ssize(raw.bytes.bytes)) return {};
    return fail("tensor {} has {} bytes, but its shape needs {}", info.name, raw.bytes.bytes.size(), info.byte_size());
}

Result<StoredTensor> narrowed(const std::string& name, const RawTensor& raw, const std::string& target) {
    SKIFF_ASSIGN(const std::vector<int64_t> wide, read_integers(name, raw));
    if (!std::ranges::all_of(wide, [](int64_t index) { return index >= 0 && index <= INT32_MAX; }))
        return fail("tensor {} has an index that is not from 0 to 2^31 - 1", name);
    return tensor_from_bytes({target, Format::i32, raw.shape},
                             SharedBytes::adopt(std::vector<int32_t>(wide.begin(), wide.end())));
}

}  // namespace

Result<std::vector<int64_t>> read_integers(const std::string& name, const RawTensor& raw) {
    if (raw.type != "I32" && raw.type != "I64")
        return fail("tensor {} has type {}, not I32 or I64", name, printable(raw.type));
    const TensorInfo source = {name, find_format(raw.type)->format, raw.shape};
    SKIFF_TRY(check_bytes(source, raw));
    std::vector<int64_t> values(source.elements());
    const std::byte* data = raw.bytes.bytes.data();
    for (size_t i = 0; i < values.size(); i++)
        values[i] = raw.type == "I32" ? load_little<int32_t>(data + 4 * i) : load_little<int64_t>(data + 8 * i);
    return values;
}

StoredTensor made(const TensorInfo& result, std::vector<SharedBytes> sources, std::function<void(std::byte*)> fill) {
    return {result, [result, sources = std::move(sources), fill = std::move(fill)]() -> Result<SharedBytes> {
                const size_t size = result.byte_size();
                const std::shared_ptr<std::byte[]> bytes(new (std::nothrow) std::byte[size]);
                if (!bytes) return fail("out of memory: tensor {} needs {}", result.name, format_bytes(size));
                fill(bytes.get());
                for (const SharedBytes& source : sources) source.release();
                return SharedBytes{{bytes.get(), size}, bytes};
            }};
}

StoredTensor concatenated(const TensorInfo& result, const std::vector<SharedBytes>& parts) {
    return made(result, parts, [parts](std::byte* to) {
        for (const SharedBytes& part : parts) {
            to = std::ranges::copy(part.bytes, to).out;
            part.release();
        }
    });
}

StoredTensor followed_by(const StoredTensor& tensor, const TensorInfo& result, Rearrange step) {
    return {result, [load = tensor.load, result, step = std::move(step)]() -> Result<SharedBytes> {
                SKIFF_ASSIGN(const SharedBytes source, load());
                const size_t size = result.byte_size();
                const std::shared_ptr<std::byte[]> copy(new (std::nothrow) std::byte[size]);
                if (!copy) return fail("out of memory: tensor {} needs {}", result.name, format_bytes(size));
                step(source.bytes.data(), copy.get());
                source.release();
                return SharedBytes{{copy.get(), size}, copy};
            }};
}

StoredTensor rows_of_runs(const StoredTensor& matrix, std::string name, int64_t runs, int64_t first, int64_t count) {
    const int64_t run_bytes = matrix.byte_size() / runs, row_bytes = matrix.byte_size() / matrix.shape[0];
    return followed_by(matrix, {std::move(name), matrix.format, {runs, count, matrix.shape[1]}},
                       [=](const std::byte* from, std::byte* to) {
                           for (int64_t run = 0; run < runs; run++)
                               to = std::copy_n(from + run * run_bytes + first * row_bytes, count * row_bytes, to);
                       });
}

StoredTensor transposed(const StoredTensor& tensor) {
    const int64_t rows = tensor.shape.end()[-2], columns = tensor.shape.back();
    const int64_t all_bytes = tensor.byte_size(), matrix_bytes = stored_bytes(tensor.format, rows * columns);
    const auto kernel = tensor.format == Format::f32 ? transpose_elements<4> : transpose_elements<2>;
    TensorInfo result = {tensor.name, tensor.format, tensor.shape};
    std::swap(result.shape.end()[-2], result.shape.back());
    return followed_by(tensor, result, [=](const std::byte* from, std::byte* to) {
        for (int64_t at = 0; at < all_bytes; at += matrix_bytes) kernel(from + at, to + at, rows, columns);
    });
}

Result<StoredTensor> convert_tensor(const std::string& name, const RawTensor& raw, const std::string& target,
                                    Transform transform, int64_t head_size) {
    if (transform == Transform::indices) return narrowed(name, raw, target);
    if (raw.type != "F32" && raw.type != "F16" && raw.type != "BF16")
        return fail("tensor {} has type {}; Skiff reads F32, F16 and BF16", name, printable(raw.type));
    TensorInfo source = {name, find_format(raw.type)->format, raw.shape};
    if (transform == Transform::depthwise && raw.shape.size() == 3 && raw.shape[1] == 1)
        source.shape = {raw.shape[0], raw.shape[2]};
    SKIFF_TRY(check_bytes(source, raw));
    const bool is_vector = source.shape.size() == 1;
    if ((!is_vector && source.shape.size() != 2) || source.elements() == 0)
        return fail("tensor {} should be a vector or a matrix, and not empty", name);

    StoredTensor tensor = tensor_from_bytes({target, source.format, source.shape}, raw.bytes);
    if (transform == Transform::transpose && !is_vector) tensor = transposed(tensor);
    if (transform == Transform::interleave_heads) {
        if (raw.shape[0] % head_size != 0)
            return fail("tensor {} has {} rows, which is not a whole number of heads of {}", name, raw.shape[0],
                        head_size);
        tensor = interleaved(tensor, head_size);
    }
    if (transform == Transform::plus_one) tensor = mapped(tensor, [](float value) { return value + 1; });
    if (transform == Transform::negative_exp) tensor = mapped(tensor, [](float value) { return -std::exp(value); });
    const bool needs_f32 = is_vector || transform == Transform::widen || transform == Transform::depthwise;
    if (needs_f32 && tensor.format != Format::f32) tensor = widened(tensor);
    return tensor;
}

}  // namespace skiff::hf
