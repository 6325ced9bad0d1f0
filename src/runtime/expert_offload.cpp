#include "runtime/expert_offload.h"

#include <algorithm>
#include <map>

#include "base/numeric.h"
#include "graph/replay.h"

namespace skiff {
namespace {

// About so many products with a weight take a CPU as long as sending it to a GPU does.
constexpr int64_t least_streamed_tokens_per_expert = 32;

class ChainFinder {
public:
    explicit ChainFinder(const ModelGraph& model)
        : model_(model), readers_(model.graph.value_count()), input_of_(model.graph.value_count()) {
        const Graph& graph = model.graph;
        for (size_t i = 0; i < graph.inputs().size(); i++) input_of_[graph.inputs()[i].value.id] = i;
        for (size_t i = 0; i < graph.nodes().size(); i++)
            for (const Value& input : graph.nodes()[i].inputs)
                if (input) readers_[input.id].insert(i);
        for (const Value& output : graph.outputs()) readers_[output.id].insert(graph_output);
    }

    std::optional<ExpertChain> chain_after(size_t route_node) const {
        const std::vector<Node>& nodes = model_.graph.nodes();
        const std::vector<Value>& routing = nodes[route_node].outputs;
        ExpertChain chain = {route_node};
        std::set<size_t> pending = readers_[routing[op::Route::ids].id];
        while (!pending.empty() && *pending.begin() != graph_output) {
            const size_t index = pending.extract(pending.begin()).value();
            const Node& node = nodes[index];
            chain.nodes.push_back(index);
            if (node.as<op::WeightedSum>()) {
                const bool is_closed = pending.empty() && chain.second_half > 0 &&
                                       readers_[routing[op::Route::weights].id] == std::set{index};
                return is_closed ? std::optional(std::move(chain)) : std::nullopt;
            }
            if (!add_tensors(node, routing[op::Route::ids], chain)) return std::nullopt;
            if (node.as<op::Activation>()) chain.second_half = chain.nodes.size();
            for (const Value& output : node.outputs)
                pending.insert(readers_[output.id].begin(), readers_[output.id].end());
        }
        return std::nullopt;
    }

private:
    static constexpr size_t graph_output = SIZE_MAX;

    // False if the node cannot be repeated with other experts.
    bool add_tensors(const Node& node, const Value& ids, ExpertChain& chain) const {
        using op::ExpertMatMul;
        if (!node.as<ExpertMatMul>())
            return !writes_in_place(node) && std::ranges::count(node.inputs, ids.id, &Value::id) == 0;
        if (node.inputs[ExpertMatMul::ids].id != ids.id) return false;
        for (const int slot : {ExpertMatMul::weight, ExpertMatMul::bias}) {
            const Value& stack = node.inputs[slot];
            if (!stack) continue;
            const std::optional<size_t> input = input_of_[stack.id];
            if (!input || !std::holds_alternative<WeightLoader>(model_.sources[*input])) return false;
            if (readers_[stack.id].size() > 1) return false;
            chain.tensors.push_back({*input, chain.second_half > 0});
            chain.experts = stack.type.size(0);
        }
        return true;
    }

    const ModelGraph& model_;
    // By value id.
    std::vector<std::set<size_t>> readers_;
    std::vector<std::optional<size_t>> input_of_;
};

class Offloader {
public:
    Offloader(const ModelGraph& whole, const ExpertOffload& offload)
        : whole_(whole), offload_(offload), values_(whole.graph.value_count()) {}

    Result<RewrittenModel> run() && {
        const int devices = static_cast<int>(offload_.help.size());
        SKIFF_ASSIGN(const Placement homes, place_nodes(whole_, offload_.wishes, devices));
        std::map<size_t, ExpertChain> chains;  // by their last node, where they are added whole
        std::set<size_t> in_chains;
        for (ExpertChain& chain : find_expert_chains(whole_)) {
            if (!is_offloaded(chain, whole_, homes, offload_.host)) continue;
            if (!offload_.help[homes.nodes[chain.route_node]].is_any()) continue;
            in_chains.insert(chain.nodes.begin(), chain.nodes.end());
            const size_t last = chain.nodes.back();
            chains.emplace(last, std::move(chain));
        }

        for (size_t i = 0; i < whole_.sources.size(); i++) {
            const auto& [name, value] = whole_.graph.inputs()[i];
            values_[value.id] = add_input(name, value.type, whole_.sources[i]);
        }
        size_t first_drafting = 0;
        std::vector<size_t> new_index;
        for (size_t i = 0; i < whole_.graph.nodes().size(); i++) {
            new_index.push_back(graph().nodes().size());
            if (const auto found = chains.find(i); found != chains.end()) {
                const ExpertChain& chain = found->second;
                add_block(chain, new_index[chain.route_node], homes.nodes[chain.route_node]);
            } else if (!in_chains.contains(i)) {
                add_node(i, values_, offload_.wishes[i]);
            }
            SKIFF_TRY(graph().status());
            if (whole_.draft && i < whole_.draft->first_node) first_drafting = graph().nodes().size();
        }
        for (const Value& output : whole_.graph.outputs()) graph().add_output(values_[output.id]);
        if (whole_.draft) model_.draft = {first_drafting, values_[whole_.draft->logits.id]};
        model_.groups = whole_.groups;

        SKIFF_ASSIGN(Placement placement, place_nodes(model_, wishes_, devices));
        placement.side_by_side = !blocks_.empty();
        placement.offloaded = std::move(blocks_);
        return RewrittenModel{std::move(model_), std::move(placement)};
    }

private:
    Graph& graph() { return model_.graph; }

    Value add_input(std::string name, TensorType type, InputSource source) {
        model_.sources.push_back(std::move(source));
        return graph().input(std::move(name), std::move(type));
    }

    // An input that stands for `value` in a repetition of a chain.
    size_t replace(const Value& value, Dim first_axis, ExpertSource source, std::vector<Value>& values) {
        TensorType type = value.type;
        type.shape[0] = first_axis;
        values[value.id] = add_input(fmt::format("offloaded.{}", model_.sources.size()), type, source);
        return model_.sources.size() - 1;
    }

    void add_node(size_t index, std::vector<Value>& values, int wish) {
        replay(whole_.graph.nodes()[index], graph(), values);
        wishes_.push_back(wish);
    }

    Value add_chain(const ExpertChain& chain, std::vector<Value> values, int device) {
        for (const size_t index : chain.nodes) add_node(index, values, device);
        return values[whole_.graph.nodes()[chain.nodes.back()].outputs[0].id];
    }

    const Value& whole_tensor(const OffloadedBlock::Tensor& tensor) const {
        return whole_.graph.inputs()[tensor.whole].value;
    }

    void add_hot(const ExpertChain& chain, int gpu, size_t first_cold_node, OffloadedBlock& block) {
        const std::vector<Value>& routing = whole_.graph.nodes()[chain.route_node].outputs;
        const int64_t count = std::min(offload_.help[gpu].hot_experts, chain.experts);
        std::vector<Value> values = values_;
        const auto choices = [&](const Value& value) {
            return replace(value, value.type.shape[0], ExpertSource::hot_choices, values);
        };
        block.hot = {count, choices(routing[op::Route::ids]), choices(routing[op::Route::weights]), first_cold_node};
        for (OffloadedBlock::Tensor& tensor : block.tensors)
            tensor.hot = replace(whole_tensor(tensor), count, ExpertSource::hot_weights, values);
        const Value hot_sum = add_chain(chain, std::move(values), gpu);
        block.sum = graph().add(block.sum, hot_sum);
        wishes_.push_back(gpu);
    }

    void add_streamed(const ExpertChain& chain, int gpu, OffloadedBlock& block) {
        std::vector<Value> values = values_;
        for (OffloadedBlock::Tensor& tensor : block.tensors)
            tensor.streamed = replace(whole_tensor(tensor), chain.experts, ExpertSource::streamed_weights, values);
        const size_t first = graph().nodes().size();
        block.streamed = {ceil_div(least_streamed_tokens_per_expert * chain.experts, block.ids.type.width()),
                          {first, first + chain.second_half},
                          add_chain(chain, std::move(values), gpu)};
    }

    void add_block(const ExpertChain& chain, size_t route_node, int gpu) {
        const std::vector<Value> routing = graph().nodes()[route_node].outputs;
        OffloadedBlock block = {route_node, chain.experts, chain.tensors, routing[op::Route::ids],
                                routing[op::Route::weights]};
        const size_t first_cold_node = graph().nodes().size();
        block.sum = add_chain(chain, values_, offload_.host);
        if (offload_.help[gpu].hot_experts > 0) add_hot(chain, gpu, first_cold_node, block);
        // A last block may see only the few tokens whose logits are wanted.
        if (offload_.help[gpu].streams && block.ids.type.shape[0].symbol == Symbol::tokens)
            add_streamed(chain, gpu, block);
        values_[whole_.graph.nodes()[chain.nodes.back()].outputs[0].id] = block.sum;
        if (block.hot || block.streamed) blocks_.push_back(std::move(block));
    }

    const ModelGraph& whole_;
    const ExpertOffload& offload_;
    std::vector<Value> values_;  // by the whole model's id

    ModelGraph model_;
    std::vector<int> wishes_;
    std::vector<OffloadedBlock> blocks_;
};

}  // namespace

std::vector<ExpertChain> find_expert_chains(const ModelGraph& model) {
    const ChainFinder finder(model);
    std::vector<ExpertChain> chains;
    for (size_t i = 0; i < model.graph.nodes().size(); i++) {
        if (!model.graph.nodes()[i].as<op::Route>()) continue;
        if (std::optional<ExpertChain> chain = finder.chain_after(i)) chains.push_back(*std::move(chain));
    }
    return chains;
}

bool is_offloaded(const ExpertChain& chain, const ModelGraph& model, const Placement& placement, int host) {
    return placement.nodes[chain.route_node] != host && std::ranges::all_of(chain.nodes, [&](size_t node) {
               return !model.graph.nodes()[node].as<op::ExpertMatMul>() || placement.nodes[node] == host;
           });
}

Result<RewrittenModel> offload_experts(const ModelGraph& model, const ExpertOffload& offload) {
    SKIFF_TRY(model.graph.status());
    return Offloader(model, offload).run();
}

}  // namespace skiff
