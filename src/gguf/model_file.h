// A model on disk. Whatever its files are, it shows GGUF's keys, tensor names and row order.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/mapped_file.h"
#include "base/result.h"
#include "formats/format.h"
#include "gguf/metadata.h"

namespace skiff {

struct TensorInfo {
    std::string name;
    Format format;               // any type that GGUF defines; see can_decode()
    std::vector<int64_t> shape;  // slowest dimension first, which is the reverse of the order in a GGUF file

    int64_t elements() const;
    int64_t byte_size() const { return stored_bytes(format, elements()); }
};

struct StoredTensor : TensorInfo {
    // The bytes: a view of the mapped file, or a fresh copy where they must be rearranged. They may be unaligned,
    // and they outlive the ModelFile. Safe to call from several threads.
    std::function<Result<SharedBytes>()> load;

    // The values of a tensor whose format can_decode().
    Result<std::vector<float>> load_floats() const;
};

// A file whose bytes are asked for as they are needed.
struct LazyFile {
    uint64_t size;
    std::function<Result<SharedBytes>(uint64_t offset, uint64_t count)> read;
};

class ModelFile {
public:
    // A GGUF file, any part of a split GGUF, or a Hugging Face folder.
    static Result<ModelFile> open(const std::string& path);

    // One GGUF that starts `offset` bytes into a file.
    static Result<ModelFile> open_gguf(const std::string& path, uint64_t offset = 0);

    // A whole GGUF that cannot be mapped. Only its header is read now. `name` is for messages.
    static Result<ModelFile> open_lazy(const std::string& name, const LazyFile& source);

    const Metadata& metadata() const { return metadata_; }

    // Set for a Hugging Face folder, whose tokenizer is in files of its own and not in the metadata.
    const std::optional<std::string>& folder() const { return folder_; }

    const std::vector<StoredTensor>& tensors() const { return tensors_; }
    const StoredTensor* find(std::string_view name) const;

private:
    static Result<ModelFile> create(const std::string& path, Metadata metadata, std::vector<StoredTensor> tensors);

    Metadata metadata_;
    std::optional<std::string> folder_;
    std::vector<StoredTensor> tensors_;
    std::map<std::string, size_t, std::less<>> index_;
};

}  // namespace skiff
