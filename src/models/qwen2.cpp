#include "models/families.h"
#include "models/llama_decoder.h"

namespace skiff {

void trace_qwen2(ModelBuilder& model) {
    const int64_t width = model.size("embedding_length");
    AttentionSettings attention = read_attention_sizes(model, width);
    attention.rotary = read_rotary(model, RopeSettings::Mode::halves, attention.key_size);
    trace_llama_decoder(model, width, attention);
}

}  // namespace skiff
