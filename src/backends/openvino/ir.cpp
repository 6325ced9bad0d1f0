#include "backends/openvino/ir.h"

#include <algorithm>
#include <iterator>

#include "base/numeric.h"

namespace skiff::openvino {
namespace {

struct ElementInfo {
    std::string_view name;
    int bits;
};

ElementInfo about(Element element) {
    switch (element) {
        case Element::bf16: return {"bf16", 16};
        case Element::f16: return {"f16", 16};
        case Element::f32: return {"f32", 32};
        case Element::i32: return {"i32", 32};
        case Element::u4: return {"u4", 4};
        case Element::u8: break;
    }
    return {"u8", 8};
}

size_t bytes_of(Element element, const Sizes& sizes) {
    int64_t bits = about(element).bits;
    for (const int64_t size : sizes) bits *= size;
    return ceil_div(bits, 8);
}

std::string listed(const Sizes& sizes) {
    std::string text;
    for (const int64_t size : sizes) text += (text.empty() ? "" : ",") + (size < 0 ? "?" : std::to_string(size));
    return text;
}

std::string typed(Element element, const Sizes& sizes) {
    return fmt::format("element_type='{}' shape='{}'", about(element).name, listed(sizes));
}

}  // namespace

Port Ir::op(std::string_view type, const std::vector<Port>& inputs, std::string attributes, int outputs) {
    identity_ += fmt::format("\n{} {}", type, attributes);
    for (const Port& input : inputs) identity_ += fmt::format(" {}.{}", input.layer, input.index);
    layers_.push_back({std::string(type), std::move(attributes), inputs, outputs});
    return {static_cast<int>(layers_.size()) - 1};
}

Ir::Parameter Ir::parameter(Element element, const Sizes& sizes) {
    return {parameters_++, op("Parameter", {}, typed(element, sizes))};
}

int Ir::result(Port port) {
    op("Result", {port}, {}, 0);
    return results_++;
}

Port Ir::constant(Element element, const Sizes& sizes, const std::byte* data, std::string_view name) {
    const Port port = op("Const", {}, typed(element, sizes));
    layers_.back().data = {data, bytes_of(element, sizes)};
    identity_ += name;
    return port;
}

Port Ir::literal(Element element, const Sizes& sizes, const void* data) {
    const auto* first = static_cast<const std::byte*>(data);
    const std::vector<std::byte>& kept = literals_.emplace_back(first, first + bytes_of(element, sizes));
    return constant(element, sizes, kept.data(), {static_cast<const char*>(data), kept.size()});
}

Port Ir::integers(const Sizes& values, const Sizes& sizes) {
    return literal(Element::i32, sizes, std::vector<int32_t>(values.begin(), values.end()).data());
}

Port Ir::read_variable(std::string_view name, const Sizes& sizes, Port first) {
    return op("ReadValue", {first},
              fmt::format("variable_id='{}' variable_type='f32' variable_shape='{}'", name, listed(sizes)));
}

void Ir::assign(std::string_view name, Port value) { op("Assign", {value}, fmt::format("variable_id='{}'", name)); }

Port Ir::convert(Port x, Element element) {
    return op("Convert", {x}, fmt::format("destination_type='{}'", about(element).name));
}

Port Ir::slice(Port x, int axis, int64_t first, int64_t end) {
    return op("Slice", {x, integers({first}), integers({end}), integers({1}), integers({axis})});
}

Port Ir::gather(Port x, Port indices, int axis, int batch_axes) {
    return op("Gather", {x, indices, integer(axis)}, fmt::format("batch_dims='{}'", batch_axes));
}

Port Ir::concat(const std::vector<Port>& parts, int axis) {
    return op("Concat", parts, fmt::format("axis='{}'", axis));
}

Port Ir::pad_end(Port x, int64_t count, float value) {
    return count == 0 ? x
                      : op("Pad", {x, integers({0, 0}), integers({0, count}), number(value)}, "pad_mode='constant'");
}

Port Ir::reduce(std::string_view type, Port x, int axis, bool keep_axis) {
    return op(type, {x, integers({axis})}, fmt::format("keep_dims='{}'", keep_axis));
}

Port Ir::top(Port x, int64_t count, int axis) {
    return op("TopK", {x, integer(count)},
              fmt::format("axis='{}' mode='max' sort='value' index_element_type='i32' stable='true'", axis), 2);
}

std::span<const std::byte> Ir::memory() const {
    const std::byte* first = nullptr;
    uintptr_t end = 0;
    for (const Layer& layer : layers_) {
        if (layer.data.empty()) continue;
        if (!first || std::less()(layer.data.data(), first)) first = layer.data.data();
        end = std::max(end, reinterpret_cast<uintptr_t>(layer.data.data()) + layer.data.size());
    }
    return {first, end - reinterpret_cast<uintptr_t>(first)};
}

// A layer's ports are numbered through, inputs first. OpenVINO infers their types and shapes.
std::string Ir::xml() const {
    const auto base = reinterpret_cast<uintptr_t>(memory().data());
    std::string layers, edges;
    for (size_t id = 0; id < layers_.size(); id++) {
        const Layer& layer = layers_[id];
        layers += fmt::format("<layer id='{0}' name='{1}{0}' type='{1}' version='opset15'><data {2}", id, layer.type,
                              layer.attributes);
        if (!layer.data.empty())
            layers += fmt::format(" offset='{}' size='{}'", reinterpret_cast<uintptr_t>(layer.data.data()) - base,
                                  layer.data.size());
        layers += "/><input>";
        size_t port = 0;
        for (const Port& input : layer.inputs) {
            layers += fmt::format("<port id='{}'/>", port);
            edges += fmt::format("<edge from-layer='{}' from-port='{}' to-layer='{}' to-port='{}'/>\n", input.layer,
                                 layers_[input.layer].inputs.size() + input.index, id, port++);
        }
        layers += "</input><output>";
        for (int i = 0; i < layer.outputs; i++)
            layers += fmt::format("<port id='{}' precision='UNSPECIFIED'/>", port++);
        layers += "</output></layer>\n";
    }
    return fmt::format("<net name='skiff' version='11'><layers>\n{}</layers><edges>\n{}</edges></net>\n", layers,
                       edges);
}

}  // namespace skiff::openvino
