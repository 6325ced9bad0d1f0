#include "layers/rotary.h"

#include <cmath>

namespace skiff {
namespace {

constexpr const char *short_factors = "rope_factors_short.weight", *long_factors = "rope_factors_long.weight";

int64_t read_dims(ModelBuilder& model, std::string_view key, int64_t head_size) {
    const int64_t dims = model.size(key, head_size);
    if (dims > head_size)
        model.set_error(fail("{} is {}, more than the head size of {}", model.full_key(key), dims, head_size));
    return dims;
}

void read_scaling(ModelBuilder& model, RopeSettings& settings) {
    const std::string type = model.word("rope.scaling.type", "linear");
    if (type == "longrope" && !model.has_tensor(long_factors))
        model.set_error(fail("tensor {} is missing", long_factors));
    if (type == "none" || type == "longrope") return;
    if (type != "linear" && type != "yarn") {
        model.set_error(
            fail("{} is '{}': Skiff knows none, linear, yarn and longrope", model.full_key("rope.scaling.type"), type));
        return;
    }
    // Older files have the second key. In both, 0 means no scaling.
    const float factor = model.number("rope.scaling.factor", model.number("rope.scale_linear", 0));
    if (factor != 0) settings.scale = 1 / factor;
    if (type != "yarn") return;

    RopeSettings::Yarn& yarn = settings.yarn;
    yarn.mix = model.number("rope.scaling.yarn_ext_factor", 1);
    yarn.original_context = model.count("rope.scaling.original_context_length", 0);
    if (yarn.original_context == 0) yarn.original_context = model.trained_context();
    yarn.beta_fast = model.number("rope.scaling.yarn_beta_fast", yarn.beta_fast);
    yarn.beta_slow = model.number("rope.scaling.yarn_beta_slow", yarn.beta_slow);
    yarn.truncate = model.flag("rope.scaling.yarn_truncate", true);
    // A stated factor takes the place of the one that YaRN derives from the scale.
    const float derived = yarn.mix != 0 ? 1 - 0.1f * std::log(settings.scale) : 1;
    if (model.has("rope.scaling.yarn_attn_factor"))
        settings.magnitude *= model.number("rope.scaling.yarn_attn_factor") / derived;
}

}  // namespace

RopeSettings read_rope_settings(ModelBuilder& model, RopeSettings::Mode mode, int64_t head_size) {
    RopeSettings settings = {.mode = mode};
    settings.dims = read_dims(model, "rope.dimension_count", head_size);
    settings.base = model.number("rope.freq_base", settings.base);
    settings.magnitude = model.number("rope.scaling.attn_factor", 1);
    read_scaling(model, settings);
    if (model.has_tensor("rope_freqs.weight"))
        settings.factors = model.read_vector("rope_freqs.weight", settings.dims / 2);
    else if (model.has_tensor(long_factors))
        settings.factors = model.read_vector(short_factors, settings.dims / 2);
    return settings;
}

Rotary make_rotary(ModelBuilder& model, RopeSettings settings) {
    const Result<RopeTable> table = make_rope_table(settings);
    if (!table) model.set_error(table.error());
    if (!model.ok()) return {};
    const Rotary rotary = {table->rope, model.graph().view(model.step(StepInput::positions), {Symbol::tokens, 1}),
                           model.constant("rope_frequencies", table->type.shape, table->frequencies)};
    if (!model.has_tensor(long_factors)) return rotary;

    // Cached keys cannot be turned again, so the context's length decides for all positions.
    settings.factors = model.read_vector(long_factors, settings.dims / 2);
    const Result<RopeTable> stretched = make_rope_table(settings);
    if (stretched)
        model.set_for_long_contexts(model.count("rope.scaling.original_context_length", model.trained_context()),
                                    stretched->frequencies);
    else
        model.set_error(stretched.error());
    return rotary;
}

Rotary read_rotary(ModelBuilder& model, RopeSettings::Mode mode, int64_t head_size) {
    return make_rotary(model, read_rope_settings(model, mode, head_size));
}

Rotary read_window_rotary(ModelBuilder& model, RopeSettings::Mode mode, int64_t head_size) {
    RopeSettings settings = {.mode = mode, .dims = read_dims(model, "rope.dimension_count_swa", head_size)};
    settings.base = model.number("rope.freq_base_swa", settings.base);
    return make_rotary(model, settings);
}

}  // namespace skiff
