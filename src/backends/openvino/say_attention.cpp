// Attention on OpenVINO's variables. All sequences' rows lie on one axis, and masks say who sees which: see state.h.
#include <algorithm>

#include "backends/openvino/translator.h"

namespace skiff::openvino {
namespace {

using Attention = op::Attention;
constexpr int rows_axis = 2;
const Sizes swap_rows_and_heads = {0, 2, 1, 3};

// The form in which the plug-ins recognize grouped queries, and then copy nothing.
Port repeat_heads(Ir& ir, Port rows, int64_t heads, int64_t group, int64_t width) {
    if (group == 1) return rows;
    const Port single = ir.op("Unsqueeze", {rows, ir.integers({2})});
    const Port repeated = ir.op("Broadcast", {single, ir.integers({1, 1, group, 1, 1})}, "mode='bidirectional'");
    return ir.reshape(repeated, {1, heads, any_size, width});
}

}  // namespace

std::vector<Port> Translator::say(const op::CacheWrite& /*write*/) {
    using Write = op::CacheWrite;
    const Location cache = step_->inputs[Write::cache], slots = step_->inputs[Write::slots];
    written_[key_of(cache)] = {input(Write::x), slots};
    made_.writes.push_back({{ir_.result(input(Write::x)), cache, type(Write::cache)}, slots});
    if (has(Write::queries)) made_.writes.back().queries = ir_.result(input(Write::queries));
    return {};
}

PlaneGroup& Translator::group_of_keys() {
    const auto written = written_.find(key_of(step_->inputs[Attention::keys]));
    PlaneGroup wanted = {step_->inputs[Attention::sequences], step_->inputs[Attention::page_table],
                         written == written_.end() ? Location() : written->second.slots};
    for (PlaneGroup& group : made_.groups)
        if (key_of(group.page_table) == key_of(wanted.page_table) && key_of(group.slots) == key_of(wanted.slots))
            return group;
    return made_.groups.emplace_back(std::move(wanted));
}

Port Translator::rows_of_plane(int slot, PlaneGroup& group) {
    const PlaceKey place = key_of(step_->inputs[slot]);
    if (planes_.contains(place)) return planes_[place];
    const int64_t heads = type(slot).size(1), width = type(slot).width();
    const Sizes sizes = {any_size, heads, any_size, width};
    const Ir::Parameter first = ir_.parameter(Element::f32, sizes);
    group.planes.push_back({first.index, step_->inputs[slot], type(slot)});
    const std::string name = fmt::format("plane{}", first.index);
    Port rows = ir_.read_variable(name, sizes, first.port);
    if (const auto written = written_.find(place); written != written_.end()) {
        if (!made_.beams) {
            const Ir::Parameter beams = ir_.parameter(Element::i32, {any_size});
            made_.beams = beams.index;
            parameters_[beams.index] = beams.port;
        }
        const Port added = ir_.reshape(written->second.rows, {1, any_size, heads, width});
        rows = ir_.concat({ir_.gather(rows, parameters_[*made_.beams], 0), ir_.transpose(added, swap_rows_and_heads)},
                          rows_axis);
    }
    ir_.assign(name, rows);
    return planes_[place] = rows;
}

Port Translator::mask_for(const Attention& attention, PlaneGroup& group) {
    const auto new_parameter = [&] {
        const Ir::Parameter made = ir_.parameter(Element::f32, {1, 1, any_size, any_size});
        parameters_[made.index] = made.port;
        return made.index;
    };
    auto mask = std::ranges::find_if(group.masks, [&](const Mask& known) {
        return known.causal == attention.causal && known.window == attention.window;
    });
    if (mask == group.masks.end())
        mask = group.masks.insert(mask, {new_parameter(), attention.causal, attention.window});
    if (!has(Attention::slopes)) return parameters_[mask->parameter];
    if (!mask->distances) mask->distances = new_parameter();
    const Port penalties =
        ir_.op("Multiply", {parameters_[*mask->distances], input(Attention::slopes, {1, any_size, 1, 1})});
    return ir_.op("Subtract", {parameters_[mask->parameter], penalties});
}

std::vector<Port> Translator::say(const Attention& attention) {
    PlaneGroup& group = group_of_keys();
    const int64_t heads = type(Attention::queries).size(1), cache_heads = type(Attention::keys).size(1),
                  key_size = type(Attention::keys).width(), value_size = attention.value_size(step_->node.inputs);
    const Port queries = ir_.transpose(input(Attention::queries, {1, any_size, heads, key_size}), swap_rows_and_heads);
    const Port keys = rows_of_plane(Attention::keys, group);
    const Port values =
        attention.latent_size ? ir_.slice(keys, 3, 0, value_size) : rows_of_plane(Attention::values, group);
    const Port mask = mask_for(attention, group), scale = ir_.number(attention.scale);

    Port result;
    if (attention.soft_cap == 0 && !has(Attention::sinks) && !attention.latent_size) {
        result = ir_.op("ScaledDotProductAttention",
                        {queries, repeat_heads(ir_, keys, heads, heads / cache_heads, key_size),
                         repeat_heads(ir_, values, heads, heads / cache_heads, value_size), mask, scale},
                        "causal='false'");
    } else {
        // A group's heads are further rows of one product.
        const Port each_head =
            ir_.op("Maximum", {ir_.op("ShapeOf", {mask}, "output_type='i32'"), ir_.integers({1, heads, 0, 0})});
        const Port products = ir_.times_transposed(ir_.reshape(queries, {1, cache_heads, any_size, key_size}), keys);
        Port scores = ir_.op("Multiply", {ir_.op("Reshape", {products, each_head}, "special_zero='false'"), scale});
        if (attention.soft_cap != 0) {
            const Port cap = ir_.number(attention.soft_cap);
            scores = ir_.op("Multiply", {ir_.op("Tanh", {ir_.op("Divide", {scores, cap})}), cap});
        }
        scores = ir_.op("Add", {scores, mask});
        Port weights;
        if (has(Attention::sinks)) {
            const Port one_column = ir_.op("Minimum", {each_head, ir_.integers({1, heads, INT32_MAX, 1})});
            const Port sinks =
                ir_.op("Broadcast", {input(Attention::sinks, {1, heads, 1, 1}), one_column}, "mode='numpy'");
            weights = ir_.slice(ir_.softmax(ir_.concat({scores, sinks}, 3)), 3, 0, -1);
        } else {
            weights = ir_.softmax(scores);
        }
        const Port each_group =
            ir_.concat({ir_.integers({1, cache_heads, any_size}), ir_.slice(each_head, 0, 3, 4)}, 0);
        const Port mixed = ir_.op("MatMul", {ir_.op("Reshape", {weights, each_group}, "special_zero='false'"), values},
                                  "transpose_a='false' transpose_b='false'");
        result = ir_.reshape(mixed, {1, heads, any_size, value_size});
    }
    return {ir_.reshape(ir_.transpose(result, swap_rows_and_heads), {any_size, heads, value_size})};
}

}  // namespace skiff::openvino
