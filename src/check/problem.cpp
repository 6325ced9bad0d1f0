#include "check/problem.h"

#include "formats/cache_rounding.h"

namespace skiff::checks {
namespace {

Value add_input(Problem& problem, TensorType type, Source source) {
    Value value = problem.graph.input(fmt::format("input {}", problem.sources.size()), std::move(type));
    if (value) problem.sources.push_back(std::move(source));
    return value;
}

}  // namespace

int64_t real_rows(const TensorType& type, const Counts& counts) {
    const Dim& first = type.shape[0];
    return first.is_symbol() ? counts[static_cast<int>(first.symbol)] : first.size;
}

Value Problem::constant(Format format, Shape shape, SharedBytes bytes, std::optional<Use> use) {
    return add_input(*this, {format, std::move(shape)}, {Source::constant, use, std::move(bytes)});
}

Value Problem::constant(Shape shape, std::vector<float> values) {
    return constant(Format::f32, std::move(shape), SharedBytes::adopt(std::move(values)));
}

Value Problem::step_input(Format format, Shape shape, int64_t columns) {
    return add_input(*this, {format, std::move(shape)}, {.kind = Source::step, .columns = columns});
}

Value Problem::cache(Format format, Shape shape, Use use, std::vector<int32_t> slots, std::vector<float> rows) {
    round_to(format, rows);
    return add_input(*this, {format, std::move(shape)},
                     {Source::cache, use, SharedBytes::adopt(std::move(rows)), std::move(slots)});
}

void round_to(Format format, std::span<float> values) {
    std::vector<std::byte> stored(stored_bytes(format, std::ssize(values)));
    encode(format, values, stored.data());
    decode(format, stored.data(), values);
}

void round_heads(Format format, int64_t width, std::span<float> heads, std::span<const float> queries) {
    std::vector<std::byte> stored(stored_bytes(format, width));
    for (size_t at = 0; at < heads.size(); at += width) {
        const size_t group = queries.size() / heads.size();
        encode_head(format, heads.subspan(at, width), queries.subspan(at * group, width * group), stored.data());
        decode(format, stored.data(), heads.subspan(at, width));
    }
}

}  // namespace skiff::checks
