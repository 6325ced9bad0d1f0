#include "tensor/files.h"

#include <filesystem>

#include "base/byte_order.h"
#include "base/strings.h"
#include "formats/file_order.h"
#include "gguf/hf/safetensors.h"

namespace skiff::tensor {
namespace {

Result<SharedBytes> narrowed(const SharedBytes& wide) {
    std::vector<int32_t> values(wide.bytes.size() / sizeof(int64_t));
    for (size_t i = 0; i < values.size(); i++) {
        const auto value = load_little<int64_t>(&wide.bytes[i * sizeof(int64_t)]);
        if (!std::in_range<int32_t>(value)) return fail("the integer {} does not fit in i32", value);
        values[i] = static_cast<int32_t>(value);
    }
    return SharedBytes::adopt(std::move(values));
}

Result<Tensor> from_raw(const hf::RawTensor& raw) {
    const bool is_wide = raw.type == "I64";
    const FormatInfo* known = find_format(is_wide ? "i32" : raw.type);
    if (!known) return fail("a tensor cannot have the type {}", printable(raw.type));
    const Type type = {known->format, raw.shape};
    SKIFF_TRY(type.check());
    if (type.bytes() * (is_wide ? 2 : 1) != std::ssize(raw.bytes.bytes))
        return fail("it has {} bytes, which is not {}", raw.bytes.bytes.size(), to_string(type));
    return Tensor::holding(type, WeightLoader([raw, is_wide]() -> Result<SharedBytes> {
                               if (is_wide) return narrowed(raw.bytes);
                               return raw.type == "I32" ? with_file_order_swapped(Format::i32, raw.bytes) : raw.bytes;
                           }));
}

}  // namespace

Result<Tensor> from_stored(const StoredTensor& stored) {
    const Type type = {stored.format, stored.shape};
    SKIFF_TRY(type.check());
    return Tensor::holding(type, stored.load);
}

StoredTensor as_stored(std::string name, const Tensor& tensor) {
    const Type& type = tensor.type();
    return {{std::move(name), type.format, type.sizes.empty() ? Sizes{1} : type.sizes},
            [tensor] { return tensor.read(); }};
}

Result<NamedTensors> read_tensors(const std::string& path) {
    NamedTensors tensors;
    std::error_code ignored;
    const bool is_folder = std::filesystem::is_directory(path, ignored);
    if (is_folder || to_lower_ascii(path).ends_with(".safetensors")) {
        SKIFF_ASSIGN(const hf::RawTensors all,
                     is_folder ? hf::read_safetensors(path) : hf::read_safetensors_file(path));
        for (const auto& [name, raw] : all) tensors.emplace(name, from_raw(raw));
        return tensors;
    }
    SKIFF_ASSIGN(const ModelFile file, ModelFile::open(path));
    for (const StoredTensor& stored : file.tensors()) tensors.emplace(stored.name, from_stored(stored));
    return tensors;
}

}  // namespace skiff::tensor
