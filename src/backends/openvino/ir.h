// Writes a model in OpenVINO's own format, the XML of its IR version 11.
#pragma once

#include <deque>

#include "backends/openvino/library.h"

namespace skiff::openvino {

constexpr int64_t any_size = -1;

// An output of a layer.
struct Port {
    int layer = -1, index = 0;
    Port next() const { return {layer, index + 1}; }
};

class Ir {
public:
    struct Parameter {
        int index;
        Port port;
    };

    Parameter parameter(Element element, const Sizes& sizes);
    int result(Port port);  // gives its index
    // An op of opset 15. Attributes are written as in XML.
    Port op(std::string_view type, const std::vector<Port>& inputs, std::string attributes = {}, int outputs = 1);

    // The bytes are not copied. `name` differs for all that ever lie at one address.
    Port constant(Element element, const Sizes& sizes, const std::byte* data, std::string_view name);
    // These are.
    Port literal(Element element, const Sizes& sizes, const void* data);
    Port number(float value) { return literal(Element::f32, {}, &value); }
    Port integer(int64_t value) { return integers({value}, Sizes()); }
    Port integers(const Sizes& values) { return integers(values, {std::ssize(values)}); }
    Port integers(const Sizes& values, const Sizes& sizes);

    // A variable starts as `first` in each request, and after a run holds what was assigned.
    Port read_variable(std::string_view name, const Sizes& sizes, Port first);
    void assign(std::string_view name, Port value);

    Port reshape(Port x, const Sizes& sizes) { return op("Reshape", {x, integers(sizes)}, "special_zero='false'"); }
    Port transpose(Port x, const Sizes& order) { return op("Transpose", {x, integers(order)}); }
    Port convert(Port x, Element element);
    Port slice(Port x, int axis, int64_t first, int64_t end);
    Port gather(Port x, Port indices, int axis, int batch_axes = 0);
    Port concat(const std::vector<Port>& parts, int axis);
    Port pad_end(Port x, int64_t count, float value);                      // of the second of two axes
    Port reduce(std::string_view type, Port x, int axis, bool keep_axis);  // as by "ReduceSum"
    Port softmax(Port x) { return op("Softmax", {x}, "axis='-1'"); }
    Port times_transposed(Port a, Port b) { return op("MatMul", {a, b}, "transpose_a='false' transpose_b='true'"); }
    // The values, best first and the lowest place first among equals. The next port has their places.
    Port top(Port x, int64_t count, int axis);

    // Equal for models that compute the same.
    const std::string& identity() const { return identity_; }
    // From the first constant to the last. The format has one block for all, and nothing between them is read.
    std::span<const std::byte> memory() const;
    std::string xml() const;

private:
    struct Layer {
        std::string type, attributes;
        std::vector<Port> inputs;
        int outputs;
        std::span<const std::byte> data;
    };

    std::vector<Layer> layers_;
    std::deque<std::vector<std::byte>> literals_;
    std::string identity_;
    int parameters_ = 0, results_ = 0;
};

}  // namespace skiff::openvino
