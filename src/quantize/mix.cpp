#include "quantize/mix.h"

#include <algorithm>
#include <charconv>
#include <regex>

#include "base/log.h"
#include "base/strings.h"

namespace skiff::quantize {
namespace {

using Rules = std::vector<MixRule>;

bool first_eighth(const Place& at) { return at.layer < at.layers / 8; }
bool first_sixteenth(const Place& at) { return at.layer < at.layers / 16; }
bool middle(const Place& at) { return !first_eighth(at) && at.layer < 7 * at.layers / 8; }
bool ends_and_thirds(const Place& at) { return !middle(at) || (at.layer - at.layers / 8) % 3 == 2; }
template <int COUNT>
bool first(const Place& at) {
    return at.layer < COUNT;
}
bool shared_keys(const Place& at) { return at.queries_per_key >= 4; }
bool small_values(const Place& at) { return shared_keys(at) || at.experts >= 4; }
bool eight_experts(const Place& at) { return at.experts == 8; }
bool like_llama_70b(const Place& at) { return at.layers == 80 && at.queries_per_key > 1 && at.experts == 0; }
bool unguided(const Place& at) { return !at.has_importance; }
bool early_unguided(const Place& at) { return first_eighth(at) && !at.has_importance; }
bool early_guided(const Place& at) { return first_eighth(at) && at.has_importance; }

Rules operator+(Rules earlier, const Rules& later) {
    earlier.insert(earlier.end(), later.begin(), later.end());
    return earlier;
}

std::vector<Mix> make_mixes() {
    using enum Role;
    using enum Format;
    // Beside eight experts, attention is a small part of the file.
    const Rules mixtral = {{key, q8_0, eight_experts}, {value, q8_0, eight_experts}};
    const Rules mixtral_output = {{attention_output, q5_k, eight_experts}};
    const Rules plain = mixtral + Rules{{output, q6_k}}, k_quant = plain + mixtral_output;
    const Rules tiny = plain + Rules{{embedding, q4_k}};
    const Rules iq3 = k_quant + Rules{{value, q5_k, like_llama_70b}};
    const Rules iq4 = k_quant + Rules{{value, q5_k, shared_keys}, {down, q5_k, early_unguided}};
    const Rules medium = {{value, q6_k, ends_and_thirds}, {down, q6_k, ends_and_thirds}};
    const Rules large_values = {{value, q5_k, like_llama_70b}};
    const auto lowest = [&](Format raised, Format raised_output) {
        return mixtral_output + Rules{{output, q5_k},
                                      {embedding, raised},
                                      {value, q4_k, small_values},
                                      {value, raised},
                                      {key, q4_k, eight_experts},
                                      {down, raised, first_eighth},
                                      {attention_output, raised_output}};
    };
    const auto eight_experts_raised = [](const Place& at) { return eight_experts(at) && ends_and_thirds(at); };

    return {
        {"F32", 0, f32},
        {"F16", 1, f16},
        {"BF16", 32, bf16},
        {"Q8_0", 7, q8_0},
        {"Q6_K", 18, q6_k, plain},
        {"Q5_1", 9, q5_1, plain},
        {"Q5_K_M", 17, q5_k, plain + medium},
        {"Q5_K_S", 16, q5_k, plain},
        {"Q5_0", 8, q5_0, plain + Rules{{down, q5_1, early_guided}}},
        {"Q4_1", 3, q4_1, plain},
        {"Q4_K_M", 15, q4_k, k_quant + medium + large_values},
        {"Q4_K_S", 14, q4_k, k_quant + large_values + Rules{{value, q5_k, first<4>}, {down, q5_k, first_eighth}}},
        {"Q4_0", 2, q4_0, plain + Rules{{down, q4_1, early_guided}}},
        {"IQ4_NL", 25, iq4_nl, iq4},
        {"IQ4_XS", 30, iq4_xs, iq4},
        {"NVFP4", 39, nvfp4, plain},
        {"MXFP4_MOE", 38, q8_0, {{experts, mxfp4}}},
        {"Q3_K_L", 13, q3_k,
         plain + Rules{{value, q5_k},
                       {down, q5_k},
                       {attention_output, q5_k, [](const Place& at) { return !eight_experts(at); }}}},
        {"Q3_K_M", 12, q3_k,
         iq3 + Rules{{value, q5_k, first<2>},
                     {value, q4_k},
                     {down, q5_k, first_sixteenth},
                     {down, q4_k},
                     {attention_output, q4_k}}},
        {"Q3_K_S", 11, q3_k, iq3},
        {"IQ3_M", 27, iq3_s,
         iq3 + Rules{{value, q4_k},
                     {down, q4_k, first_eighth},
                     {down, q4_k, eight_experts_raised},
                     {attention_output, q4_k}}},
        {"IQ3_S", 26, iq3_s, iq3 + Rules{{value, q4_k, shared_keys}}},
        {"IQ3_XS", 22, iq3_s,
         iq3 + Rules{{value, q4_k, shared_keys},
                     {query, iq3_xxs},
                     {key, iq3_xxs},
                     {gate, iq3_xxs, middle},
                     {up, iq3_xxs, middle}}},
        {"IQ3_XXS", 23, iq3_xxs,
         Rules{{output, q5_k}} + iq3 +
             Rules{{embedding, iq3_s},
                   {value, q4_k, shared_keys},
                   {value, iq3_s, unguided},
                   {query, iq2_s},
                   {key, iq2_s},
                   {down, q4_k, early_unguided},
                   {down, q3_k, unguided},
                   {attention_output, iq3_s}}},
        {"Q2_K", 10, q2_k,
         iq3 + Rules{{value, q4_k, shared_keys}, {value, q3_k}, {down, q3_k}, {attention_output, q3_k}}},
        {"Q2_K_S", 21, q2_k, plain + large_values + Rules{{value, q4_k, shared_keys}, {down, q4_k, first_eighth}},
         true},
        {"IQ2_M", 29, iq2_s, lowest(iq3_s, iq3_s)},
        {"IQ2_S", 28, iq2_xs, lowest(iq3_s, iq3_s)},
        {"IQ2_XS", 20, iq2_xs, lowest(q2_k, iq2_xs)},
        {"IQ2_XXS", 19, iq2_xxs, lowest(q2_k, iq2_xxs)},
        {"IQ1_M", 31, iq1_m, lowest(q2_k, iq2_xxs)},
        {"IQ1_S", 24, iq1_s, lowest(q2_k, iq2_xxs)},
        {"Q2_0", 41, q2_0, tiny},
        {"TQ2_0", 37, tq2_0, tiny},
        {"TQ1_0", 36, tq1_0, tiny},
        {"Q1_0", 40, q1_0, plain},
    };
}

bool contains(std::string_view name, std::string_view part) { return name.find(part) != std::string_view::npos; }

// The others are small, or are read by ops that take only floats.
bool is_large_matrix(const TensorInfo& tensor) {
    constexpr std::string_view exempt[] = {
        "_norm.weight",  "ffn_gate_inp", "position_embd",        "token_types",    "ssm_conv1d", "shortconv.conv",
        "altup",         "laurel",       "per_layer_model_proj", "time_mix_first", "time_mix_w", "time_mix_decay_w",
        "time_mix_lerp", "attn_rel_b",   "patch_embd",           "pos_embd",       "rel_pos",    "indexer.k_proj",
        "indexer.q_proj"};
    if (tensor.shape.size() < 2 || tensor.elements() == 0 || tensor.elements() == tensor.shape.back()) return false;
    return can_decode(tensor.format) && tensor.name.ends_with("weight") &&
           std::ranges::none_of(exempt, [&](std::string_view part) { return contains(tensor.name, part); });
}

Role role_of(std::string_view name, bool tied) {
    using enum Role;
    if (name == "output.weight") return output;
    if (is_embedding(name)) return tied ? output : embedding;
    constexpr std::pair<std::string_view, Role> parts[] = {
        {"attn_qkv.", value}, {"attn_kv_b.", value}, {"attn_v.", value},
        {"attn_k.", key},     {"attn_q.", query},    {"attn_output.", attention_output},
        {"ffn_up", up},       {"ffn_gate", gate},    {"ffn_down", down}};
    for (const auto& [part, role] : parts)
        if (contains(name, part)) return role;
    return other;
}

int64_t layer_of(std::string_view name) {
    int64_t layer = 0;
    if (name.starts_with("blk.")) std::from_chars(name.begin() + 4, name.end(), layer);
    return layer;
}

// One number for the model, or an array with one for each layer.
Result<int64_t> largest_setting(const Metadata& metadata, const std::string& key, int64_t fallback) {
    const MetadataValue* value = metadata.find(key);
    if (!value || !value->is_array) return metadata.get_int(key, fallback);
    SKIFF_ASSIGN(const std::vector<int64_t> values, metadata.get_ints(key));
    return values.empty() ? fallback : std::ranges::max(values);
}

Result<Place> describe_model(const Metadata& metadata, bool has_importance) {
    Place model = {.has_importance = has_importance};
    SKIFF_ASSIGN(const std::string family, metadata.get_string("general.architecture"));
    SKIFF_ASSIGN(const int64_t layers, metadata.get_int(family + ".block_count", 1));
    model.layers = std::clamp<int64_t>(layers, 1, INT32_MAX);
    SKIFF_ASSIGN(model.experts, largest_setting(metadata, family + ".expert_count", 0));
    SKIFF_ASSIGN(const int64_t heads, largest_setting(metadata, family + ".attention.head_count", 1));
    SKIFF_ASSIGN(const int64_t key_heads, largest_setting(metadata, family + ".attention.head_count_kv", heads));
    model.queries_per_key = heads / std::max<int64_t>(key_heads, 1);
    return model;
}

bool divides(Format format, int64_t columns) { return columns % info(format).block_elements == 0; }

// A type with blocks of 32 that is no worse, or else f16.
Format fitting(Format format, int64_t columns) {
    using enum Format;
    if (divides(format, columns)) return format;
    if (!divides(q8_0, columns)) return f16;
    if (format == q6_k) return q8_0;
    if (format == q5_k) return q5_1;
    if (format == q4_k) return q5_0;
    return info(format).name.starts_with("iq") || format == nvfp4 ? iq4_nl : q4_0;
}

class TypeChooser {
public:
    TypeChooser(std::span<const StoredTensor> tensors, const TypeChoices& choices, Place model)
        : choices_(choices), model_(model), matched_(choices.overrides.size()) {
        tied_ = std::ranges::find(tensors, "output.weight", &StoredTensor::name) == tensors.end();
        for (const StoredTensor& tensor : tensors) {
            const bool is_value = role_of(tensor.name, tied_) == Role::value && tensor.name.ends_with(".weight");
            if (is_value) value_layers_.push_back(layer_of(tensor.name));
            if (contains(tensor.name, ".nextn."))
                first_head_layer_ = std::min(first_head_layer_, layer_of(tensor.name));
        }
        std::ranges::sort(value_layers_);
    }

    Status compile_patterns() {
        for (const TypeOverride& entry : choices_.overrides) {
            try {
                patterns_.emplace_back(entry.pattern);
            } catch (const std::regex_error& error) {
                return fail("'{}' is not a regular expression: {}", entry.pattern, error.what());
            }
        }
        return {};
    }

    Format wanted_for(const TensorInfo& tensor) {
        if (!is_large_matrix(tensor) || (choices_.leave_output && tensor.name == "output.weight")) return tensor.format;
        const Role role = role_of(tensor.name, tied_);
        std::optional<Format> named;
        for (size_t i = patterns_.size(); i-- > 0;) {
            if (!std::regex_search(tensor.name, patterns_[i])) continue;
            matched_[i] = true;
            named = choices_.overrides[i].format;
        }
        if (choices_.embedding && is_embedding(tensor.name)) return *choices_.embedding;
        if (choices_.output && role == Role::output) return *choices_.output;
        if (named || !choices_.mix) return named.value_or(tensor.format);
        const Format format = choices_.pure ? choices_.mix->usual : apply_rules(tensor, role);
        // No importance is measured for a prediction head.
        const bool in_head = layer_of(tensor.name) >= first_head_layer_;
        return in_head && needs_importance(format, choices_.mix) ? Format::q4_k : format;
    }

    void report_idle_patterns() const {
        for (size_t i = 0; i < matched_.size(); i++) {
            if (matched_[i]) continue;
            log_message(LogLevel::warning, "'{}' matches no tensor whose type can be chosen",
                        choices_.overrides[i].pattern);
        }
    }

private:
    Format apply_rules(const TensorInfo& tensor, Role role) const {
        const Mix& mix = *choices_.mix;
        if (role == Role::output && !divides(mix.usual, tensor.shape.back())) return Format::q8_0;
        Place place = model_;
        place.layer = layer_of(tensor.name);
        if (role == Role::value && !value_layers_.empty()) {  // in hybrid models, not every layer has one
            place.layer = std::ranges::lower_bound(value_layers_, place.layer) - value_layers_.begin();
            place.layers = std::ssize(value_layers_);
        }
        const bool is_stack = tensor.shape.size() > 2 && tensor.shape[0] > 1;
        for (const MixRule& rule : mix.rules) {
            const bool named = rule.role == role || (rule.role == Role::experts && is_stack);
            if (named && (!rule.applies || rule.applies(place))) return rule.format;
        }
        return mix.usual;
    }

    const TypeChoices& choices_;
    Place model_;
    bool tied_;
    int64_t first_head_layer_ = INT64_MAX;
    std::vector<int64_t> value_layers_;
    std::vector<std::regex> patterns_;
    std::vector<bool> matched_;
};

}  // namespace

bool needs_importance(Format format, const Mix* mix) {
    const std::string_view type = info(format).name;
    return type.starts_with("iq1") || type.starts_with("iq2") || (mix && mix->needs_importance && format == mix->usual);
}

bool is_embedding(std::string_view name) {
    return name == "token_embd.weight" || name == "per_layer_token_embd.weight";
}

std::span<const Mix> all_mixes() {
    static const std::vector<Mix> mixes = make_mixes();
    return mixes;
}

Result<const Mix*> find_mix(std::string_view text) {
    std::string wanted = to_lower_ascii(text), known;
    if (wanted == "q3_k" || wanted == "q4_k" || wanted == "q5_k") wanted += "_m";
    for (const Mix& mix : all_mixes()) {
        if (wanted == to_lower_ascii(mix.name) || wanted == std::to_string(mix.file_type)) return &mix;
        known.append(known.empty() ? "" : ", ").append(mix.name);
    }
    return fail("unknown type '{}': choose from {}", text, known);
}

Result<std::vector<ChosenType>> choose_types(const Metadata& metadata, std::span<const StoredTensor> tensors,
                                             const TypeChoices& choices, bool has_importance) {
    SKIFF_ASSIGN(const Place model, describe_model(metadata, has_importance));
    TypeChooser chooser(tensors, choices, model);
    SKIFF_TRY(chooser.compile_patterns());
    std::vector<ChosenType> types;
    for (const StoredTensor& tensor : tensors) {
        const Format wanted = chooser.wanted_for(tensor);
        types.push_back({wanted == tensor.format ? wanted : fitting(wanted, tensor.shape.back()), wanted});
    }
    chooser.report_idle_patterns();
    return types;
}

}  // namespace skiff::quantize
