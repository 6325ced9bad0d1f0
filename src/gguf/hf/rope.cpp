#include <algorithm>
#include <cmath>
#include <numbers>

#include "gguf/hf/family.h"
#include "gguf/writer.h"

namespace skiff::hf {
namespace {

struct Rope {
    Config parameters;
    double base;
    uint32_t context_length;
    uint32_t original_context_length;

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
    std::vector<float> divisors(model.head_size / 2);
    for (size_t pair = 0; pair < divisors.size(); pair++) {
        const double frequency = std::pow(rope.base, -2.0 * pair / model.head_size);
        const double turns = rope.original_context_length * frequency / (2 * std::numbers::pi);
        const double kept = turns >= many ? 1 : turns <= few ? 0 : (turns - few) / (many - few);
        divisors[pair] = 1 / std::lerp(1 / factor, 1.0, kept);
    }
    add_divisors("rope_freqs.weight", std::move(divisors), model);
}

void describe_yarn(const Rope& rope, Description& model) {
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
    if (wanted != magnitude(1)) model.set<float>("rope.scaling.attn_factor", wanted / magnitude(1));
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
        if (divisors.size() != model.head_size / 2)
            rope.parameters.report(
                fail("{} has {} values, but should have {}", key, divisors.size(), model.head_size / 2));
        add_divisors(tensor, std::move(divisors), model);
    }
}

}  // namespace

void describe_rope(const Config& config, uint32_t context_length, Description& model) {
    const Config parameters = config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
    constexpr const char* original = "original_max_position_embeddings";
    const Rope rope = {parameters, parameters.number("rope_theta", config.number("rope_theta", 10000)), context_length,
                       config.count(original, parameters.count(original, context_length))};
    model.set("rope.dimension_count", model.head_size);
    model.set<float>("rope.freq_base", rope.base);
    for (const Config* place : {&config, &parameters}) {
        if (place->number("partial_rotary_factor", 1) != 1) place->refuse("partial_rotary_factor");
    }
    // These hold separate settings for each type of layer.
    for (const char* key : {"full_attention", "sliding_attention"}) {
        if (parameters.has(key)) parameters.refuse(key);
    }

    const char* type_key = parameters.has("rope_type") ? "rope_type" : "type";
    const std::string type = parameters.text(type_key, "default");
    if (type == "linear") {
        model.set("rope.scaling.type", "linear");
        model.set<float>("rope.scaling.factor", parameters.number("factor"));
    } else if (type == "yarn") {
        describe_yarn(rope, model);
    } else if (type == "llama3") {
        describe_llama3(rope, model);
    } else if (type == "longrope") {
        describe_longrope(rope, model);
    } else if (type != "default") {
        parameters.refuse(type_key);
    }
}

}  // namespace skiff::hf
