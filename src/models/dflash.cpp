// DFlash: a few Qwen3 blocks that fill in a run of mask tokens at once. They never see the earlier tokens: their keys
// and values for those come from the inputs of some of the model's blocks.
#include <algorithm>

#include "layers/attention.h"
#include "models/families.h"

namespace skiff {
namespace {

Value find_input(const Graph& graph, std::string_view name) {
    const auto found = std::ranges::find(graph.inputs(), name, &Graph::Input::name);
    return found == graph.inputs().end() ? Value{} : found->value;
}

// The residual stream as a block of the model gets it, which is what its first norm reads.
Value block_input(const Graph& graph, int64_t block) {
    const Value weight = find_input(graph, block_prefix(block) + "attn_norm.weight");
    for (const Node& node : graph.nodes())
        if (weight && node.as<op::Norm>() && node.inputs[op::Norm::weight].id == weight.id)
            return node.inputs[op::Norm::x];
    return {};
}

Value fuse_features(ModelBuilder& model, int64_t width, float epsilon) {
    std::vector<Value> features;
    for (const int64_t block : model.integers("target_layers")) {
        features.push_back(block_input(model.graph(), block));
        if (!features.back()) model.set_error(fail("it reads block {}, which the model does not have", block));
        if (!model.ok()) return {};
    }
    if (features.empty()) model.set_error(fail("{} is empty", model.full_key("target_layers")));
    const Value joined = features.size() == 1 ? features[0] : model.graph().concat(features, -1);
    return rms_norm(model, "enc.output_norm", linear(model, "fc", joined, width), epsilon);
}

// The drafter's own table or output matrix, or else the model's.
Value own_or(ModelBuilder& model, const std::string& name, const Value& shared) {
    return model.has_tensor(name) ? model.matrix(name, shared.type.size(0), shared.type.width()) : shared;
}

void trace_dflash(ModelBuilder& model, const Value& table, const Value& output) {
    Graph& graph = model.graph();
    const int64_t width = table.type.width(), blocks = model.size("block_count");
    if (const int64_t own = model.size("embedding_length"); own != width)
        model.set_error(fail("it is for a model of width {}, not of {}", own, width));
    const float epsilon = model.number("attention.layer_norm_rms_epsilon");
    const int64_t window = model.count("attention.sliding_window", 0);
    AttentionSettings common = read_attention_sizes(model, width);
    common.head_norm_epsilon = epsilon;
    common.rotary = read_rotary(model, RopeSettings::Mode::halves, common.key_size);
    common.sees_ahead = true;
    const auto attend_in = [&](int64_t block, const Value& x) {
        AttentionSettings settings = common;
        if (window > 0 && model.block_count("attention.sliding_window_pattern", block) != 0) settings.window = window;
        settings.sinks = model.has_tensor(block_prefix(block) + "attn_sinks.weight");
        return self_attention(model, block_prefix(block), x, settings);
    };

    // The results are unused, so the model's steps keep only what leads to the caches.
    const Value features = fuse_features(model, width, epsilon);
    for (int64_t block = 0; block < blocks && model.ok(); block++) attend_in(block, features);

    const size_t first_node = graph.nodes().size();
    Value x = graph.gather(own_or(model, "token_embd.weight", table), model.step(StepInput::tokens));
    for (int64_t block = 0; block < blocks && model.ok(); block++) {
        const std::string prefix = block_prefix(block);
        x = graph.add(x, attend_in(block, rms_norm(model, prefix + "attn_norm", x, epsilon)));
        const Value normed = rms_norm(model, prefix + "ffn_norm", x, epsilon);
        x = graph.add(
            x, gated_feed_forward(model, prefix, normed, model.size("feed_forward_length"), op::Activation::silu));
    }
    x = rms_norm(model, "output_norm", output_rows(model, x), epsilon);
    model.set_draft_pass({first_node, graph.matmul(x, own_or(model, "output.weight", output))});
}

}  // namespace

Result<TracedModel> attach_dflash(TracedModel target, const ModelSource& source, CacheFormats formats) {
    const Value table = find_input(target.model.graph, "token_embd.weight");
    const Value output = find_input(target.model.graph, "output.weight");
    if (!table) return fail("the model has no table of tokens to share");
    const auto mixes_streams = [](const Node& node) { return node.as<op::HyperUpdate>() != nullptr; };
    if (std::ranges::any_of(target.model.graph.nodes(), mixes_streams))
        return fail("DFlash is not supported for a model with several residual streams");
    SKIFF_ASSIGN(const int64_t mask, source.integer("tokenizer.ggml.mask_token_id"));
    if (mask < 0 || mask >= table.type.size(0))
        return fail("its mask token {} is outside the model's vocabulary of {}", mask, table.type.size(0));
    ModelBuilder model(source, std::string(dflash_family), formats, std::move(target));
    trace_dflash(model, table, output ? output : table);
    return std::move(model).finish();
}

}  // namespace skiff
