#include "gguf/model_file.h"

#include <filesystem>

#include "base/strings.h"
#include "gguf/hf/folder.h"
#include "gguf/layout.h"
#include "gguf/reader.h"

namespace skiff {

int64_t TensorInfo::elements() const {
    int64_t product = 1;
    for (const int64_t length : shape) product *= length;
    return product;
}

Result<std::vector<float>> StoredTensor::load_floats() const {
    if (!can_decode(format))
        return fail("tensor {} has type {}, which Skiff cannot decode", printable(name), info(format).name);
    SKIFF_ASSIGN(const SharedBytes stored, load());
    std::vector<float> values(elements());
    decode(format, stored.bytes.data(), values);
    return values;
}

Result<ModelFile> ModelFile::open(const std::string& path) {
    std::error_code ignored;
    const bool is_folder = std::filesystem::is_directory(path, ignored);
    SKIFF_ASSIGN(gguf::Contents contents, is_folder ? hf::read_folder(path) : gguf::read_all_parts(path));
    SKIFF_ASSIGN(ModelFile file, create(path, std::move(contents.metadata), std::move(contents.tensors)));
    if (is_folder) file.folder_ = path;
    return file;
}

Result<ModelFile> ModelFile::open_gguf(const std::string& path, uint64_t offset) {
    SKIFF_ASSIGN(gguf::Contents contents, gguf::read_gguf(path, offset));
    return create(path, std::move(contents.metadata), std::move(contents.tensors));
}

Result<ModelFile> ModelFile::open_lazy(const std::string& name, const LazyFile& source) {
    Result<gguf::Contents> contents = gguf::read_gguf(source);
    if (!contents) return contents.error().within(name);
    if (const Result<int64_t> parts = contents->metadata.get_int(gguf::part_count_key, 1); parts && *parts > 1)
        return fail("{} is one of {} parts: join them with `skiff split --merge`", name, *parts);
    return create(name, std::move(contents->metadata), std::move(contents->tensors));
}

Result<ModelFile> ModelFile::create(const std::string& path, Metadata metadata, std::vector<StoredTensor> tensors) {
    ModelFile file;
    for (size_t i = 0; i < tensors.size(); i++) {
        if (!file.index_.emplace(tensors[i].name, i).second)
            return fail("{}: tensor {} appears twice", path, printable(tensors[i].name));
    }
    file.metadata_ = std::move(metadata);
    file.tensors_ = std::move(tensors);
    return file;
}

const StoredTensor* ModelFile::find(std::string_view name) const {
    const auto found = index_.find(name);
    return found == index_.end() ? nullptr : &tensors_[found->second];
}

}  // namespace skiff
