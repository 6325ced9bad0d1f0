// At position p the head joins token p with the hidden state of position p - 1, and guesses token p + 1. So its cache
// entries depend on the same tokens as the model's, and are shared, taken back and saved with them.
#include "layers/prediction_head.h"

namespace skiff {
namespace {

constexpr Paging last_two = {.window = 2};

std::string head_prefix(int64_t block) { return block_prefix(block) + "nextn."; }

// A state is [tokens, width] or [tokens, streams, width].
class PredictionHead {
public:
    PredictionHead(ModelBuilder& model, const Embedding& embedding, const HeadParts& parts, TensorType state)
        : model_(model),
          embedding_(embedding),
          parts_(parts),
          prefix_(head_prefix(parts.block)),
          state_(std::move(state)),
          vocabulary_(embedding.table.type.size(0)) {}

    void attach(const Value& hidden) {
        Graph& graph = model_.graph();
        const Value states =
            model_.cache(prefix_ + "hidden", CachePlane::rows, 1, state_.inner_elements(), last_two, Format::f32);
        // The result is unused, so the model's steps keep only what leads to the block's cache.
        advance(keep(states, hidden));

        // Past the sequence's end, the head's own states stand in for the model's.
        const size_t first_node = graph.nodes().size();
        const Value state = advance(states);
        const Value joined = parts_.join(prefix_, state);
        keep(states, has_streams() ? state : joined);
        const Value rows = graph.gather(joined, model_.step(StepInput::output_rows));
        model_.set_draft_pass({first_node, has("shared_head_head")
                                               ? linear(model_, prefix_ + "shared_head_head", rows, vocabulary_)
                                               : project_logits(model_, rows, embedding_)});
    }

private:
    bool has(const char* name) const { return model_.has_tensor(prefix_ + name + ".weight"); }
    bool has_streams() const { return state_.rank() == 3; }

    Value keep(const Value& states, const Value& hidden) {
        const Value rows = model_.graph().view(hidden, {Symbol::tokens, 1, state_.inner_elements()});
        return model_.graph().apply(op::CacheWrite{}, {states, rows, model_.step(StepInput::slots, last_two)});
    }

    // Qwen normalizes the streams together, and DeepSeek each alone, as the size of the weight shows.
    Value normalize(const Value& previous) {
        const std::string name = prefix_ + "hnorm";
        if (!has_streams() || model_.elements_of(name + ".weight") != state_.width())
            return rms_norm(model_, name, previous, parts_.epsilon);
        const Value normed = rms_norm(model_, name, model_.graph().view(previous, state_.shape), parts_.epsilon);
        return model_.graph().view(normed, {Symbol::tokens, state_.inner_elements()});
    }

    Value advance(const Value& states) {
        Graph& graph = model_.graph();
        const int64_t width = state_.width();
        const Value table =
            has("embed_tokens") ? model_.matrix(prefix_ + "embed_tokens.weight", vocabulary_, width) : embedding_.table;
        const Value tokens =
            rms_norm(model_, prefix_ + "enorm", graph.gather(table, model_.step(StepInput::tokens)), parts_.epsilon);
        const Value previous = normalize(graph.apply(
            op::Delay{1}, {states, model_.step(StepInput::sequences), model_.step(StepInput::page_table, last_two)}));
        const auto project = [&](const Value& stream) {
            return linear(model_, prefix_ + "eh_proj", graph.concat({tokens, stream}, -1), width);
        };
        if (!has_streams()) return parts_.run_block(parts_.block, project(previous));
        Value streams;
        for (int64_t first = 0; first < state_.inner_elements(); first += width) {
            const Value stream = project(graph.slice(previous, -1, first, width));
            streams = streams ? graph.concat({streams, stream}, -1) : stream;
        }
        return parts_.run_block(parts_.block, graph.view(streams, state_.shape));
    }

    ModelBuilder& model_;
    const Embedding& embedding_;
    const HeadParts& parts_;
    std::string prefix_;
    TensorType state_;
    int64_t vocabulary_;
};

}  // namespace

std::string own_or_shared(const ModelBuilder& model, const std::string& own, const std::string& shared) {
    return model.has_tensor(own + ".weight") ? own : shared;
}

void finish_decoder(ModelBuilder& model, const Embedding& embedding, const Value& streams, const Value& hidden,
                    const HeadParts& head) {
    if (!model.task().prediction_head) return output_logits(model, hidden, embedding);

    output_logits(model, model.graph().gather(hidden, model.step(StepInput::output_rows)), embedding);
    const std::string mark = head_prefix(head.block) + "eh_proj.weight";
    if (!model.has_tensor(mark))
        model.set_error(fail("the model has no multi-token-prediction head: tensor {} is missing", mark));
    if (model.ok()) PredictionHead(model, embedding, head, streams.type).attach(streams);
}

void trace_decoder(ModelBuilder& model, int64_t width, int64_t blocks, float epsilon, const DecoderBlock& run_block) {
    const Embedding embedding = embed_tokens(model, width);
    Value x = embedding.rows;
    for (int64_t block = 0; block < blocks && model.ok(); block++) x = run_block(block, x);
    const Value hidden = rms_norm(model, "output_norm", x, epsilon);
    const auto last_norm = [&](const std::string& prefix, const Value& state) {
        return rms_norm(model, own_or_shared(model, prefix + "shared_head_norm", "output_norm"), state, epsilon);
    };
    finish_decoder(model, embedding, hidden, hidden, {blocks, epsilon, run_block, last_norm});
}

}  // namespace skiff
