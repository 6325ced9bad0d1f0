// The type checks of the ops that serve programs of tensors.
#include <algorithm>

#include "base/numeric.h"
#include "graph/operands.h"

namespace skiff::op {
namespace {

Status expect_fixed(const Value& value, std::string_view role, int rank) {
    SKIFF_TRY(expect_rank(value, role, Format::f32, rank));
    return value.type.shape[0].is_symbol() ? fail("{} has no fixed size", role) : Status();
}

Status check_indexed(int64_t size) {
    if (size >= 1 && size <= max_indexed_size) return {};
    return fail("an indexed axis has {} elements, not from 1 to {}", size, max_indexed_size);
}

Status check_indices(const Value& x, const Value& indices) {
    SKIFF_TRY(expect_fixed(x, "x", 3));
    SKIFF_TRY(expect_fixed(indices, "the index tensor", 3));
    for (const int axis : {0, 2})
        if (indices.type.size(axis) != 1 && indices.type.size(axis) != x.type.size(axis))
            return fail("the indices {} do not fit {}", to_string(indices.type), to_string(x.type));
    return {};
}

}  // namespace

OutputTypes Iota::check(Inputs /*inputs*/) const {
    SKIFF_TRY(check_indexed(size));
    return std::vector{floats({size})};
}

OutputTypes Convert::check(Inputs inputs) const {
    const TensorType& from = inputs[x].type;
    if (!inputs[x] || (from.format != Format::f32 && from.format != Format::i32) || from.shape[0].is_symbol())
        return fail("x must be f32 or i32, of a fixed size");
    return std::vector{TensorType{from.format == Format::f32 ? Format::i32 : Format::f32, from.shape}};
}

OutputTypes Clone::check(Inputs inputs) const {
    if (shape.empty() || shape[0].is_symbol() || (format != Format::i32 && !can_decode(format)))
        return fail("it needs a fixed size and a known type");
    const TensorType& from = inputs[x].type;
    if (inputs[x] && (from.format != format || from.layout != Layout::plain || from.shape[0].is_symbol()))
        return fail("{} cannot start a tensor of {}", to_string(from), info(format).name);
    return std::vector{TensorType{format, shape}};
}

OutputTypes Custom::check(Inputs inputs) const {
    for (const Value& input : inputs)
        if (!input || (input.type.format != Format::f32 && input.type.format != Format::i32) ||
            input.type.shape[0].is_symbol())
            return fail("its inputs must be f32 or i32, of a fixed size");
    return std::vector{floats({elements})};
}

OutputTypes Maximum::check(Inputs inputs) const { return Sum{}.check(inputs); }

OutputTypes Fold::check(Inputs inputs) const {
    SKIFF_TRY(expect_fixed(inputs[x], "x", static_cast<int>(copy.axes.size()) + 1));
    const Value whole = {0, floats({inputs[x].type.shape[0], elements})};
    SKIFF_ASSIGN(const std::vector<TensorType> copied, copy.check({&whole, 1}));
    SKIFF_TRY(expect_shape(inputs[x], "x", Format::f32, copied[0].shape));
    return std::vector{whole.type};
}

OutputTypes Take::check(Inputs inputs) const {
    SKIFF_TRY(check_indices(inputs[x], inputs[indices]));
    const TensorType& from = inputs[x].type;
    SKIFF_TRY(check_indexed(from.size(1)));
    return std::vector{floats({from.shape[0], inputs[indices].type.shape[1], from.shape[2]})};
}

OutputTypes ScatterAdd::check(Inputs inputs) const {
    SKIFF_TRY(check_indices(inputs[x], inputs[indices]));
    const TensorType& from = inputs[x].type;
    if (from.size(1) != inputs[indices].type.size(1))
        return fail("the indices {} do not fit {}", to_string(inputs[indices].type), to_string(from));
    SKIFF_TRY(check_indexed(size));
    if (from.size(1) > INT32_MAX) return fail("{} has too many terms", to_string(from));
    return std::vector{floats({from.shape[0], size, from.shape[2]})};
}

OutputTypes Sort::check(Inputs inputs) const {
    SKIFF_TRY(expect_fixed(inputs[x], "x", 2));
    SKIFF_TRY(check_indexed(inputs[x].type.width()));
    return std::vector{inputs[x].type};
}

Status Convolution::Axis::check() const {
    for (const auto& [what, value, least] :
         {std::tuple{"window", taps, 1}, {"stride", stride, 1}, {"padding", padding, 0}, {"dilation", dilation, 1}})
        if (value < least || value > max_step)
            return fail("a {} is {}, not from {} to {}", what, value, least, max_step);
    if (size < 1 || reach() > size + 2 * padding)
        return fail("a window of {} reaches past an axis of {}", reach(), size + 2 * padding);
    return {};
}

int64_t Convolution::image_elements() const {
    int64_t count = channels;
    for (const Axis& axis : axes) count = checked_multiply(count, axis.size).value_or(0);
    return count;
}

int64_t Convolution::terms() const {
    int64_t count = channels / groups;
    for (const Axis& axis : axes) count = checked_multiply(count, axis.taps).value_or(0);
    return count;
}

OutputTypes Convolution::check(Inputs inputs) const {
    SKIFF_TRY(expect_fixed(inputs[x], "x", 2));
    if (!inputs[weight]) return fail("the weight is missing");
    const TensorType &image = inputs[x].type, &filters = inputs[weight].type;
    if (!can_decode(filters.format) || filters.rank() < 2)
        return fail("the weight is {}, not filters of a supported type", to_string(filters));
    if (axes.empty() || std::ssize(axes) > max_axes)
        return fail("it takes 1 to {} axes, not {}", max_axes, axes.size());
    if (filters.shape[0].is_symbol() || groups < 1 || channels % groups != 0 || filters.size(0) % groups != 0)
        return fail("{} channels and the weight {} do not form {} groups", channels, to_string(filters), groups);
    int64_t results = filters.size(0);
    for (const Axis& axis : axes) {
        SKIFF_TRY(axis.check());
        results = checked_multiply(results, axis.places()).value_or(INT64_MAX);
    }
    if (image_elements() != image.width() || terms() != filters.inner_elements())
        return fail("{} does not fit the weight {}", to_string(image), to_string(filters));
    // Kernels count the elements of an image, and the places of a batch, in 32 bits.
    if (std::max(image.width(), results) > INT32_MAX || results / filters.size(0) > INT32_MAX / image.size(0))
        return fail("{} is too large", to_string(image));
    return std::vector{floats({image.shape[0], results})};
}

OutputTypes DenseAttention::check(Inputs inputs) const {
    SKIFF_TRY(expect_fixed(inputs[queries], "the query tensor", 4));
    SKIFF_TRY(expect_fixed(inputs[keys], "the key tensor", 4));
    SKIFF_TRY(expect_fixed(inputs[values], "the value tensor", 4));
    const TensorType &q = inputs[queries].type, &k = inputs[keys].type, &v = inputs[values].type;
    if (q.size(0) != k.size(0) || q.size(2) % k.size(2) != 0 || q.width() != k.width() ||
        !std::equal(k.shape.begin(), k.shape.end() - 1, v.shape.begin()))
        return fail("queries {}, keys {} and values {} do not fit", to_string(q), to_string(k), to_string(v));
    if (inputs[bias]) {
        SKIFF_TRY(expect_fixed(inputs[bias], "the bias", 4));
        Shape wanted = {q.shape[0], q.shape[2], q.shape[1], k.shape[1]};
        for (int axis = 0; axis < 3; axis++)
            if (inputs[bias].type.size(axis) == 1) wanted[axis] = 1;
        SKIFF_TRY(expect_shape(inputs[bias], "the bias", Format::f32, wanted));
    }
    SKIFF_TRY(expect_optional(inputs[sinks], "the sink list", {q.shape[2]}));
    SKIFF_TRY(check_indexed(std::max(q.size(1), k.size(1))));
    if (q.size(0) * k.size(2) > UINT16_MAX) return fail("{} has too many heads", to_string(k));
    if (window < 0 || window > INT32_MAX) return fail("a window of {} is out of range", window);
    return std::vector{floats({q.shape[0], q.shape[1], q.shape[2], v.shape[3]})};
}

OutputTypes LinearScan::check(Inputs inputs) const {
    SKIFF_TRY(expect_fixed(inputs[queries], "the query tensor", 4));
    SKIFF_TRY(expect_fixed(inputs[values], "the value tensor", 4));
    const Shape& q = inputs[queries].type.shape;
    const Dim value_size = inputs[values].type.shape[3];
    const TensorType results = floats({q[0], q[1], q[2], value_size}), states = floats({q[0], q[2], value_size, q[3]});
    if (q[3].size > max_key_size) return fail("keys of {} are above the limit of {}", q[3].size, max_key_size);
    if (q[1].size > INT32_MAX) return fail("{} tokens are too many", q[1].size);
    SKIFF_TRY(expect_shape(inputs[values], "the value tensor", Format::f32, results.shape));
    SKIFF_TRY(expect_shape(inputs[keys], "the key tensor", Format::f32, q));
    SKIFF_TRY(expect_shape(inputs[decays], "the decay tensor", Format::f32, q));
    SKIFF_TRY(expect_optional(inputs[state], "the state", states.shape));
    SKIFF_TRY(expect_optional(inputs[bonus], "the bonus", {q[2], q[3]}));
    if (inputs[erase] || inputs[write]) {
        SKIFF_TRY(expect_shape(inputs[erase], "erase", Format::f32, q));
        SKIFF_TRY(expect_shape(inputs[write], "write", Format::f32, q));
    }
    return std::vector{results, states};
}

}  // namespace skiff::op
