#include "models/families.h"
#include "models/llama_decoder.h"

namespace skiff {
namespace {

void trace(ModelBuilder& model, const std::optional<ExpertSettings>& experts) {
    const int64_t width = model.size("embedding_length");
    AttentionSettings attention = read_attention_sizes(model, width);
    attention.head_norm_epsilon = model.number("attention.layer_norm_rms_epsilon");
    attention.rotary = read_rotary(model, RopeSettings::Mode::halves, attention.key_size);
    trace_llama_decoder(model, width, attention, experts);
}

}  // namespace

void trace_qwen3(ModelBuilder& model) { trace(model, std::nullopt); }
void trace_qwen3moe(ModelBuilder& model) { trace(model, read_experts(model)); }

}  // namespace skiff
