// What the type checks of the ops share.
#pragma once

#include "graph/ops.h"

namespace skiff {

inline Status expect_shape(const Value& value, std::string_view role, Format format, const Shape& shape) {
    if (!value) return fail("{} is missing", role);
    if (value.type.format == format && value.type.shape == shape) return {};
    return fail("{} is {}, not {}", role, to_string(value.type), to_string(TensorType{format, shape}));
}

inline Status expect_optional(const Value& value, std::string_view role, const Shape& shape) {
    return value ? expect_shape(value, role, Format::f32, shape) : Status();
}

inline Status expect_rank(const Value& value, std::string_view role, Format format, int rank) {
    if (!value) return fail("{} is missing", role);
    if (value.type.format == format && value.type.rank() == rank) return {};
    return fail("{} is {}, not {} with {} axes", role, to_string(value.type), info(format).name, rank);
}

// An f32 tensor whose last axis is a constant.
inline Status expect_rows(const Value& value) {
    if (!value) return fail("x is missing");
    if (value.type.format == Format::f32 && !value.type.shape.back().is_symbol()) return {};
    return fail("x is {}, not f32 rows of a fixed width", to_string(value.type));
}

inline Status expect_matrix(const Value& value, std::string_view role) {
    if (!value) return fail("{} is missing", role);
    if (can_decode(value.type.format) && value.type.rank() == 2) return {};
    return fail("{} is {}, not a matrix of a supported type", role, to_string(value.type));
}

inline Status expect_plane(const Value& value, std::string_view role) {
    if (!value) return fail("{} is missing", role);
    const TensorType& type = value.type;
    if ((type.format == Format::f32 || is_cache_format(type.format)) && type.rank() == 4 &&
        !type.shape[0].is_symbol() && type.size(2) == page_tokens && type.layout == Layout::plain)
        return {};
    return fail("{} is {}, not plain pages of {} entries", role, to_string(type), page_tokens);
}

inline TensorType floats(Shape shape) { return {Format::f32, std::move(shape)}; }

}  // namespace skiff
