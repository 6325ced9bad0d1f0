#include "gguf/hf/safetensors.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "base/byte_order.h"
#include "formats/file_order.h"
#include "gguf/hf/json_file.h"
#include "gguf/layout.h"
#include "gguf/reader.h"

namespace skiff::hf {
namespace {

using nlohmann::json;

std::optional<std::vector<int64_t>> sizes_field(const json& entry, const char* key) {
    const auto is_size = [](const json& value) { return value.is_number_unsigned() && value.get<int64_t>() >= 0; };
    const auto found = entry.find(key);
    if (found == entry.end() || !found->is_array() || !std::all_of(found->begin(), found->end(), is_size))
        return std::nullopt;
    return found->get<std::vector<int64_t>>();
}

Result<RawTensor> parse_entry(const std::string& name, const json& entry, const SharedBytes& data) {
    const auto type = entry.find("dtype");
    const auto shape = sizes_field(entry, "shape"), range = sizes_field(entry, "data_offsets");
    if (type == entry.end() || !type->is_string() || !shape || !range || range->size() != 2 ||
        range->front() > range->back())
        return fail("the header's entry for tensor {} is malformed", printable(name));
    if (range->back() > std::ssize(data.bytes))
        return fail("the file is cut short or damaged: tensor {} ends at offset {}, but the data ends at {}",
                    printable(name), range->back(), data.bytes.size());
    return RawTensor{type->get<std::string>(), *shape, data.slice(range->front(), range->back() - range->front())};
}

// The format has no padding, so a gap means that the header does not describe this data.
Status check_tiling(const RawTensors& tensors, const SharedBytes& data) {
    std::multimap<const std::byte*, const RawTensors::value_type*> by_address;
    for (const auto& entry : tensors) {
        if (!entry.second.bytes.bytes.empty()) by_address.emplace(entry.second.bytes.bytes.data(), &entry);
    }
    const std::byte* end = data.bytes.data();
    for (const auto& [start, entry] : by_address) {
        if (start != end)
            return fail("tensor {} {} the one before it", printable(entry->first),
                        start < end ? "overlaps" : "leaves a gap after");
        end += entry->second.bytes.bytes.size();
    }
    const size_t left = data.bytes.size() - (end - data.bytes.data());
    if (left > 0) return fail("the last {} bytes belong to no tensor", left);
    return {};
}

Result<RawTensors> parse(const SharedBytes& file) {
    if (auto error = gguf::diagnose_failed_download(file.bytes)) return *error;
    constexpr size_t prefix = sizeof(uint64_t);
    const size_t size = file.bytes.size();
    if (size > prefix && file.bytes[prefix] != std::byte{'{'}) return fail("this is not a safetensors file");
    const uint64_t header_bytes = size < prefix ? 0 : load_little<uint64_t>(file.bytes.data());
    if (header_bytes == 0 || header_bytes > size - prefix)
        return fail("the file is cut short or damaged: its header does not fit its {} bytes", size);
    SKIFF_ASSIGN(const json header, parse_json_object(file.bytes.subspan(prefix, header_bytes)));

    const SharedBytes data = file.slice(prefix + header_bytes, size - prefix - header_bytes);
    RawTensors tensors;
    for (const auto& [name, entry] : header.get_ref<const json::object_t&>()) {
        if (name == "__metadata__") continue;
        SKIFF_ASSIGN(tensors[name], parse_entry(name, entry, data));
    }
    SKIFF_TRY(check_tiling(tensors, data));
    for (auto& [name, tensor] : tensors) {
        if (tensor.type != "F32") continue;
        SKIFF_ASSIGN(tensor.bytes, with_file_order_swapped(Format::f32, tensor.bytes));
    }
    return tensors;
}

Result<RawTensors> read_shards(const std::string& folder, const std::string& index_path) {
    SKIFF_ASSIGN(const json index, read_json_object(index_path));
    const auto weight_map = index.find("weight_map");
    if (weight_map == index.end() || !weight_map->is_object()) return fail("{} has no weight_map", index_path);

    std::set<std::string> seen;
    RawTensors tensors;
    for (const auto& [name, value] : weight_map->get_ref<const json::object_t&>()) {
        const std::string shard = value.is_string() ? value.get<std::string>() : "";
        if (shard.empty() || ("/" + shard).find("/../") != std::string::npos || printable(shard, 1024) != shard)
            return fail("{}: the shard of {} should be a file in the folder", index_path, printable(name));
        if (seen.insert(shard).second) {
            SKIFF_ASSIGN(RawTensors more, read_safetensors_file(fmt::format("{}/{}", folder, shard)));
            tensors.merge(more);
            if (!more.empty()) return fail("{}: tensor {} is in two shards", folder, printable(more.begin()->first));
        }
        if (!tensors.contains(name))
            return fail("{}: tensor {} is not in {}, where the index puts it", folder, printable(name), shard);
    }
    return tensors;
}

}  // namespace

Result<RawTensors> read_safetensors_file(const std::string& path) {
    SKIFF_ASSIGN(const auto file, MappedFile::open(path));
    auto tensors = parse(SharedBytes::in_file(file, 0, file->bytes().size()));
    if (!tensors) return tensors.error().within(path);
    return tensors;
}

Result<RawTensors> read_safetensors(const std::string& folder) {
    std::error_code ignored;
    const auto has = [&](const char* name) { return std::filesystem::exists(folder + name, ignored); };
    if (has("/model.safetensors")) return read_safetensors_file(folder + "/model.safetensors");
    if (has("/model.safetensors.index.json")) return read_shards(folder, folder + "/model.safetensors.index.json");
    if (has("/pytorch_model.bin") || has("/pytorch_model.bin.index.json"))
        return fail("{}: the weights are PyTorch pickles, which Skiff does not load; save them as safetensors", folder);
    return fail("{} has neither model.safetensors nor model.safetensors.index.json", folder);
}

}  // namespace skiff::hf
