#include "engine/adapters.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>

#include "base/byte_order.h"
#include "base/crc64.h"
#include "base/strings.h"
#include "engine/low_rank.h"
#include "engine/state_file.h"

namespace skiff {
namespace {

constexpr std::string_view alpha_key = "adapter.lora.alpha";
constexpr std::string_view first_suffix = ".lora_a", second_suffix = ".lora_b";

Status check_adapter_kind(const Metadata& adapter, const Metadata& model) {
    SKIFF_ASSIGN(const std::string type, adapter.get_string("general.type", ""));
    if (type != "adapter") return fail("it is not an adapter, since its general.type is not 'adapter'");
    SKIFF_ASSIGN(const std::string method, adapter.get_string("adapter.type"));
    if (method != "lora") return fail("its adapter.type is '{}': Skiff knows lora", printable(method));
    if (adapter.contains("adapter.alora.invocation_tokens"))
        return fail("it is an activated LoRA, which is not supported");
    SKIFF_ASSIGN(const std::string family, adapter.get_string("general.architecture"));
    SKIFF_ASSIGN(const std::string own, model.get_string("general.architecture"));
    if (family != own) return fail("it is for a {} model, not for {}", printable(family), printable(own));
    return {};
}

std::string shape_text(const std::vector<int64_t>& shape) { return to_string(Shape(shape.begin(), shape.end())); }

// Always of three axes.
std::vector<int64_t> as_stack(std::vector<int64_t> shape) {
    while (shape.size() > 3 && shape[0] == 1) shape.erase(shape.begin());
    while (shape.size() < 3) shape.insert(shape.begin(), 1);
    return shape;
}

// An adapter may carry a copy of the model's RoPE factors, which its converter computed with other rounding.
Status check_unchanged(const StoredTensor& stored, const StoredTensor& tuned) {
    SKIFF_ASSIGN(const std::vector<float> from, stored.load_floats());
    if (tuned.elements() == stored.elements()) {
        SKIFF_ASSIGN(const std::vector<float> to, tuned.load_floats());
        const auto is_near = [](float a, float b) { return std::abs(a - b) <= 1e-4f * std::abs(a); };
        if (std::ranges::equal(from, to, is_near)) return {};
    }
    return fail("its {} differs from the model's, and an adapter cannot change that tensor", printable(tuned.name));
}

class AdapterReader {
public:
    AdapterReader(TracedModel& traced, const ModelFile& model) : traced_(traced), model_(model) {
        for (const RowOrigin& origin : traced.origins) origins_.emplace(origin.tensor, &origin);
    }

    Status read(const Adapter& adapter) {
        const ModelFile& file = *adapter.file;
        SKIFF_TRY(check_adapter_kind(file.metadata(), model_.metadata()));
        SKIFF_ASSIGN(const float alpha, file.metadata().get_float(alpha_key, 0));
        if (!std::isfinite(alpha * adapter.scale)) return fail("its scale or its {} is not finite", alpha_key);
        if (file.tensors().empty()) return fail("it has no tensors");
        for (const StoredTensor& tensor : file.tensors()) {
            if (!can_decode(tensor.format) || tensor.elements() == 0)
                return fail("tensor {} is empty, or of a type that Skiff cannot decode", printable(tensor.name));
            const bool is_first = tensor.name.ends_with(first_suffix);
            if (!is_first && !tensor.name.ends_with(second_suffix)) {
                SKIFF_TRY(blend_vector(tensor, adapter.scale));
                continue;
            }
            const std::string name = tensor.name.substr(0, tensor.name.size() - first_suffix.size());
            const std::string other = name + std::string(is_first ? second_suffix : first_suffix);
            const StoredTensor* partner = file.find(other);
            if (!partner) return fail("tensor {} is missing", printable(other));
            if (is_first) SKIFF_TRY(read_pair(name, tensor, *partner, alpha, adapter.scale));
        }
        return {};
    }

    const std::vector<LowRankChange>& changes() const { return changes_; }

private:
    Status read_pair(const std::string& name, const StoredTensor& a, const StoredTensor& b, float alpha, float scale) {
        // Where one tensor is both, the embeddings and the output are still adapted apart, as they were trained.
        const bool is_tied_output = name == "output.weight" && !model_.find(name);
        if (is_tied_output && traced_.vocabulary_size) return {};  // no logits are wanted
        const auto [first, end] = origins_.equal_range(is_tied_output ? "token_embd.weight" : name);
        if (first == end) {
            if (is_idle(name)) return {};
            return fail("it adapts {}, which is no matrix of this model", printable(name));
        }
        // A table of tokens has a row of the first factor for each token, and the second one transposed.
        const bool is_table = name.ends_with("token_embd.weight");
        LowRankChange change = {.left = is_table ? a : b, .right = is_table ? b : a, .is_table = is_table};
        const std::vector<int64_t> whole = as_stack(first->second->shape), left = as_stack(change.left.shape);
        std::vector<int64_t> right = as_stack(change.right.shape);
        if (is_table) std::swap(right[1], right[2]);
        change.rank = left.back();
        // Axes of one element may lie anywhere in the model's file, but the factors must match the matrices in use.
        const int64_t columns = input_type(first->second->input).size(first->second->transposed ? -2 : -1);
        if (whole.size() != 3 || whole[2] != columns || left != std::vector{whole[0], whole[1], change.rank} ||
            right != std::vector{whole[0], change.rank, whole[2]})
            return fail("factors of {} and {} do not fit {}, which is {}: is it for another model?",
                        shape_text(a.shape), shape_text(b.shape), name, shape_text(first->second->shape));
        SKIFF_ASSIGN(change.scales, later_factors(name, whole[0]));
        for (float& factor : change.scales)
            factor = scale * (alpha != 0 ? alpha / static_cast<float>(change.rank) : 1) / factor;
        for (auto origin = first; origin != end && scale != 0; ++origin) {
            change.origin = *origin->second;
            changes_.push_back(change);
        }
        return {};
    }

    // Such as a prediction head that does not run, or the output matrix when embeddings are wanted.
    bool is_idle(const std::string& name) const {
        const auto covers = [&](const std::string& prefix) { return name.starts_with(prefix); };
        if (!model_.find(name) || !inputs_of(name).empty() || traced_.built_in.contains(name)) return false;
        return traced_.tensors.contains(name) || std::ranges::any_of(traced_.ignored_prefixes, covers);
    }

    // A tensor is one input, or is cut into NAME[0] and so on.
    std::vector<size_t> inputs_of(const std::string& name) const {
        const std::vector<Graph::Input>& inputs = traced_.model.graph.inputs();
        const std::string part = name + "[";
        std::vector<size_t> found;
        for (size_t i = 0; i < inputs.size(); i++)
            if (inputs[i].name == name || inputs[i].name.starts_with(part)) found.push_back(i);
        return found;
    }

    const TensorType& input_type(size_t input) const { return traced_.model.graph.inputs()[input].value.type; }

    // The product of an NVFP4 matrix is multiplied by the rest of its scale, which the adapter's must escape.
    Result<std::vector<float>> later_factors(const std::string& name, int64_t matrices) const {
        const StoredTensor* weight = model_.find(name);
        const StoredTensor* factors = model_.find(name.substr(0, name.rfind('.')) + ".scale");
        if (!weight || weight->format != Format::nvfp4 || !factors || factors->elements() != matrices)
            return std::vector<float>(matrices, 1);
        return factors->load_floats();
    }

    // Adapters that were extracted from a tuned model hold its norms whole.
    Status blend_vector(const StoredTensor& tuned, float scale) {
        if (is_idle(tuned.name)) return {};
        const StoredTensor* stored = model_.find(tuned.name);
        if (stored && traced_.built_in.contains(tuned.name)) return check_unchanged(*stored, tuned);
        const std::vector<size_t> inputs = inputs_of(tuned.name);
        if (inputs.empty() || !stored || stored->shape.size() != 1 || stored->shape != tuned.shape)
            return fail("tensor {} is neither a LoRA factor nor a vector of this model", printable(tuned.name));
        int64_t first = 0;
        for (const size_t input : inputs) {
            auto* load = std::get_if<WeightLoader>(&traced_.model.sources[input]);
            const int64_t count = input_type(input).elements({});
            if (!load || input_type(input).format != Format::f32 || count > tuned.elements() - first)
                return fail("{} is not read in a way that can be adapted", printable(tuned.name));
            *load = [earlier = *load, base = *stored, tuned, scale, first, count]() -> Result<SharedBytes> {
                SKIFF_ASSIGN(const SharedBytes so_far, earlier());
                SKIFF_ASSIGN(const std::vector<float> from, base.load_floats());
                SKIFF_ASSIGN(const std::vector<float> to, tuned.load_floats());
                std::vector<float> values(count);
                decode(Format::f32, so_far.bytes.data(), values);
                for (int64_t i = 0; i < count; i++) values[i] += scale * (to[first + i] - from[first + i]);
                return SharedBytes::adopt(std::move(values));
            };
            first += count;
        }
        return {};
    }

    TracedModel& traced_;
    const ModelFile& model_;
    std::multimap<std::string, const RowOrigin*, std::less<>> origins_;
    std::vector<LowRankChange> changes_;
};

}  // namespace

Status apply_adapters(TracedModel& traced, const ModelFile& file, std::span<const Adapter> adapters) {
    if (adapters.empty()) return {};
    AdapterReader reader(traced, file);
    for (const Adapter& adapter : adapters)
        if (const Status status = reader.read(adapter); !status) return status.error().within(adapter.path);
    return add_low_rank_changes(traced.model, reader.changes());
}

Result<uint64_t> fingerprint(std::span<const Adapter> adapters) {
    uint64_t sum = 0;
    for (const Adapter& adapter : adapters) {
        if (adapter.scale == 0) continue;
        SKIFF_ASSIGN(const uint64_t tensors, fingerprint(*adapter.file));
        SKIFF_ASSIGN(const float alpha, adapter.file->metadata().get_float(alpha_key, 0));
        std::array<uint64_t, 3> parts = {tensors, std::bit_cast<uint32_t>(alpha),
                                         std::bit_cast<uint32_t>(adapter.scale)};
        swap_if_big_endian(std::span<uint64_t>(parts));
        sum += crc64(std::as_bytes(std::span(parts)));
    }
    return sum;
}

}  // namespace skiff
