#include "models/families.h"
#include "models/llama_decoder.h"

namespace skiff {

void trace_phi3(ModelBuilder& model) {
    const int64_t width = model.size("embedding_length");
    AttentionSettings attention = read_attention_sizes(model, width);
    attention.rotary = read_rotary(model, RopeSettings::Mode::halves, attention.key_size);
    // Most state a window that is longer than their context.
    if (const int64_t window = model.count("attention.sliding_window", 0); window < model.trained_context())
        attention.window = window;
    trace_llama_decoder(model, width, attention);
}

}  // namespace skiff
