#include "gguf/writer.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <set>

#include "base/files.h"
#include "base/numeric.h"
#include "formats/file_order.h"
#include "gguf/layout.h"

namespace skiff {
namespace {

using namespace gguf;
using Tensors = std::span<const StoredTensor>;

Status check_name(std::string_view name) {
    if (name.empty() || name.size() > max_name_bytes)
        return fail("the name \"{}\" must have 1 to {} bytes", printable(name), max_name_bytes);
    return {};
}

// Refuses what the reader would refuse.
Status check_contents(const Metadata& metadata, Tensors tensors) {
    if (metadata.entries().size() > max_keys || tensors.size() > max_tensors)
        return fail("a GGUF holds at most {} keys and {} tensors", max_keys, max_tensors);
    for (const auto& [key, value] : metadata.entries()) {
        SKIFF_TRY(check_name(key));
        if (value.count > max_array_elements) return fail("{} has more than {} elements", key, max_array_elements);
    }
    std::set<std::string_view> names;
    for (const StoredTensor& tensor : tensors) {
        SKIFF_TRY(check_name(tensor.name));
        SKIFF_TRY(check_shape(tensor));
        if (tensor.shape.size() > max_dimensions)
            return fail("tensor {} has {} dimensions; GGUF allows {}", tensor.name, tensor.shape.size(),
                        max_dimensions);
        if (!names.insert(tensor.name).second) return fail("tensor {} appears twice", tensor.name);
    }
    return {};
}

std::vector<Tensors> divide(Tensors tensors, SplitLimits limits) {
    std::vector<Tensors> parts;
    for (size_t i = 0; i + 1 < limits.part_tensors.size(); i++) {
        parts.push_back(tensors.first(std::min<size_t>(limits.part_tensors[i], tensors.size())));
        tensors = tensors.subspan(parts.back().size());
    }
    int64_t count = 0, bytes = 0;
    while (count < std::ssize(tensors)) {
        bytes += tensors[count].byte_size();
        const bool full = count == limits.max_tensors && limits.max_tensors > 0;
        if (count > 0 && (full || (limits.max_bytes > 0 && bytes > limits.max_bytes))) {
            parts.push_back(tensors.first(count));
            tensors = tensors.subspan(count);
            count = bytes = 0;
        } else {
            count++;
        }
    }
    parts.push_back(tensors);
    return parts;
}

// The first part carries the model's keys. Split keys that came from the model's earlier files no longer hold.
Metadata part_metadata(const Metadata& model, size_t index, size_t count, size_t total_tensors) {
    Metadata part;
    for (const auto& [key, value] : model.entries()) {
        const bool stale = key == part_index_key || key == part_count_key || key == total_tensors_key;
        if (index == 0 && !stale) part.set(key, value);
    }
    if (count > 1) {
        part.set(part_index_key, static_cast<uint16_t>(index));
        part.set(part_count_key, static_cast<uint16_t>(count));
        part.set(total_tensors_key, static_cast<int32_t>(total_tensors));
    }
    return part;
}

std::string encode_header(const Metadata& metadata, Tensors tensors, int64_t alignment) {
    std::string out(magic);
    append_number<uint32_t>(out, 3);
    append_number<uint64_t>(out, tensors.size());
    append_number<uint64_t>(out, metadata.entries().size());
    for (const auto& [key, value] : metadata.entries()) {
        append_string(out, key);
        if (value.is_array) append_number(out, array_type_id);
        append_number(out, value.type);
        if (value.is_array) append_number<uint64_t>(out, value.count);
        out += as_text(value.elements.bytes);
    }
    uint64_t offset = 0;
    for (const StoredTensor& tensor : tensors) {
        append_string(out, tensor.name);
        append_number<uint32_t>(out, tensor.shape.size());
        for (size_t axis = tensor.shape.size(); axis-- > 0;) append_number(out, tensor.shape[axis]);
        append_number(out, tensor.format);
        append_number(out, offset);
        offset += round_up(tensor.byte_size(), alignment);
    }
    return out;
}

Status write_padded(AtomicFile& file, std::span<const std::byte> bytes, int64_t alignment) {
    static constexpr std::array<std::byte, 4096> zeros = {};
    SKIFF_TRY(file.write(bytes));
    for (int64_t left = round_up(bytes.size(), alignment) - bytes.size(); left > 0; left -= std::ssize(zeros))
        SKIFF_TRY(file.write(std::span(zeros).first(std::min<size_t>(left, zeros.size()))));
    return {};
}

Result<AtomicFile> write_part(const std::string& path, const Metadata& metadata, Tensors tensors) {
    SKIFF_ASSIGN(const int64_t alignment, alignment_of(metadata));
    SKIFF_ASSIGN(AtomicFile file, AtomicFile::create(path));
    const std::string header = encode_header(metadata, tensors, alignment);
    SKIFF_TRY(write_padded(file, std::as_bytes(std::span(header)), alignment));
    for (const StoredTensor& tensor : tensors) {
        SKIFF_ASSIGN(const SharedBytes data, tensor.load());
        if (std::ssize(data.bytes) != tensor.byte_size())
            return fail("tensor {} has {} bytes, but its shape needs {}", tensor.name, data.bytes.size(),
                        tensor.byte_size());
        SKIFF_ASSIGN(const SharedBytes stored, with_file_order_swapped(tensor.format, data));
        SKIFF_TRY(write_padded(file, stored.bytes, alignment));
        data.release();
    }
    return file;
}

}  // namespace

std::vector<std::string> gguf_paths(const std::string& path, Tensors tensors, SplitLimits limits) {
    std::vector<std::string> paths(divide(tensors, limits).size(), path);
    const std::string prefix = path.ends_with(".gguf") ? path.substr(0, path.rfind('.')) : path;
    for (size_t i = 0; paths.size() > 1 && i < paths.size(); i++) paths[i] = part_path(prefix, i, paths.size());
    return paths;
}

Result<std::vector<std::string>> write_gguf(const std::string& path, const Metadata& metadata, Tensors tensors,
                                            SplitLimits limits) {
    SKIFF_TRY(check_contents(metadata, tensors));
    const std::vector<Tensors> parts = divide(tensors, limits);
    if (std::ssize(parts) > max_parts) return fail("{} parts are more than GGUF's {}", parts.size(), max_parts);

    std::vector<std::string> paths = gguf_paths(path, tensors, limits);
    std::vector<AtomicFile> files;
    for (size_t i = 0; i < parts.size(); i++) {
        const Metadata keys = part_metadata(metadata, i, parts.size(), tensors.size());
        SKIFF_ASSIGN(AtomicFile file, write_part(paths[i], keys, parts[i]));
        files.push_back(std::move(file));
    }
    for (size_t i = 0; i < files.size(); i++) {
        const Status committed = files[i].commit();
        if (committed) continue;
        while (i-- > 0) std::remove(paths[i].c_str());
        return committed.error();
    }
    return paths;
}

StoredTensor tensor_from_bytes(TensorInfo info, SharedBytes bytes) {
    return {std::move(info), [bytes = std::move(bytes)]() -> Result<SharedBytes> { return bytes; }};
}

}  // namespace skiff
