#include "engine/trace.h"

#include <algorithm>

#include "base/strings.h"
#include "engine/joined_tensors.h"
#include "layers/basic.h"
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
        if (!stored) return find_joined_part(file_, name);
        return SourceTensor{stored->format, stored->shape, stored->load};
    }

private:
    const ModelFile& file_;
};

// A model whose prediction head lies in a second file. That one only adds blocks, and cannot change the model.
class SourceWithHead : public FileSource {
public:
    SourceWithHead(const ModelFile& file, const ModelFile& head, std::string head_prefix)
        : FileSource(file), head_(head), head_prefix_(std::move(head_prefix)) {}

    bool has_key(std::string_view key) const override { return counts_blocks(key) || FileSource::has_key(key); }
    Result<int64_t> integer(std::string_view key) const override {
        return counts_blocks(key) ? head_.integer(key) : FileSource::integer(key);
    }
    Result<std::vector<int64_t>> integers(std::string_view key) const override {
        return extended(FileSource::integers(key), head_.integers(key));
    }
    Result<std::vector<float>> numbers(std::string_view key) const override {
        return extended(FileSource::numbers(key), head_.numbers(key));
    }
    std::optional<SourceTensor> tensor(std::string_view name) const override {
        if (!name.starts_with(head_prefix_)) return FileSource::tensor(name);
        if (std::optional<SourceTensor> own = head_.tensor(name)) return own;
        // A head that is alone in its file may keep the weights that join its streams where a model would.
        const std::string joining = head_prefix_ + "nextn.hc_head";
        if (!name.starts_with(joining)) return std::nullopt;
        return head_.tensor(fmt::format("output_hc{}", name.substr(joining.size())));
    }

private:
    // A setting with a value for each block has the head's only in the head's file.
    template <class T>
    static Result<std::vector<T>> extended(Result<std::vector<T>> own, const Result<std::vector<T>>& head) {
        if (own && head && head->size() > own->size())
            own->insert(own->end(), head->begin() + own->size(), head->end());
        return own;
    }

    static bool counts_blocks(std::string_view key) {
        return key.ends_with(".block_count") || key.ends_with(".nextn_predict_layers");
    }

    FileSource head_;
    std::string head_prefix_;
};

Result<int64_t> main_blocks(const ModelFile& file, const std::string& family) {
    SKIFF_ASSIGN(const int64_t all, file.metadata().get_int(family + ".block_count"));
    SKIFF_ASSIGN(const int64_t extra, file.metadata().get_int(family + ".nextn_predict_layers", 0));
    return extra >= 0 && extra < all ? all - extra : 0;
}

Result<TracedModel> trace_with_head(const ModelFile& file, const ModelFile& head, const std::string& family,
                                    CacheFormats formats, Task task) {
    SKIFF_ASSIGN(const std::string head_family, FileSource(head).word("general.architecture"));
    if (head_family != family) return fail("the prediction head is for a {} model, not for {}", head_family, family);
    if (!head.metadata().contains(family + ".nextn_predict_layers"))
        return fail("the draft model has no multi-token-prediction head");
    SKIFF_ASSIGN(const int64_t blocks, main_blocks(file, family));
    SKIFF_ASSIGN(const int64_t head_blocks, main_blocks(head, family));
    if (head_blocks != blocks)
        return fail("the prediction head is for a model of {} blocks, not of {}", head_blocks, blocks);
    return trace_model(SourceWithHead(file, head, block_prefix(blocks)), family, formats, task);
}

// Running without a tensor that the model was trained with would give wrong answers and no sign of it.
Status check_all_used(const ModelFile& file, const TracedModel& traced, std::string_view family) {
    for (const StoredTensor& tensor : file.tensors()) {
        const auto covers = [&](const std::string& prefix) { return tensor.name.starts_with(prefix); };
        const auto is_read = [&](const std::string& part) { return !file.find(part) && traced.tensors.contains(part); };
        if (const auto parts = joined_part_names(tensor.name); !parts.empty() && std::ranges::all_of(parts, is_read))
            continue;
        if (!traced.tensors.contains(tensor.name) && std::ranges::none_of(traced.ignored_prefixes, covers))
            return fail("tensor {} has no use in a {} model with these settings", printable(tensor.name), family);
    }
    return {};
}

Result<TracedModel> attach_file(TracedModel target, const ModelFile& drafter, CacheFormats formats) {
    SKIFF_ASSIGN(TracedModel traced, attach_dflash(std::move(target), FileSource(drafter), formats));
    SKIFF_TRY(check_all_used(drafter, traced, dflash_family));
    return traced;
}

}  // namespace

Result<TracedModel> trace_file(const ModelFile& file, CacheFormats formats, Task task, const ModelFile* attached) {
    if (file.tensors().empty()) return fail("the file has no tensors, so it is not a model that can run");
    const FileSource source(file);
    SKIFF_ASSIGN(const std::string family, source.word("general.architecture"));
    if (family == dflash_family) return fail("a DFlash drafter cannot run alone: give it to its model with -md");
    SKIFF_ASSIGN(TracedModel traced, task.prediction_head && attached
                                         ? trace_with_head(file, *attached, family, formats, task)
                                         : trace_model(source, family, formats, task));
    SKIFF_TRY(check_all_used(file, traced, family));
    if (task.prediction_head && !traced.model.draft)
        return fail("Skiff runs no multi-token-prediction head for {} models", family);
    if (task.prediction_head || !attached) return traced;
    Result<TracedModel> joined = attach_file(std::move(traced), *attached, formats);
    if (!joined) return joined.error().within("the draft model");
    return joined;
}

}  // namespace skiff
