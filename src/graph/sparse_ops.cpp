// The type checks of hyper-connections, sparse attention and what feeds it.
#include "graph/operands.h"

namespace skiff::op {
namespace {

Status expect_within(int64_t value, std::string_view role, int64_t least, int64_t most = INT32_MAX) {
    return check_range(role, value, least, most);
}

Status expect_float_plane(const Value& value, std::string_view role) {
    SKIFF_TRY(expect_plane(value, role));
    return expect_shape(value, role, Format::f32, {value.type.shape[0], 1, page_tokens, value.type.width()});
}

Status expect_paging(const Value& sequences, const Value& page_table) {
    SKIFF_TRY(expect_rank(sequences, "the sequence table", Format::i32, 2));
    constexpr int64_t columns = sizeof(SequenceSpan) / sizeof(int32_t);
    SKIFF_TRY(expect_shape(sequences, "the sequence table", Format::i32, {sequences.type.shape[0], columns}));
    return expect_rank(page_table, "the page table", Format::i32, 1);
}

}  // namespace

OutputTypes HyperWeights::check(Inputs inputs) const {
    SKIFF_TRY(expect_within(streams, "the number of streams", 1, max_streams));
    SKIFF_TRY(expect_within(iterations, "the number of iterations", 1, max_iterations));
    SKIFF_TRY(expect_rank(inputs[x], "x", Format::f32, 2));
    const Dim tokens = inputs[x].type.shape[0];
    SKIFF_TRY(expect_shape(inputs[x], "x", Format::f32, {tokens, (2 + streams) * streams}));
    SKIFF_TRY(expect_shape(inputs[scales], "the list of scales", Format::f32, {3}));
    SKIFF_TRY(expect_shape(inputs[base], "the base", Format::f32, {(2 + streams) * streams}));
    return std::vector{floats({tokens, streams}), floats({tokens, streams}), floats({tokens, streams, streams})};
}

OutputTypes GatedSum::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[x], "x", Format::f32, 3));
    const TensorType& type = inputs[x].type;
    SKIFF_TRY(expect_within(type.size(1), "the number of streams", 1, HyperWeights::max_streams));
    SKIFF_TRY(expect_shape(inputs[gates], "the gate tensor", Format::f32, type.shape));
    return std::vector{floats({type.shape[0], type.width()})};
}

OutputTypes HyperUpdate::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[streams], "the stream tensor", Format::f32, 3));
    const TensorType& type = inputs[streams].type;
    const Dim tokens = type.shape[0];
    SKIFF_TRY(expect_within(type.size(1), "the number of streams", 1, HyperWeights::max_streams));
    SKIFF_TRY(expect_shape(inputs[x], "x", Format::f32, {tokens, type.width()}));
    SKIFF_TRY(expect_shape(inputs[writes], "the list of writes", Format::f32, {tokens, type.size(1)}));
    SKIFF_TRY(expect_optional(inputs[carries], "the matrix of carries", {tokens, type.size(1), type.size(1)}));
    return std::vector{type};
}

OutputTypes TopK::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[x], "x", Format::f32, 2));
    SKIFF_TRY(expect_within(inputs[x].type.width(), "the length of a row", 1, max_width));
    SKIFF_TRY(expect_within(k, "k", 1, inputs[x].type.width()));
    return std::vector{TensorType{Format::i32, {inputs[x].type.shape[0], k}}};
}

OutputTypes Delay::check(Inputs inputs) const {
    SKIFF_TRY(expect_float_plane(inputs[plane], "the plane"));
    SKIFF_TRY(expect_paging(inputs[sequences], inputs[page_table]));
    SKIFF_TRY(expect_within(distance, "the distance", 0));
    return std::vector{floats({Symbol::tokens, inputs[plane].type.width()})};
}

OutputTypes PoolTokens::check(Inputs inputs) const {
    SKIFF_TRY(expect_float_plane(inputs[values], "the plane of values"));
    SKIFF_TRY(expect_paging(inputs[sequences], inputs[page_table]));
    SKIFF_TRY(expect_within(ratio, "the ratio", 1, 1 << 16));
    const TensorType& type = inputs[values].type;
    SKIFF_TRY(expect_optional(inputs[gates], "the plane of gates", type.shape));
    SKIFF_TRY(expect_optional(inputs[gate_bias], "the gate bias", {ratio, type.width()}));
    if (overlap && type.width() % 2 != 0) return fail("rows of {} elements have no halves", type.width());
    return std::vector{floats({Symbol::tokens, 1, type.width() / (overlap ? 2 : 1)}),
                       TensorType{Format::i32, {Symbol::tokens, 1}}};
}

int64_t Indexer::most_entries(Inputs inputs, const Bounds& bounds) const {
    return std::min(inputs[page_table].type.shape[0].bound(bounds) * page_tokens / tokens_per_entry,
                    inputs[keys].type.size(0) * page_tokens);
}

OutputTypes Indexer::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[queries], "the query tensor", Format::f32, 3));
    SKIFF_TRY(expect_plane(inputs[keys], "the plane of keys"));
    SKIFF_TRY(expect_paging(inputs[sequences], inputs[page_table]));
    const TensorType &q = inputs[queries].type, &pages = inputs[keys].type;
    SKIFF_TRY(expect_within(q.size(1), "the number of heads", 1, max_heads));
    SKIFF_TRY(expect_within(q.width(), "the head size", 1, max_width));
    SKIFF_TRY(expect_within(k, "k", 1, 1 << 16));
    SKIFF_TRY(expect_within(tokens_per_entry, "the number of tokens in an entry", 1));
    if (pages.size(1) != 1 || pages.width() != q.width() || pages.format == Format::bf16)
        return fail("queries {} and keys {} do not fit", to_string(q), to_string(pages));
    SKIFF_TRY(expect_optional(inputs[weights], "the list of weights", {q.shape[0], q.size(1)}));
    return std::vector{TensorType{Format::i32, {q.shape[0], k}}, floats({q.shape[0], k})};
}

OutputTypes SparseAttention::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[queries], "the query tensor", Format::f32, 3));
    const TensorType& q = inputs[queries].type;
    SKIFF_TRY(expect_within(q.width(), "the head size", 1, max_head_size));
    SKIFF_TRY(expect_within(value_size, "the size of values", 1, inputs[values] ? max_head_size : q.width()));
    SKIFF_TRY(expect_within(tokens_per_entry, "the number of tokens in an entry", 1));
    SKIFF_TRY(expect_within(run, "the length of a run", 1, 1 << 12));
    SKIFF_TRY(expect_optional(inputs[sinks], "the sink list", {q.size(1)}));
    if (!inputs[keys] && (!inputs[recent] || inputs[chosen])) return fail("the plane of keys is missing");
    if (inputs[values] && inputs[recent]) return fail("recent keys go only with keys that are their own values");

    const Value& first = inputs[inputs[keys] ? keys : recent];
    for (const auto& [plane, table] : {std::pair{keys, page_table}, {values, page_table}, {recent, recent_table}}) {
        if (!inputs[plane]) continue;
        SKIFF_TRY(expect_plane(inputs[plane], "a plane"));
        SKIFF_TRY(expect_paging(inputs[sequences], inputs[table]));
        const TensorType& type = inputs[plane].type;
        if (type.width() != (plane == values ? value_size : q.width()) || type.size(1) != first.type.size(1) ||
            q.size(1) % type.size(1) != 0 || (plane == recent && type.format != first.type.format))
            return fail("queries {} and the plane {} do not fit", to_string(q), to_string(type));
    }
    if (inputs[recent]) SKIFF_TRY(expect_within(window, "the window", 1));
    if (inputs[chosen]) {
        SKIFF_TRY(expect_rank(inputs[chosen], "the choice", Format::i32, 2));
        SKIFF_TRY(expect_shape(inputs[chosen], "the choice", Format::i32, {q.shape[0], inputs[chosen].type.width()}));
    }
    return std::vector{floats({q.shape[0], q.size(1), value_size})};
}

OutputTypes NgramEmbedding::check(Inputs inputs) const {
    SKIFF_TRY(expect_matrix(inputs[table], "the table"));
    SKIFF_TRY(expect_rank(inputs[tokens], "the token list", Format::f32, 2));
    if (inputs[table].type.shape[0].is_symbol()) return fail("the table has no fixed number of rows");
    const int64_t length = inputs[tokens].type.width(), rows = inputs[table].type.size(0);
    SKIFF_TRY(expect_within(length, "the length of n-grams", 1, max_length));
    SKIFF_TRY(expect_within(std::ssize(multipliers), "the number of multipliers", length));
    SKIFF_TRY(expect_within(std::ssize(heads), "the number of heads", 1, max_heads));
    SKIFF_TRY(expect_within(separator, "the separator", 0, 1 << 24));
    for (const Head& head : heads) {
        SKIFF_TRY(expect_within(head.length, "the length of a head's n-grams", 1, length));
        SKIFF_TRY(expect_within(head.first_row, "a head's first row", 0, rows - 1));
        SKIFF_TRY(expect_within(head.rows, "a head's number of rows", 1, rows - head.first_row));
    }
    return std::vector{floats({inputs[tokens].type.shape[0], std::ssize(heads) * inputs[table].type.width()})};
}

}  // namespace skiff::op
