#include <cmath>

#include "models/families.h"
#include "models/llama_decoder.h"

namespace skiff {

void trace_mistral3(ModelBuilder& model) {
    const int64_t width = model.size("embedding_length");
    AttentionSettings attention = read_attention_sizes(model, width);
    RopeSettings rope = read_rope_settings(model, RopeSettings::Mode::adjacent, attention.key_size);
    // A weight of 1 takes back all that YaRN adds to the magnitude.
    if (rope.yarn.mix != 0)
        rope.magnitude /= 1 - 0.1f * model.number("rope.scaling.yarn_log_multiplier", 0) * std::log(rope.scale);
    attention.rotary = make_rotary(model, rope);
    attention.query_scales = read_query_scales(model);
    attention.window = model.count("attention.sliding_window", 0);
    const bool has_experts = model.count("expert_count", 0) > 0;
    trace_llama_decoder(model, width, attention, has_experts ? std::optional(read_experts(model)) : std::nullopt);
}

}  // namespace skiff
