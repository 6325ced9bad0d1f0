#include "gguf/hf/prediction_head.h"

#include <algorithm>
#include <cctype>

#include "gguf/hf/convert.h"

namespace skiff::hf {
namespace {

std::string in_layer(uint32_t layer, std::string_view rest) { return fmt::format("layers.{}.{}", layer, rest); }

bool remove_start(std::string_view& name, std::string_view start) {
    const bool found = name.starts_with(start);
    if (found) name.remove_prefix(start.size());
    return found;
}

}  // namespace

RawTensors take_head(RawTensors& tensors, const HeadPlace& place, std::string_view prefix, uint32_t layer) {
    RawTensors head;
    for (auto at = tensors.begin(); at != tensors.end();) {
        std::string_view name = at->first;
        remove_start(name, prefix);
        if (!remove_start(name, place.root)) {
            ++at;
            continue;
        }
        const bool is_numbered = name.starts_with("layers.") || (!name.empty() && std::isdigit(uint8_t(name[0])));
        if (remove_start(name, place.block) || !is_numbered) head[in_layer(layer, name)] = at->second;
        at = tensors.erase(at);
    }
    // Other kinds of drafter lie in the same place.
    return head.contains(in_layer(layer, place.projection[0] + ".weight")) ? head : RawTensors();
}

Status join_projection(RawTensors& head, const HeadPlace& place, uint32_t layer) {
    std::vector<RawTensor> parts;
    for (const std::string& part : place.projection) {
        const auto node = head.extract(in_layer(layer, part + ".weight"));
        if (!node) return fail("tensor {}.weight is missing", part);
        SKIFF_TRY(convert_tensor(part, node.mapped(), part, Transform::none, 0));
        parts.push_back(node.mapped());
    }
    RawTensor joined = parts[0];
    if (parts.size() > 1) {
        if (joined.shape.size() != 2 || parts[1].shape != joined.shape || parts[1].type != joined.type)
            return fail("{} and {} are not matrices of one shape and type", place.projection[0], place.projection[1]);
        const size_t size = joined.bytes.bytes.size(), row_bytes = size / joined.shape[0];
        std::vector<std::byte> bytes;
        bytes.reserve(2 * size);
        for (size_t first = 0; first < size; first += row_bytes)
            for (const RawTensor& part : parts)
                std::ranges::copy(part.bytes.bytes.subspan(first, row_bytes), std::back_inserter(bytes));
        joined.shape[1] *= 2;
        joined.bytes = SharedBytes::adopt(std::move(bytes));
    }
    head[in_layer(layer, "eh_proj.weight")] = std::move(joined);
    return {};
}

void describe_head(const HeadPlace& place, Description& model) {
    model.set("block_count", model.layers + 1);
    model.set("nextn_predict_layers", uint32_t{1});
    for (const auto& [key, value] :
         {std::pair("attention.recurrent_layers", 0u), {"attention.compress_ratios", place.compress_ratio}}) {
        const Result<std::vector<int64_t>> stated =
            model.metadata.get_ints(fmt::format("{}.{}", model.architecture, key));
        if (!stated || stated->size() != model.layers) continue;
        std::vector<uint32_t> longer(stated->begin(), stated->end());
        longer.push_back(value);
        model.set(key, longer);
    }
}

}  // namespace skiff::hf
