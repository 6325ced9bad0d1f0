#include <filesystem>

#include "gguf/layout.h"
#include "gguf/reader.h"

namespace skiff::gguf {
namespace {

struct PartLabel {
    int64_t index;
    int64_t count;
    int64_t total_tensors;
};

Result<PartLabel> read_label(const Metadata& metadata) {
    PartLabel label = {};
    SKIFF_ASSIGN(label.count, metadata.get_int(part_count_key, 1));
    // Tools that merge parts leave a count of 0 behind.
    if (label.count == 0 || label.count == 1) return PartLabel{.index = 0, .count = 1};
    SKIFF_ASSIGN(label.index, metadata.get_int(part_index_key));
    SKIFF_ASSIGN(label.total_tensors, metadata.get_int(total_tensors_key));
    if (label.index < 0 || label.index >= label.count || label.count > max_parts)
        return fail("the header is damaged: {} is {} and {} is {}", part_index_key, label.index, part_count_key,
                    label.count);
    return label;
}

Result<Contents> read_part(const std::string& path, const PartLabel& expected) {
    if (std::error_code ignored; !std::filesystem::exists(path, ignored))
        return fail("part {} of {} is missing: {}", expected.index + 1, expected.count, path);
    SKIFF_ASSIGN(Contents part, read_gguf(path, 0));
    const auto label = read_label(part.metadata);
    if (!label) return label.error().within(path);
    if (label->index != expected.index || label->count != expected.count)
        return fail("{} should be part {} of {}, but says it is part {} of {}", path, expected.index + 1,
                    expected.count, label->index + 1, label->count);
    if (label->total_tensors != expected.total_tensors)
        return fail("{} is part of another model: one of {} tensors, not {}", path, label->total_tensors,
                    expected.total_tensors);
    return part;
}

}  // namespace

Result<Contents> read_all_parts(const std::string& path) {
    SKIFF_ASSIGN(Contents given, read_gguf(path, 0));
    const auto label = read_label(given.metadata);
    if (!label) return label.error().within(path);
    if (label->count == 1) return given;

    const std::string suffix = part_path("", label->index, label->count);
    if (!path.ends_with(suffix))
        return fail("{} is part {} of {}, so its name must end in {} for the others to be found", path,
                    label->index + 1, label->count, suffix);
    const std::string prefix = path.substr(0, path.size() - suffix.size());

    Contents whole;
    for (int64_t index = 0; index < label->count; index++) {
        SKIFF_ASSIGN(Contents part,
                     read_part(part_path(prefix, index, label->count), {index, label->count, label->total_tensors}));
        if (index == 0) whole.metadata = std::move(part.metadata);
        for (StoredTensor& tensor : part.tensors) whole.tensors.push_back(std::move(tensor));
    }
    if (std::ssize(whole.tensors) != label->total_tensors)
        return fail("{}: the parts hold {} tensors, but should hold {}; they may be from different models", path,
                    whole.tensors.size(), label->total_tensors);
    return whole;
}

}  // namespace skiff::gguf
