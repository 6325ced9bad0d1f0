// The ops that read or write by tensors of indices, and the change of type, which writes rows too.
#include <numeric>

#include "base/numeric.h"
#include "base/strings.h"
#include "tensor/ops/call.h"

namespace skiff::tensor {
namespace {

Results take(Call& call) {
    const Array x = call.stored(0);
    const int axis = call.axis(x, 0);
    const Array places = call.indices(1, x.size(axis)), list = places.reshape({places.elements()});
    Sizes sizes = x.sizes();
    sizes.insert(sizes.erase(sizes.begin() + axis), places.sizes().begin(), places.sizes().end());
    if (axis > 0 || x.rank() == 1 || x.format() == Format::i32)
        return one(call.input(0).take(axis, list).reshape(sizes));
    // Only the rows that are wanted are decoded.
    const Array table = x.reshape({x.size(0), x.elements() / x.size(0)});
    return one(arrays::apply(call.graph(), op::Gather{}, {table, to_integers(list)}, sizes));
}

Status check_along(const Array& x, const Array& places, int axis) {
    if (places.rank() == x.rank() && places.sizes_with(axis, 1) == x.sizes_with(axis, 1)) return {};
    return fail("the indices differ from x on another axis than {}", axis);
}

Results take_along(Call& call) {
    const Array x = call.input(0);
    const int axis = call.axis(x);
    const Array places = call.indices(1, x.size(axis));
    SKIFF_TRY(check_along(x, places, axis));
    return one(x.take(axis, places));
}

Results scatter_add(Call& call) {
    const Array x = call.input(0), terms = call.input(2);
    const int axis = call.axis(x, 0);
    const Array places = call.indices(1, x.size(axis));
    if (places.rank() != 1) SKIFF_TRY(check_along(x, places, axis));
    const Sizes wanted = places.rank() == 1 ? x.sizes_with(axis, places.size(0)) : places.sizes();
    if (terms.sizes() != wanted) return fail("the terms are not {}", arrays::to_string(wanted));
    return one(map(in0 + in1, {x, terms.scatter_add(axis, places, x.size(axis))}));
}

// Rounds rows[R, W] into `places` of a copy of `old`, or of zeros. The cache's kernel does it, on a cache whose tokens
// are runs of these rows.
Results encode_rows(const Type& type, const Array& old, const Array& places, const Array& rows) {
    if (!is_cache_format(type.format))
        return fail("it cannot round to {}, only to {}", info(type.format).name, cache_format_names);
    SKIFF_TRY(type.check());
    Graph& graph = rows.graph();
    const int64_t run = std::gcd<int64_t>(rows.size(1), 512), per_row = rows.size(1) / run;
    const int64_t runs = arrays::count_of(type.sizes) / run;
    if (runs > op::max_indexed_size) return fail("{} has too many rows", to_string(type));
    const Array slots = map(in0 * static_cast<float>(per_row) + in1,
                            {places.reshape({places.size(0), 1}), arrays::iota(graph, per_row)});
    const Sizes pages = {ceil_div(runs, page_tokens), 1, page_tokens, run};
    const Array cache = arrays::apply(graph, op::Clone{type.format, arrays::shape_of(pages)}, {old}, pages);
    const Array written = arrays::apply(
        graph, op::CacheWrite{},
        {cache, rows.reshape({slots.elements(), 1, run}), to_integers(slots.reshape({slots.elements()}))}, pages);
    return one(arrays::apply(graph, op::Clone{type.format, arrays::shape_of(type.sizes)}, {written}, type.sizes));
}

Results set_rows(Call& call) {
    const Array x = call.stored(0), places = call.indices(1, x.size(0)), rows = call.input(2);
    if (places.rank() != 1 || rows.sizes() != x.sizes_with(0, places.size(0)))
        return fail("it needs a list of indices, and a row for each");
    const Array writes = arrays::full(call.graph(), places.sizes(), 1).scatter_add(0, places, x.size(0));
    call.forbid(writes.map(in0 - 1), "an index is given twice");
    const Array lines = rows.reshape({rows.size(0), rows.elements() / rows.size(0)});
    if (x.format() != Format::f32 && x.format() != Format::i32)
        return encode_rows({x.format(), x.sizes()}, x, places, lines);
    const Array placed = lines.scatter_add(0, places, x.size(0));
    return one(
        map(where(in0, in1, in2), {writes.reshape({x.size(0), 1}), placed, call.input(0).reshape(placed.sizes())})
            .reshape(x.sizes()));
}

Results cast(Call& call) {
    const std::string name = call.text("type");
    const FormatInfo* type = find_format(name);
    if (!type) return fail("there is no type '{}'", printable(name));
    if (type->format == call.stored(0).format()) return one(call.stored(0));
    const Array x = call.stored(0).floats();
    if (type->format == Format::f32 || type->format == Format::i32)
        return one(type->format == Format::f32 ? x : to_integers(x));
    return encode_rows({type->format, x.sizes()}, {}, arrays::iota(call.graph(), 1), x.reshape({1, x.elements()}));
}

constexpr Definition indexing_definitions[] = {
    {"take", 2, 2, 1, take, true},
    {"take_along", 2, 2, 1, take_along, true},
    {"scatter_add", 3, 3, 1, scatter_add},
    {"set_rows", 3, 3, 1, set_rows, true},
    {"cast", 1, 1, 0, cast},
};

}  // namespace

std::span<const Definition> indexing_ops() { return indexing_definitions; }

}  // namespace skiff::tensor
