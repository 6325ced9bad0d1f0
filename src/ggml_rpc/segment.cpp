#include "ggml_rpc/segment.h"

#include <algorithm>

namespace skiff::ggml_rpc {
namespace {

int slowest_axis(const Axes& sizes) {
    int axis = 3;
    while (axis > 0 && sizes[axis] == 1) axis--;
    return axis;
}

// The axes from `slowest` down.
Shape reversed(const Axes& sizes, int slowest) { return {sizes.rend() - slowest - 1, sizes.rend()}; }

// The copy that takes `part` out of `whole`, which is dense, if each of its tokens lies within the same one of these.
std::optional<op::Copy> copy_within(const Tensor& part, const Tensor& whole, int64_t tokens) {
    constexpr int64_t unit = sizeof(float);
    const int64_t token_bytes = whole.extent() / tokens;
    const auto offset = static_cast<int64_t>(part.address - whole.address);
    Tensor first = part;
    if (tokens > 1) {
        const int axis = slowest_axis(part.sizes);
        if (part.sizes[axis] != tokens || part.strides[axis] != token_bytes) return std::nullopt;
        first = part.part(axis, 0);
    }
    if (offset % unit != 0 || offset + first.extent() > token_bytes) return std::nullopt;
    op::Copy copy = {.offset = offset / unit};
    for (int axis = slowest_axis(first.sizes); axis >= 0; axis--) {
        if (first.strides[axis] % unit != 0) return std::nullopt;
        copy.axes.push_back({first.sizes[axis], first.strides[axis] / unit});
    }
    return copy;
}

}  // namespace

Bounds Segment::bounds() const {
    constexpr int64_t widest_bucket = 512;
    const int64_t most = tokens > widest_bucket ? round_up(tokens, widest_bucket)
                                                : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(tokens)));
    return {.tokens = most, .page_entries = std::max<int64_t>(pages, 1), .sequence_tokens = most};
}

Value SegmentBuilder::block() {
    is_blocked_ = true;
    graph().set_error(fail("the node needs a segment of its own"));
    return {};
}

bool SegmentBuilder::check(const Status& status) {
    if (!status) graph().set_error(status.error());
    return graph().status().ok();
}

Dim SegmentBuilder::tokens(int64_t count) {
    if (segment_.tokens == 0) segment_.tokens = count;
    if (segment_.tokens != count) block();
    return Symbol::tokens;
}

Dim SegmentBuilder::pages(int64_t count) {
    if (segment_.pages == 0) segment_.pages = count;
    if (segment_.pages != count) block();
    return Symbol::page_entries;
}

Shape SegmentBuilder::shape_of(const Tensor& tensor) {
    const int axis = slowest_axis(tensor.sizes);
    Shape shape = reversed(tensor.sizes, axis);
    // ggml's shapes do not show an axis of one token.
    if (axis == 0 || segment_.tokens == 1)
        shape.insert(shape.begin(), tokens(1));
    else
        shape[0] = tokens(tensor.sizes[axis]);
    return shape;
}

Shape SegmentBuilder::shape_within(const Axes& sizes, const Tensor& result) {
    const Dim first = shape_of(result)[0];
    Shape shape = reversed(sizes, slowest_axis(sizes));
    if (segment_.tokens > 1 && slowest_axis(sizes) == slowest_axis(result.sizes)) shape[0] = first;
    return shape;
}

const Segment::Store* SegmentBuilder::last_store_in(const Tensor& tensor) const {
    const Range range = tensor.range();
    for (size_t i = visible_stores_; i-- > 0;)
        if (segment_.stores[i].target.range().overlaps(range)) return &segment_.stores[i];
    return nullptr;
}

Value SegmentBuilder::read_computed(const Tensor& tensor, const Segment::Store& store, const Shape& shape) {
    const Tensor& whole = store.target;
    if (tensor.format != Format::f32 || whole.format != Format::f32 || !whole.is_dense() ||
        !whole.range().contains(tensor.range()) || !shape[0].is_symbol())
        return block();
    Value value = store.value;
    if (!tensor.is_dense() || tensor.range() != whole.range()) {
        const std::optional<op::Copy> copy = copy_within(tensor, whole, segment_.tokens);
        if (!copy) return block();
        value = graph().apply(*copy, {value});
    }
    return value.type.shape == shape ? value : graph().view(value, shape);
}

Value SegmentBuilder::add_input(const TensorType& type, const std::vector<Tensor>& sources, Segment::Input input) {
    for (const Tensor& source : sources) {
        if (last_store_in(source)) return block();
        segment_.reads.push_back(source.range());
    }
    input.reader = node_->label();
    segment_.inputs.push_back(std::move(input));
    return graph().input("an operand", type);
}

Value SegmentBuilder::feed(const TensorType& type, const std::vector<Tensor>& sources, Fill fill) {
    return add_input(type, sources, {.fill = std::move(fill)});
}

// Fusion joins products only if they read the same value.
Value SegmentBuilder::feed_once(const Reading& reading, Fill fill) {
    if (last_store_in(reading.tensor)) return block();
    for (const auto& [known, value] : fed_)
        if (known == reading) return value;
    return fed_.emplace_back(reading, feed(reading.type, {reading.tensor}, std::move(fill))).second;
}

Value SegmentBuilder::constant(const TensorType& type, const SharedBytes& bytes) {
    return feed(type, {}, [bytes](std::byte* destination) {
        std::ranges::copy(bytes.bytes, destination);
        return Status();
    });
}

Value SegmentBuilder::read(const Tensor& tensor, const Shape& shape) {
    if (!can_decode(tensor.format)) check(fail("{} does not hold real numbers", to_string(tensor)));
    if (!graph().status()) return {};
    if (const Segment::Store* store = last_store_in(tensor)) return read_computed(tensor, *store, shape);
    return feed_once({tensor, {Format::f32, shape}}, [tensor](std::byte* destination) {
        read_floats(tensor, reinterpret_cast<float*>(destination));
        return Status();
    });
}

Value SegmentBuilder::read_repeated(const Tensor& operand, const Tensor& result) {
    if (!tiles(operand.sizes, result.sizes) || !can_decode(operand.format))
        check(fail("{} cannot be repeated to {}", to_string(operand), to_string(result)));
    if (!graph().status()) return {};
    const auto broadcasts = [](int64_t size, int64_t all) { return size == 1 || size == all; };
    if (!std::ranges::equal(operand.sizes, result.sizes, broadcasts)) {
        return feed({Format::f32, shape_of(result)}, {operand}, [operand, result](std::byte* destination) {
            std::vector<float> values(operand.elements());
            read_floats(operand, values.data());
            tile(reinterpret_cast<const std::byte*>(values.data()), operand.sizes, sizeof(float), result.sizes,
                 destination);
            return Status();
        });
    }
    Shape shape = shape_within(operand.sizes, result);
    if (segment_.tokens == 1 && last_store_in(operand)) {
        shape = reversed(operand.sizes, slowest_axis(result.sizes));
        shape.insert(shape.begin(), Symbol::tokens);
    }
    return read(operand, shape);
}

Value SegmentBuilder::read_integers(const Tensor& tensor, const Shape& shape, std::optional<int64_t> limit) {
    if (tensor.format != Format::i32) check(fail("{} is not i32", to_string(tensor)));
    if (!graph().status()) return {};
    return feed_once({tensor, {Format::i32, shape}, limit}, [tensor, limit](std::byte* destination) -> Status {
        if (limit) SKIFF_TRY(read_indices(tensor, *limit));
        pack(tensor, destination);
        return {};
    });
}

Value SegmentBuilder::read_weight(const Tensor& tensor, const Shape& shape, Use use) {
    if (!can_decode(tensor.format)) check(fail("{} does not hold real numbers", to_string(tensor)));
    if (!graph().status()) return {};
    TensorType type = {tensor.format, shape};
    type.layout = device_.layout_for(type, use);
    return read_image({Image::weight, tensor, type}, shape);
}

Value SegmentBuilder::read_image(const Image& image, const Shape& shape) {
    if (!graph().status()) return {};
    return add_input({image.type.format, shape, image.type.layout}, {image.source},
                     {.mirror = mirrors_.find(image), .image = image});
}

void SegmentBuilder::write(const Tensor& target, const Value& value) {
    if (!check(expect_writable(target))) return;
    SKIFF_ASSERT(value.type.elements({.tokens = segment_.tokens}) == target.elements());
    segment_.stores.push_back({target, value});
}

}  // namespace skiff::ggml_rpc
