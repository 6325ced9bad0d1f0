#include "layers/recurrent.h"
#include "models/families.h"

namespace skiff {
namespace {

using Mixer = Value (*)(ModelBuilder&, const std::string&, const Value&, const RecurrentSettings&);

void trace_mixers(ModelBuilder& model, Mixer mixer) {
    const int64_t blocks = model.size("block_count");
    const RecurrentSettings settings = read_recurrent(model);

    const Embedding embedding = embed_tokens(model, model.size("embedding_length"));
    Value x = embedding.rows;
    for (int64_t block = 0; block < blocks && model.ok(); block++) {
        const std::string prefix = block_prefix(block);
        const Value normed = rms_norm(model, prefix + "attn_norm", x, settings.epsilon);
        x = model.graph().add(x, mixer(model, prefix, normed, settings));
    }
    output_logits(model, rms_norm(model, "output_norm", output_rows(model, x), settings.epsilon), embedding);
}

}  // namespace

void trace_mamba(ModelBuilder& model) { trace_mixers(model, mamba); }
void trace_mamba2(ModelBuilder& model) { trace_mixers(model, mamba2); }

}  // namespace skiff
