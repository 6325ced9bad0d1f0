// Files of tensors.
#include "base/strings.h"
#include "capi/source.h"
#include "capi/tensor.h"
#include "gguf/writer.h"
#include "tensor/files.h"

using namespace skiff;
using namespace skiff::capi;

struct skiff_file : ProcessBound {
    std::string path;
    tensor::NamedTensors tensors;
    std::vector<const char*> names;
    skiff_file_info info;
};

skiff_status skiff_file_open(const char* source, skiff_file** file) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(file, "file"));
        SKIFF_TRY(require(source, "source"));
        StopCheck never;
        const Result<std::string> path = locate_source(source, false, never);
        SKIFF_TRY(outcome_of(path, SKIFF_ERROR_LOAD));
        Result<tensor::NamedTensors> tensors = tensor::read_tensors(*path);
        SKIFF_TRY(outcome_of(tensors, SKIFF_ERROR_LOAD));
        std::unique_ptr<skiff_file> opened(new skiff_file{{}, *path, *std::move(tensors)});
        for (const auto& entry : opened->tensors) opened->names.push_back(entry.first.c_str());
        opened->info = {opened->path.c_str(), opened->names.data(), opened->names.size()};
        *file = opened.release();
        return {};
    });
}

void skiff_file_free(skiff_file* file) { free_unless_inherited(file); }

const skiff_file_info* skiff_file_describe(const skiff_file* file) { return file ? &file->info : nullptr; }

skiff_status skiff_file_get(const skiff_file* file, const char* name, skiff_tensor** tensor) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(clear_result(tensor, "tensor"));
        SKIFF_TRY(require(file, "file"));
        SKIFF_TRY(require(name, "name"));
        const auto found = file->tensors.find(std::string_view(name));
        if (found == file->tensors.end()) return fail("{} has no tensor '{}'", file->path, printable(name));
        if (!found->second) return {found->second.error().within(printable(name)), SKIFF_ERROR_LOAD};
        *tensor = new skiff_tensor(*found->second);
        return {};
    });
}

skiff_status skiff_file_save(const char* path, const char* const* names, const skiff_tensor* const* tensors,
                             size_t count) {
    return guarded([&]() -> Outcome {
        SKIFF_TRY(require(path, "path"));
        SKIFF_TRY(read_array(names, count, "names"));
        SKIFF_ASSIGN(const auto given, read_tensor_list(tensors, count, "tensors"));
        std::vector<StoredTensor> stored;
        for (size_t i = 0; i < count; i++) {
            SKIFF_TRY(require(names[i], fmt::format("names[{}]", i)));
            stored.push_back(tensor::as_stored(names[i], given[i]));
        }
        return outcome_of(write_gguf(path, {}, stored), SKIFF_ERROR_ARGUMENT);
    });
}
