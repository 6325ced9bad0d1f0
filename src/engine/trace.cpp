#include "engine/trace.h"

#include <algorithm>

#include "base/strings.h"
#include "models/families.h"

namespace skiff {
namespace {

class FileSource : public ModelSource {
public:
    explicit FileSource(const ModelFile& file) : file_(file) {}

    bool has_key(std::string_view key) const override { return file_.metadata().contains(key); }
    Result<int64_t> integer(std::string_view key) const override { return file_.metadata().get_int(key); }
    Result<float> number(std::string_view key) const override { return file_.metadata().get_float(key); }

    Result<std::vector<int64_t>> integers(std::string_view key) const override {
        return file_.metadata().get_ints(key);
    }
    Result<std::vector<float>> numbers(std::string_view key) const override { return file_.metadata().get_floats(key); }

    bool is_array(std::string_view key) const override {
        const MetadataValue* value = file_.metadata().find(key);
        return value && value->is_array;
    }

    Result<std::string> word(std::string_view key) const override {
        SKIFF_ASSIGN(const std::string text, file_.metadata().get_string(key));
        return printable(text);
    }

    std::optional<SourceTensor> tensor(std::string_view name) const override {
        const StoredTensor* stored = file_.find(name);
        if (!stored) return std::nullopt;
        return SourceTensor{stored->format, stored->shape, stored->load};
    }

private:
    const ModelFile& file_;
};

}  // namespace

Result<TracedModel> trace_file(const ModelFile& file, CacheFormats formats, Task task) {
    if (file.tensors().empty()) return fail("the file has no tensors, so it is not a model that can run");
    const FileSource source(file);
    SKIFF_ASSIGN(const std::string family, source.word("general.architecture"));
    SKIFF_ASSIGN(TracedModel traced, trace_model(source, family, formats, task));
    // Running without a tensor that the model was trained with would give wrong answers and no sign of it.
    for (const StoredTensor& tensor : file.tensors()) {
        const auto covers = [&](const std::string& prefix) { return tensor.name.starts_with(prefix); };
        if (!traced.tensors.contains(tensor.name) && std::ranges::none_of(traced.ignored_prefixes, covers))
            return fail("tensor {} has no use in a {} model with these settings", printable(tensor.name), family);
    }
    return traced;
}

}  // namespace skiff
