#include "quantize/importance.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/byte_order.h"
#include "gguf/layout.h"
#include "gguf/writer.h"

namespace skiff::quantize {
namespace {

constexpr std::string_view sums_suffix = ".in_sum2", counts_suffix = ".counts";
constexpr std::string_view datasets_key = "imatrix.datasets", chunks_key = "imatrix.chunk_count",
                           chunk_tokens_key = "imatrix.chunk_size";

Result<Importance> read_gguf_kind(const ModelFile& file) {
    Importance importance;
    const Metadata& metadata = file.metadata();
    if (metadata.contains(datasets_key)) {
        SKIFF_ASSIGN(importance.datasets, metadata.get_strings(datasets_key));
    }
    SKIFF_ASSIGN(importance.chunks, metadata.get_int(chunks_key, 0));
    SKIFF_ASSIGN(importance.chunk_tokens, metadata.get_int(chunk_tokens_key, 0));
    for (const StoredTensor& sums : file.tensors()) {
        if (!sums.name.ends_with(sums_suffix)) continue;
        const std::string name = sums.name.substr(0, sums.name.size() - sums_suffix.size());
        const StoredTensor* counts = file.find(name + std::string(counts_suffix));
        if (!counts) return fail("{} has sums but no counts", printable(name));
        SKIFF_ASSIGN(importance.entries[name].sums, sums.load_floats());
        SKIFF_ASSIGN(importance.entries[name].counts, counts->load_floats());
    }
    return importance;
}

// A count of entries, each with a name, a number of calls and its sums. Then perhaps the chunks and the text's name.
class OldReader {
public:
    explicit OldReader(std::span<const std::byte> bytes) : rest_(bytes) {}

    Result<Importance> read() {
        Importance importance;
        SKIFF_ASSIGN(const int64_t entries, number());
        for (int64_t i = 0; i < entries; i++) {
            SKIFF_ASSIGN(const auto name, array(1));
            SKIFF_ASSIGN(const int64_t calls, number());
            SKIFF_ASSIGN(const auto sums, array(sizeof(float)));
            Importance::Entry& entry = importance.entries[std::string(gguf::as_text(name))];
            entry = {std::vector<float>(sums.size() / sizeof(float)),
                     {static_cast<float>(std::max<int64_t>(calls, 1))}};
            for (size_t at = 0; at < entry.sums.size(); at++)
                entry.sums[at] = load_little<float>(&sums[at * sizeof(float)]);
        }
        if (rest_.empty()) return importance;
        SKIFF_ASSIGN(importance.chunks, number());
        SKIFF_ASSIGN(const auto dataset, array(1));
        importance.datasets.emplace_back(gguf::as_text(dataset));
        return importance;
    }

private:
    Result<std::span<const std::byte>> take(size_t size) {
        if (size > rest_.size()) return fail("it is not an importance matrix, or is cut short");
        return std::exchange(rest_, rest_.subspan(size)).first(size);
    }
    Result<int64_t> number() {
        SKIFF_ASSIGN(const auto bytes, take(sizeof(uint32_t)));
        return load_little<uint32_t>(bytes.data());
    }
    Result<std::span<const std::byte>> array(size_t element_bytes) {
        SKIFF_ASSIGN(const int64_t count, number());
        return take(count * element_bytes);
    }

    std::span<const std::byte> rest_;
};

Status check_entries(const Importance& importance) {
    if (importance.entries.empty()) return fail("it is not an importance matrix: it has no entries");
    const auto usable = [](float value) { return std::isfinite(value) && value >= 0; };
    for (const auto& [name, entry] : importance.entries) {
        if (entry.sums.empty() || entry.counts.empty() || entry.sums.size() % entry.counts.size() != 0)
            return fail("{} has {} sums for {} counts", printable(name), entry.sums.size(), entry.counts.size());
        if (!std::ranges::all_of(entry.sums, usable) || !std::ranges::all_of(entry.counts, usable))
            return fail("the importance of {} is negative or not finite", printable(name));
    }
    return {};
}

}  // namespace

std::vector<float> Importance::Entry::means() const {
    std::vector<float> result(sums.size());
    const size_t columns = sums.size() / counts.size();
    for (size_t i = 0; i < sums.size(); i++) result[i] = counts[i / columns] >= 1 ? sums[i] / counts[i / columns] : 1;
    return result;
}

Result<Importance> read_importance(const std::string& path) {
    SKIFF_ASSIGN(const auto mapped, MappedFile::open(path));
    std::optional<ModelFile> file;
    if (gguf::as_text(mapped->bytes()).starts_with(gguf::magic)) {
        SKIFF_ASSIGN(file, ModelFile::open_gguf(path));
    }
    Result<Importance> importance = file ? read_gguf_kind(*file) : OldReader(mapped->bytes()).read();
    if (!importance) return importance.error().within(path);
    if (const Status checked = check_entries(*importance); !checked) return checked.error().within(path);
    return importance;
}

Status write_importance(const std::string& path, const Importance& importance) {
    SKIFF_TRY(check_entries(importance));
    Metadata metadata;
    metadata.set("general.type", "imatrix");
    metadata.set(datasets_key, importance.datasets);
    metadata.set(chunks_key, static_cast<uint32_t>(importance.chunks));
    metadata.set(chunk_tokens_key, static_cast<uint32_t>(importance.chunk_tokens));
    std::vector<StoredTensor> tensors;
    for (const auto& [name, entry] : importance.entries) {
        const int64_t matrices = std::ssize(entry.counts), columns = std::ssize(entry.sums) / matrices;
        tensors.push_back(tensor_from_bytes({name + std::string(sums_suffix), Format::f32, {matrices, columns}},
                                            SharedBytes::adopt(entry.sums)));
        tensors.push_back(tensor_from_bytes({name + std::string(counts_suffix), Format::f32, {matrices, 1}},
                                            SharedBytes::adopt(entry.counts)));
    }
    SKIFF_TRY(write_gguf(path, metadata, tensors));
    return {};
}

}  // namespace skiff::quantize
