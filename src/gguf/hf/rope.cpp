#include <algorithm>
#include <cmath>
#include <numbers>

#include "gguf/hf/family.h"
#include "gguf/writer.h"

namespace skiff::hf {
namespace {

constexpr uint32_t max_head_size = 1 << 16;

struct Rope {
    Config parameters;
    double base;
    uint32_t context_length;
    uint32_t original_context_length;
    uint32_t dims;  // the elements of a head that turn

    double factor_or_growth() const {
        return parameters.number("factor", static_cast<double>(context_length) / original_context_length);
    }
};

// One divisor for the frequency of each pair.
void add_divisors(const char* name, std::vector<float> divisors, Description& model) {
    TensorInfo info = {name, Format::f32, {std::ssize(divisors)}};
    model.tensors.push_back(tensor_from_bytes(std::move(info), SharedBytes::adopt(std::move(divisors))));
}

// Pairs that turn often within the original context keep their frequency, rare ones are slowed by `factor`, and
// those between are blended.
void describe_llama3(const Rope& rope, Description& model) {
    const double factor = rope.parameters.number("factor");
    const double few = rope.parameters.number("low_freq_factor", 1),
                 many = rope.parameters.number("high_freq_factor", 4);
    if (many < few) rope.parameters.refuse("high_freq_factor");
    std::vector<float> divisors(rope.dims / 2);
    for (size_t pair = 0; pair < divisors.size(); pair++) {
        const double frequency = std::pow(rope.base, -2.0 * pair / rope.dims);
        const double turns = rope.original_context_length * frequency / (2 * std::numbers::pi);
        const double kept = turns >= many ? 1 : turns <= few ? 0 : (turns - few) / (many - few);
        divisors[pair] = 1 / std::lerp(1 / factor, 1.0, kept);
    }
    add_divisors("rope_freqs.weight", std::move(divisors), model);
}

// Only the fastest pairs turn, with the frequencies that they would have if all did.
void describe_proportional(const Rope& rope, Description& model) {
    constexpr float still = 1e30f;
    const double share = std::min(rope.parameters.number("partial_rotary_factor", 1), 1.0);
    std::vector<float> divisors(static_cast<size_t>(share * rope.dims / 2), rope.parameters.number("factor", 1));
    divisors.resize(rope.dims / 2, still);
    add_divisors("rope_freqs.weight", std::move(divisors), model);
}

void describe_yarn(const Rope& rope, bool latent, Description& model) {
    const Config& parameters = rope.parameters;
    const double factor = rope.factor_or_growth();
    model.set("rope.scaling.type", "yarn");
    model.set<float>("rope.scaling.factor", factor);
    model.set("rope.scaling.original_context_length", rope.original_context_length);
    if (parameters.has("beta_fast")) model.set<float>("rope.scaling.yarn_beta_fast", parameters.number("beta_fast"));
    if (parameters.has("beta_slow")) model.set<float>("rope.scaling.yarn_beta_slow", parameters.number("beta_slow"));
    if (!parameters.flag("truncate", true)) model.set("rope.scaling.yarn_truncate", false);
    if (factor < 1) parameters.refuse("factor");

    // GGUF's attn_factor multiplies YaRN's usual magnitude, where transformers' settings replace it.
    const auto magnitude = [&](double weight) { return 1 + 0.1 * weight * std::log(factor); };
    double wanted = magnitude(1);
    if (parameters.has("mscale") && parameters.has("mscale_all_dim"))
        wanted = magnitude(parameters.number("mscale")) / magnitude(parameters.number("mscale_all_dim"));
    wanted = parameters.number("attention_factor", wanted);
    // With a log multiplier there is no usual magnitude.
    const bool raises_scores = latent && parameters.has("mscale_all_dim");
    if (raises_scores) model.set<float>("rope.scaling.yarn_log_multiplier", 0.1 * parameters.number("mscale_all_dim"));
    const double usual = raises_scores ? 1 : magnitude(1);
    if (wanted != usual) model.set<float>("rope.scaling.attn_factor", wanted / usual);
    if (!parameters.has("llama_4_scaling_beta")) return;
    model.set<float>("attention.temperature_scale", parameters.number("llama_4_scaling_beta"));
    model.set("attention.temperature_length", rope.original_context_length);
}

void describe_longrope(const Rope& rope, Description& model) {
    const double growth = std::log(std::max(rope.factor_or_growth(), 1.0));
    const double magnitude = std::sqrt(1 + growth / std::log(std::max(rope.original_context_length, 2u)));
    model.set("rope.scaling.type", "longrope");
    model.set("rope.scaling.original_context_length", rope.original_context_length);
    model.set<float>("rope.scaling.attn_factor", rope.parameters.number("attention_factor", magnitude));
    for (const auto& [key, tensor] : {std::pair("long_factor", "rope_factors_long.weight"),
                                      std::pair("short_factor", "rope_factors_short.weight")}) {
        std::vector<float> divisors = rope.parameters.numbers(key);
        if (divisors.size() != rope.dims / 2)
            rope.parameters.report(fail("{} has {} values, but should have {}", key, divisors.size(), rope.dims / 2));
        add_divisors(tensor, std::move(divisors), model);
    }
}

}  // namespace

Config rope_section(const Config& config) {
    return config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
}

void describe_rope(const Config& config, uint32_t context_length, Description& model, const RopeOptions& options) {
    Config parameters = rope_section(config);
    if (options.section && parameters.has(options.section)) parameters = parameters.section(options.section);
    for (const char* key : {"full_attention", "sliding_attention"}) {
        if (parameters.has(key)) parameters.refuse(key);
    }
    const char* type_key = parameters.has("rope_type") ? "rope_type" : "type";
    // Phi-3's first folders call it "su" or "yarn".
    const std::string type = parameters.has("long_factor") ? "longrope" : parameters.text(type_key, "default");

    constexpr const char* partial = "partial_rotary_factor";
    const Config& place = parameters.has(partial) ? parameters : config;
    const double share = options.latent || type == "proportional" ? 1 : place.number(partial, options.share);
    if (share > 1 || (share < 1 && !options.partial)) return place.refuse(partial);
    const auto dims = static_cast<uint32_t>(model.head_size * share);
    if (dims == 0 || dims % 2 != 0 || model.head_size > max_head_size)
        return config.report(fail("the head size is {}, of which {} turn; that should be even and from 2 to {}",
                                  model.head_size, dims, max_head_size));

    constexpr const char* original = "original_max_position_embeddings";
    const Rope rope = {parameters, parameters.number("rope_theta", config.number("rope_theta", options.base)),
                       context_length, config.count(original, parameters.count(original, context_length)), dims};
    model.set("rope.dimension_count", dims);
    model.set<float>("rope.freq_base", rope.base);
    if (type == "linear") {
        model.set("rope.scaling.type", "linear");
        model.set<float>("rope.scaling.factor", parameters.number("factor"));
    } else if (type == "yarn") {
        describe_yarn(rope, options.latent, model);
    } else if (type == "llama3") {
        describe_llama3(rope, model);
    } else if (type == "longrope") {
        describe_longrope(rope, model);
    } else if (type == "proportional") {
        describe_proportional(rope, model);
    } else if (type != "default") {
        parameters.refuse(type_key);
    }
}

}  // namespace skiff::hf
