#include <algorithm>

#include "backends/openvino/translator.h"
#include "backends/openvino/weights.h"

namespace skiff::openvino {
namespace {

template <class Kind>
constexpr bool is_known = requires(Translator translator, Kind kind) { translator.say(kind); };

Port widened(Ir& ir, Port x, Element element) {
    return element == Element::f16 || element == Element::bf16 ? ir.convert(x, Element::f32) : x;
}

}  // namespace

Element element_of(Format format) {
    switch (format) {
        case Format::f16: return Element::f16;
        case Format::bf16: return Element::bf16;
        case Format::i32: return Element::i32;
        default: return Element::f32;
    }
}

bool can_translate(const Node& node) {
    if (is_fused(node) || !std::visit([]<class Kind>(const Kind&) { return is_known<Kind>; }, node.op)) return false;
    if (node.as<op::Attention>()) return !node.inputs[op::Attention::bias];
    return node.as<op::CacheWrite>() || std::ranges::none_of(node.inputs, [](const Value& input) {
               return input && is_quantized(input.type.format) && input.type.layout != compressed_layout;
           });
}

Sizes Translator::sizes_of(const TensorType& type) {
    Sizes sizes;
    for (const Dim& dim : type.shape) sizes.push_back(dim.is_symbol() ? any_size : dim.size);
    return sizes;
}

Port Translator::input(int slot) { return input(slot, sizes_of(type(slot))); }

Port Translator::input(int slot, const Sizes& sizes) {
    const Location place = step_->inputs[slot];
    auto held = values_.find(key_of(place));
    if (held == values_.end()) {
        const Element element = element_of(type(slot).format);
        Held first = {.sizes = sizes_of(type(slot))};
        const BufferRef memory = place.resolve(bindings_);
        if (constant_id(memory) && first.sizes[0] != any_size) {
            first.port = constant_at(ir_, element, first.sizes, memory);
        } else {
            const Ir::Parameter parameter = ir_.parameter(element, first.sizes);
            made_.inputs.push_back({parameter.index, place, type(slot)});
            first.port = parameter.port;
        }
        first.port = widened(ir_, first.port, element);
        held = values_.emplace(key_of(place), std::move(first)).first;
    }
    return held->second.sizes == sizes ? held->second.port : ir_.reshape(held->second.port, sizes);
}

Port Translator::matrix(int slot, int64_t index) {
    const TensorType& weight = type(slot);
    const BufferRef place = step_->inputs[slot].resolve(bindings_);
    if (weight.layout == compressed_layout) return expand_matrix(ir_, weight, place, index);
    const Sizes all = sizes_of(weight);
    if (!constant_id(place) || all[0] == any_size)
        return weight.rank() == 2 ? input(slot) : ir_.gather(input(slot), ir_.integer(index), 0);
    const BufferRef start = place + index * stored_bytes(weight.format, weight.size(-2) * weight.width());
    const Element element = element_of(weight.format);
    return widened(ir_, constant_at(ir_, element, {weight.size(-2), weight.width()}, start), element);
}

Status Translator::add(const Step& step) {
    step_ = &step;
    const auto is_bound = [&](int slot) { return step.inputs[slot].space == Location::input; };
    for (int slot = 0; slot < std::ssize(step.inputs); slot++)
        if (has(slot) && type(slot).layout == compressed_layout && !constant_id(step.inputs[slot].resolve(bindings_)))
            return fail("OpenVINO needs the quantized weight of {} to be a constant", op_name(step.node.op));
    if (step.node.as<op::CacheWrite>() && (!is_bound(op::CacheWrite::cache) || !is_bound(op::CacheWrite::slots) ||
                                           written_.contains(key_of(step.inputs[op::CacheWrite::cache])) ||
                                           planes_.contains(key_of(step.inputs[op::CacheWrite::cache]))))
        return fail("OpenVINO writes a cache once in a step, before it is read, and at slots that are an input");
    if (step.node.as<op::Attention>() &&
        !(is_bound(op::Attention::keys) && is_bound(op::Attention::sequences) && is_bound(op::Attention::page_table)))
        return fail("OpenVINO needs attention's cache, sequences and page table to be inputs");

    const std::vector<Port> outputs = std::visit(
        [&]<class Kind>(const Kind& kind) {
            if constexpr (is_known<Kind>) return say(kind);
            return std::vector<Port>();
        },
        step.node.op);
    for (size_t i = 0; i < outputs.size(); i++) {
        const TensorType& output = step.node.outputs[i].type;
        values_[key_of(step.outputs[i])] = {outputs[i], sizes_of(output)};
        if (step.outputs[i].space == Location::output)
            made_.outputs.push_back({ir_.result(outputs[i]), step.outputs[i], output});
    }
    return {};
}

Result<Translation> translate(const Schedule& schedule, const Bindings& bindings) {
    Translator translator(bindings);
    for (const Step& step : schedule.steps) SKIFF_TRY(translator.add(step));
    return std::move(translator).finish();
}

}  // namespace skiff::openvino
