// At position p the head joins token p with the hidden state of position p - 1, and guesses token p + 1. So its cache
// entries depend on the same tokens as the model's, and are shared, taken back and saved with them.
#include "layers/prediction_head.h"

namespace skiff {
namespace {

constexpr Paging last_two = {.window = 2};

class PredictionHead {
public:
    PredictionHead(ModelBuilder& model, const Embedding& embedding, int64_t block, float epsilon,
                   const DecoderBlock& run_block)
        : model_(model),
          embedding_(embedding),
          block_(block),
          epsilon_(epsilon),
          run_block_(run_block),
          prefix_(block_prefix(block) + "nextn."),
          width_(width_of(embedding.table)),
          vocabulary_(embedding.table.type.size(0)) {}

    void attach(const Value& hidden) {
        Graph& graph = model_.graph();
        const Value states = model_.cache(prefix_ + "hidden", CachePlane::rows, 1, width_, last_two, Format::f32);
        // The result is unused, so the model's steps keep only what leads to the block's cache.
        advance(keep(states, hidden));

        // Past the sequence's end, the head's own states stand in for the model's.
        const size_t first_node = graph.nodes().size();
        const Value state = rms_norm(model_, has("shared_head_norm") ? prefix_ + "shared_head_norm" : "output_norm",
                                     advance(states), epsilon_);
        keep(states, state);
        const Value rows = graph.gather(state, model_.step(StepInput::output_rows));
        model_.set_draft_pass({first_node, has("shared_head_head")
                                               ? linear(model_, prefix_ + "shared_head_head", rows, vocabulary_)
                                               : project_logits(model_, rows, embedding_)});
    }

private:
    bool has(const char* name) const { return model_.has_tensor(prefix_ + name + ".weight"); }

    Value keep(const Value& states, const Value& hidden) {
        const Value rows = model_.graph().view(hidden, {Symbol::tokens, 1, width_});
        return model_.graph().apply(op::CacheWrite{}, {states, rows, model_.step(StepInput::slots, last_two)});
    }

    Value advance(const Value& states) {
        Graph& graph = model_.graph();
        const Value table = has("embed_tokens") ? model_.matrix(prefix_ + "embed_tokens.weight", vocabulary_, width_)
                                                : embedding_.table;
        const Value tokens = graph.gather(table, model_.step(StepInput::tokens));
        const Value previous = graph.apply(
            op::Delay{1}, {states, model_.step(StepInput::sequences), model_.step(StepInput::page_table, last_two)});
        const Value joined = graph.concat({rms_norm(model_, prefix_ + "enorm", tokens, epsilon_),
                                           rms_norm(model_, prefix_ + "hnorm", previous, epsilon_)},
                                          -1);
        return run_block_(block_, linear(model_, prefix_ + "eh_proj", joined, width_));
    }

    ModelBuilder& model_;
    const Embedding& embedding_;
    int64_t block_;
    float epsilon_;
    const DecoderBlock& run_block_;
    std::string prefix_;
    int64_t width_, vocabulary_;
};

}  // namespace

void trace_decoder(ModelBuilder& model, int64_t width, int64_t blocks, float epsilon, const DecoderBlock& run_block) {
    const Embedding embedding = embed_tokens(model, width);
    Value x = embedding.rows;
    for (int64_t block = 0; block < blocks && model.ok(); block++) x = run_block(block, x);
    const Value hidden = rms_norm(model, "output_norm", x, epsilon);
    if (!model.task().prediction_head) return output_logits(model, hidden, embedding);

    output_logits(model, model.graph().gather(hidden, model.step(StepInput::output_rows)), embedding);
    const std::string mark = block_prefix(blocks) + "nextn.eh_proj.weight";
    if (!model.has_tensor(mark))
        model.set_error(fail("the model has no multi-token-prediction head: tensor {} is missing", mark));
    if (model.ok()) PredictionHead(model, embedding, blocks, epsilon, run_block).attach(hidden);
}

}  // namespace skiff
