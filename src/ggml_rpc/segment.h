// A run of the client's nodes as one Graph. It reads the client's memory before it starts, and writes it at its end.
#pragma once

#include <functional>

#include "ggml_rpc/client_graph.h"
#include "ggml_rpc/mirrors.h"
#include "graph/graph.h"

namespace skiff::ggml_rpc {

// Writes the real rows of an input, before each launch.
using Fill = std::function<Status(std::byte* destination)>;

struct Segment {
    struct Input {
        std::string reader;  // the first node's label
        Fill fill;           // or else:
        std::shared_ptr<Mirror> mirror;
        Image image;
    };
    struct Store {
        Tensor target;
        Value value;  // with the target's elements, in order
    };

    Graph graph;
    int64_t tokens = 0, pages = 0;  // the real sizes of the symbols; 0 until a node needs them
    std::vector<Input> inputs;      // in the graph's order
    std::vector<Range> reads;
    std::vector<Store> stores;

    // Few, so that one plan serves many steps.
    Bounds bounds() const;
};

// A node cannot join a segment if it has other sizes for the symbols, or needs in memory what the segment computes.
// The builder is then blocked, and its segment is spoiled. The first node always fits.
class SegmentBuilder {
public:
    SegmentBuilder(const Device& device, Mirrors& mirrors) : device_(device), mirrors_(mirrors) {}

    // A node's reads come before all of its writes.
    void begin(const ClientNode& node) { node_ = &node, visible_stores_ = segment_.stores.size(); }
    bool is_blocked() const { return is_blocked_; }
    Segment finish() { return std::move(segment_); }

    Graph& graph() { return segment_.graph; }
    const Device& device() const { return device_; }
    Bounds bounds() const { return segment_.bounds(); }

    Dim tokens(int64_t count);
    Dim pages(int64_t count);
    // For an op on rows: the tensor's own shape, with its slowest axis as the tokens.
    Shape shape_of(const Tensor& tensor);
    // The shape in which an operand of these sizes, each 1 or the result's, meets shape_of(result).
    Shape shape_within(const Axes& sizes, const Tensor& result);

    // As f32, in any shape with as many elements.
    Value read(const Tensor& tensor, const Shape& shape);
    Value read(const Tensor& tensor) { return read(tensor, shape_of(tensor)); }
    // For an operand that tiles the result.
    Value read_repeated(const Tensor& operand, const Tensor& result);
    // As i32, each checked against the limit if there is one.
    Value read_integers(const Tensor& tensor, const Shape& shape, std::optional<int64_t> limit);
    Value read_weight(const Tensor& tensor, const Shape& shape, Use use);
    Value read_image(const Image& image, const Shape& shape);
    // `fill` reads only these tensors.
    Value feed(const TensorType& type, const std::vector<Tensor>& sources, Fill fill);
    Value constant(const TensorType& type, const SharedBytes& bytes);

    void write(const Tensor& target, const Value& value);

private:
    struct Reading {
        Tensor tensor;
        TensorType type;
        std::optional<int64_t> limit;
        bool operator==(const Reading&) const = default;
    };

    Value block();
    bool check(const Status& status);
    const Segment::Store* last_store_in(const Tensor& tensor) const;
    Value read_computed(const Tensor& tensor, const Segment::Store& store, const Shape& shape);
    Value add_input(const TensorType& type, const std::vector<Tensor>& sources, Segment::Input input);
    Value feed_once(const Reading& reading, Fill fill);

    const Device& device_;
    Mirrors& mirrors_;
    Segment segment_;
    std::vector<std::pair<Reading, Value>> fed_;
    const ClientNode* node_ = nullptr;
    size_t visible_stores_ = 0;
    bool is_blocked_ = false;
};

}  // namespace skiff::ggml_rpc
