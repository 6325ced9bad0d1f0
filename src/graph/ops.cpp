#include "graph/ops.h"

#include <algorithm>
#include <bit>

#include "base/numeric.h"
#include "formats/cache_rounding.h"
#include "graph/operands.h"

namespace skiff {
namespace {

Status expect_cache(const Value& value, std::string_view role) {
    if (!value) return fail("{} is missing", role);
    const TensorType& type = value.type;
    if (!is_cache_format(type.format))
        return fail("{} cannot be stored as {}: use {}", role, info(type.format).name, cache_format_names);
    if (type.rank() != 4 || type.shape[0].is_symbol() || type.size(2) != page_tokens)
        return fail("{} is {}, not pages of {} tokens", role, to_string(type), page_tokens);
    if (type.width() > max_head_size) return fail("head size {} is above the limit of {}", type.width(), max_head_size);
    return {};
}

Result<Shape> broadcast(Shape a, Shape b) {
    if (a.size() < b.size()) std::swap(a, b);
    Shape result = a;
    const size_t lead = a.size() - b.size();
    for (size_t axis = 0; axis < b.size(); axis++) {
        Dim& dim = result[lead + axis];
        if (dim == Dim(1)) dim = b[axis];
        if (b[axis] != Dim(1) && b[axis] != dim) return fail("{} and {} do not broadcast", to_string(a), to_string(b));
    }
    return result;
}

// The result of a fused step, as the input of the next.
template <class Step>
Result<Value> after(const Step& step, const std::vector<Value>& inputs) {
    SKIFF_ASSIGN(const auto types, step.check(inputs));
    return Value{0, types[0]};
}

}  // namespace

namespace op {

OutputTypes View::check(Inputs inputs) const {
    if (!inputs[x]) return fail("x is missing");
    const TensorType& from = inputs[x].type;
    const TensorType to = {from.format, shape};
    const auto misplaced = [](const Dim& dim) { return dim.is_symbol(); };
    int64_t elements = 1;  // 0 for an impossible shape
    for (const Dim& dim : shape) elements = checked_multiply(elements, std::max<int64_t>(dim.bound({}), 0)).value_or(0);
    if (shape.empty() || std::any_of(shape.begin() + 1, shape.end(), misplaced) || from.layout != Layout::plain ||
        shape[0].symbol != from.shape[0].symbol || elements != from.elements({}))
        return fail("{} cannot be seen as {}", to_string(from), to_string(shape));
    return std::vector{to};
}

OutputTypes Copy::check(Inputs inputs) const {
    SKIFF_TRY(expect_rows(inputs[x]));
    const TensorType& from = inputs[x].type;
    Shape shape = {from.shape[0]};
    int64_t room = offset < 0 ? -1 : from.inner_elements() - 1 - offset;
    for (const auto& [size, stride] : axes) {
        const std::optional<int64_t> reach = size < 1 || stride < 0 ? std::nullopt : checked_multiply(size - 1, stride);
        room = reach && *reach <= room ? room - *reach : -1;
        shape.emplace_back(size);
    }
    if (axes.empty() || room < 0)
        return fail("{} from element {} is not within {}", to_string(shape), offset, to_string(from));
    return std::vector{floats(shape)};
}

int64_t Concat::run_of(const TensorType& type) const {
    int64_t run = 1;
    for (int inner = axis; inner < type.rank(); inner++) run *= type.size(inner);
    return run;
}

OutputTypes Concat::check(Inputs inputs) const {
    if (inputs.empty()) return fail("there is nothing to join");
    Shape shape = inputs[0].type.shape;
    if (axis < 1 || axis >= std::ssize(shape)) return fail("{} cannot grow along axis {}", to_string(shape), axis);
    int64_t total = 0;
    for (const Value& part : inputs) {
        SKIFF_TRY(expect_rank(part, "a part", Format::f32, inputs[0].type.rank()));
        shape[axis] = part.type.size(axis);
        SKIFF_TRY(expect_shape(part, "a part", Format::f32, shape));
        total += part.type.size(axis);
    }
    shape[axis] = total;
    return std::vector{floats(shape)};
}

OutputTypes Elementwise::check(Inputs inputs) const {
    if (inputs.empty() || std::ssize(inputs) != expression.operand_count())
        return fail("the expression has {} operands, and {} are given", expression.operand_count(), inputs.size());
    Shape shape;
    for (const Value& input : inputs) {
        if (!input || input.type.format != Format::f32) return fail("every operand must be f32");
        SKIFF_ASSIGN(shape, broadcast(shape, input.type.shape));
    }
    return std::vector{floats(shape)};
}

OutputTypes Sum::check(Inputs inputs) const {
    SKIFF_TRY(expect_rows(inputs[x]));
    Shape shape = inputs[x].type.shape;
    shape.back() = 1;
    return std::vector{floats(shape)};
}

OutputTypes Gather::check(Inputs inputs) const {
    SKIFF_TRY(expect_matrix(inputs[table], "the table"));
    SKIFF_TRY(expect_rank(inputs[indices], "the index list", Format::i32, 1));
    return std::vector{floats({inputs[indices].type.shape[0], inputs[table].type.width()})};
}

OutputTypes Norm::check(Inputs inputs) const {
    SKIFF_TRY(expect_rows(inputs[x]));
    SKIFF_TRY(expect_optional(inputs[weight], "the weight", {inputs[x].type.width()}));
    SKIFF_TRY(expect_optional(inputs[bias], "the bias", {inputs[x].type.width()}));
    return std::vector{inputs[x].type};
}

OutputTypes ResidualNorm::check(Inputs inputs) const {
    SKIFF_TRY(norm.check(inputs.first(Norm::input_count)));
    SKIFF_TRY(expect_shape(inputs[residual], "the residual", Format::f32, inputs[x].type.shape));
    SKIFF_TRY(expect_optional(inputs[scale], "the scale", {1}));
    return std::vector{inputs[x].type};
}

OutputTypes Activation::check(Inputs inputs) const {
    SKIFF_TRY(expect_rows(inputs[x]));
    SKIFF_TRY(expect_optional(inputs[up], "up", inputs[x].type.shape));
    if (is_clamped() && !(inputs[up] && limit > 0)) return fail("a clamped kind needs up and a positive limit");
    return std::vector{inputs[x].type};
}

int MatMul::weight_count(Inputs inputs) {
    int count = 0;
    while (count < max_weights && inputs[weight + count]) count++;
    return count;
}

OutputTypes MatMul::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[x], "x", Format::f32, 2));
    if (norm) SKIFF_TRY(after(*norm, {inputs[x], inputs[norm_weight], inputs[norm_bias]}));
    std::vector<TensorType> products;
    for (int i = 0; i < std::max(1, weight_count(inputs)); i++) {
        SKIFF_TRY(expect_matrix(inputs[weight + i], "the weight"));
        const TensorType& matrix = inputs[weight + i].type;
        if (matrix.shape[0].is_symbol() || matrix.width() != inputs[x].type.width())
            return fail("{} does not fit the weight {}", to_string(inputs[x].type), to_string(matrix));
        SKIFF_TRY(expect_optional(inputs[bias + i], "the bias", {matrix.shape[0]}));
        products.push_back(floats({inputs[x].type.shape[0], matrix.shape[0]}));
    }
    if (activation) {
        if (products.size() > 2 || products.front() != products.back())
            return fail("an activation takes one product, or two of one shape");
        if (activation->is_clamped() && products.size() < 2) return fail("a clamped activation takes two products");
        products.resize(1);
    }
    if (inputs[residual] && products.size() > 1) return fail("a residual needs a single output");
    SKIFF_TRY(expect_optional(inputs[residual], "the residual", products[0].shape));
    return products;
}

OutputTypes Route::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[x], "x", Format::f32, 2));
    Value logits = inputs[x];
    if (norm && (norm->centered || !inputs[router])) return fail("only an RMS norm before a router can be fused");
    if (norm) SKIFF_TRY(after(*norm, {inputs[x], inputs[norm_weight], {}}));
    if (inputs[router]) {
        std::vector<Value> product(MatMul::input_count);
        product[MatMul::x] = inputs[x];
        product[MatMul::weight] = inputs[router];
        product[MatMul::bias] = inputs[router_bias];
        SKIFF_ASSIGN(logits, after(MatMul{}, product));
    }
    const int64_t experts = logits.type.width();
    if (experts > max_experts) return fail("{} experts are above the limit of {}", experts, max_experts);
    if (groups < 1 || experts % groups != 0 || (groups > 1 && experts / groups < 2))
        return fail("{} experts do not form {} equal groups of at least two", experts, groups);
    if (groups_used < 1 || groups_used > groups) return fail("cannot use {} of {} groups", groups_used, groups);
    if (const int64_t candidates = experts / groups * groups_used; used < 1 || used > candidates)
        return fail("cannot use {} of {} experts", used, candidates);
    SKIFF_TRY(expect_optional(inputs[bias], "the bias", {experts}));
    SKIFF_TRY(expect_optional(inputs[factors], "the factor list", {experts}));
    const Dim rows = logits.type.shape[0];
    if (inputs[table] || inputs[tokens]) {
        SKIFF_TRY(expect_rank(inputs[table], "the table", Format::i32, 2));
        SKIFF_TRY(expect_shape(inputs[table], "the table", Format::i32, {inputs[table].type.shape[0], used}));
        SKIFF_TRY(expect_shape(inputs[tokens], "the token list", Format::i32, {rows}));
    }
    return std::vector{TensorType{Format::i32, {rows, used}}, floats({rows, used})};
}

OutputTypes ExpertMatMul::check(Inputs inputs) const {
    SKIFF_TRY(expect_rows(inputs[x]));
    SKIFF_TRY(expect_rank(inputs[ids], "the id list", Format::i32, 2));
    const TensorType &rows = inputs[x].type, &chosen = inputs[ids].type;
    if (rows.shape != Shape{chosen.shape[0], rows.width()} &&
        rows.shape != Shape{chosen.shape[0], chosen.width(), rows.width()})
        return fail("{} does not fit the ids {}", to_string(rows), to_string(chosen));
    if (norm && (norm->centered || rows.rank() != 2)) return fail("only an RMS norm of whole tokens can be fused");
    if (norm) SKIFF_TRY(after(*norm, {inputs[x], inputs[norm_weight], {}}));
    const auto multiply = [&](const Value& matrices, const Value& biases) -> Result<Value> {
        if (!matrices) return fail("the weight is missing");
        const TensorType& type = matrices.type;
        if (!can_decode(type.format) || type.rank() != 3 || type.shape[0].is_symbol() || type.width() != rows.width())
            return fail("{} does not fit the weight {}", to_string(rows), to_string(type));
        if (type.size(0) > max_experts) return fail("{} experts are above the limit of {}", type.size(0), max_experts);
        SKIFF_TRY(expect_optional(biases, "the bias", {type.shape[0], type.shape[1]}));
        return Value{0, floats({chosen.shape[0], chosen.width(), type.shape[1]})};
    };
    SKIFF_ASSIGN(const Value product, multiply(inputs[weight], inputs[bias]));
    Value up;
    if (inputs[up_weight]) {
        SKIFF_ASSIGN(up, multiply(inputs[up_weight], inputs[up_bias]));
        if (!activation || inputs[up_weight].type.shape != inputs[weight].type.shape)
            return fail("a second weight needs an activation, and the first one's shape");
    }
    if (activation && inputs[mix]) return fail("an activation and a weighted sum cannot both be fused");
    if (inputs[mix] || inputs[residual])
        return WeightedSum{}.check(std::vector{product, inputs[mix], inputs[residual]});
    if (activation) return activation->check(std::vector{product, up});
    return std::vector{product.type};
}

OutputTypes WeightedSum::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[x], "x", Format::f32, 3));
    const Shape& shape = inputs[x].type.shape;
    SKIFF_TRY(expect_shape(inputs[mix], "the mix", Format::f32, {shape[0], shape[1]}));
    SKIFF_TRY(expect_optional(inputs[residual], "the residual", {shape[0], shape[2]}));
    return std::vector{floats({shape[0], shape[2]})};
}

OutputTypes HeadMatMul::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[x], "x", Format::f32, 3));
    if (!inputs[weight]) return fail("the weight is missing");
    const TensorType &heads = inputs[x].type, &matrices = inputs[weight].type;
    if (!can_decode(matrices.format) || matrices.rank() != 3 || matrices.shape[0] != heads.shape[1] ||
        matrices.width() != heads.width())
        return fail("{} does not fit the weight {}", to_string(heads), to_string(matrices));
    if (heads.size(1) > UINT16_MAX) return fail("{} heads are too many", heads.size(1));
    return std::vector{floats({heads.shape[0], heads.shape[1], matrices.shape[1]})};
}

OutputTypes Rope::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[x], "x", Format::f32, 3));
    SKIFF_TRY(expect_rank(inputs[frequencies], "the frequency table", Format::f32, 2));
    const TensorType &heads = inputs[x].type, &table = inputs[frequencies].type;
    SKIFF_TRY(expect_shape(inputs[positions], "the position list", Format::i32, {heads.shape[0], table.width()}));
    if (table.shape[0].is_symbol() || offset < 0 || offset > heads.width() - 2 * table.size(0))
        return fail("the pairs of {} from element {} do not fit {}", to_string(table), offset, to_string(heads));
    return std::vector{heads};
}

OutputTypes Hadamard::check(Inputs inputs) const {
    SKIFF_TRY(expect_rows(inputs[x]));
    if (block < 32 || block > 512 || !std::has_single_bit(static_cast<uint64_t>(block)))
        return fail("block size {} is not a power of two from 32 to 512", block);
    if (width < 1 || (width - 1) / block != (inputs[x].type.width() - 1) / block)
        return fail("{} in blocks of {} cannot give width {}", to_string(inputs[x].type), block, width);
    Shape shape = inputs[x].type.shape;
    shape.back() = width;
    return std::vector{floats(shape)};
}

OutputTypes CacheWrite::check(Inputs inputs) const {
    const bool is_exact = inputs[cache] && inputs[cache].type.format == Format::f32;
    SKIFF_TRY((is_exact ? expect_plane : expect_cache)(inputs[cache], "the cache"));
    SKIFF_TRY(expect_rank(inputs[slots], "the slot list", Format::i32, 1));
    const TensorType& pages = inputs[cache].type;
    SKIFF_TRY(expect_shape(inputs[x], "x", Format::f32, {inputs[slots].type.shape[0], pages.size(1), pages.width()}));
    if (!inputs[queries]) return std::vector{pages};
    if (!takes_guides(pages.format)) return fail("queries cannot guide the rounding to {}", info(pages.format).name);
    SKIFF_TRY(expect_rank(inputs[queries], "the query tensor", Format::f32, 3));
    const int64_t heads = round_up(inputs[queries].type.size(1), pages.size(1));
    SKIFF_TRY(expect_shape(inputs[queries], "the query tensor", Format::f32,
                           {inputs[slots].type.shape[0], heads, pages.width()}));
    return std::vector{pages};
}

OutputTypes Attention::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[queries], "the query tensor", Format::f32, 3));
    SKIFF_TRY(expect_cache(inputs[keys], "keys"));
    SKIFF_TRY(expect_cache(inputs[value_slot()], "values"));
    SKIFF_TRY(expect_rank(inputs[sequences], "the sequence table", Format::i32, 2));
    SKIFF_TRY(expect_rank(inputs[page_table], "the page table", Format::i32, 1));
    const TensorType &q = inputs[queries].type, &k = inputs[keys].type, &v = inputs[value_slot()].type;
    if (latent_size && inputs[values]) return fail("latent attention takes no values");
    if (latent_size < 0 || latent_size > k.width() || latent_size % info(k.format).block_elements != 0)
        return fail("a latent of {} is not whole blocks of the keys {}", latent_size, to_string(k));
    const int64_t heads = q.size(1);
    if (q.width() != k.width() || heads % k.size(1) != 0 || k.size(0) != v.size(0) || k.size(1) != v.size(1))
        return fail("queries {}, keys {} and values {} do not fit", to_string(q), to_string(k), to_string(v));
    if (inputs[sequences].type.width() != sizeof(SequenceSpan) / sizeof(int32_t))
        return fail("the sequence table is {}, not four columns", to_string(inputs[sequences].type));
    if (inputs[bias]) {
        SKIFF_TRY(expect_rank(inputs[bias], "the bias", Format::f32, 3));
        const TensorType& b = inputs[bias].type;
        if (b.shape[0] != q.shape[0] || (b.size(1) != 1 && b.size(1) != heads))
            return fail("the bias {} does not fit the queries {}", to_string(b), to_string(q));
    }
    SKIFF_TRY(expect_optional(inputs[slopes], "the slope list", {heads}));
    SKIFF_TRY(expect_optional(inputs[sinks], "the sink list", {heads}));
    if (window < 0 || window > INT32_MAX) return fail("a window of {} is out of range", window);
    const TensorType result = floats({q.shape[0], heads, value_size(inputs)});
    if (output_rotation) return output_rotation->check(std::vector{Value{0, result}});
    return std::vector{result};
}

OutputTypes PrepareAttention::check(Inputs inputs) const {
    const auto prepare = [&](const Steps& steps, Value heads, const Value& norm_weight) -> Result<Value> {
        SKIFF_TRY(expect_rank(heads, "x", Format::f32, 3));
        if (steps.norm) SKIFF_TRY(after(*steps.norm, {heads, norm_weight, {}}));
        if (steps.rope) SKIFF_TRY(after(*steps.rope, {heads, inputs[positions], inputs[frequencies]}));
        if (steps.rotation) return after(*steps.rotation, {heads});
        return heads;
    };
    SKIFF_ASSIGN(const Value q, prepare(query, inputs[queries], inputs[query_norm]));
    SKIFF_ASSIGN(const Value k, prepare(key, inputs[keys], inputs[key_norm]));
    SKIFF_ASSIGN(const Value v, prepare(value, inputs[values], {}));
    SKIFF_TRY(after(CacheWrite{}, {inputs[key_cache], k, inputs[slots], guided ? q : Value{}}));
    SKIFF_TRY(after(CacheWrite{}, {inputs[value_cache], v, inputs[slots], {}}));
    if (q.type.shape[0] != k.type.shape[0]) return fail("queries and keys are of different tokens");
    return std::vector{q.type, inputs[key_cache].type, inputs[value_cache].type};
}

int64_t Shortlist::segments(int64_t width) { return std::min(ceil_div(width, 2 * kept), max_segments); }

OutputTypes Shortlist::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[logits], "the logit tensor", Format::f32, 2));
    const TensorType& type = inputs[logits].type;
    if (type.width() > max_width) return fail("{} tokens are above the limit of {}", type.width(), max_width);
    return std::vector{floats({type.shape[0], segments(type.width()) * kept, 2})};
}

}  // namespace op

Op::Op(OpKinds<PointerToOne> source)
    : variant(std::visit([](auto* kind) { return variant(std::move(*kind)); }, source)) {}
Op::Op() = default;
Op::Op(const Op&) = default;
Op::Op(Op&&) noexcept = default;
Op& Op::operator=(const Op&) = default;
Op& Op::operator=(Op&&) noexcept = default;
Op::~Op() = default;

std::string_view op_name(const Op& op) {
    return std::visit([](const auto& kind) { return kind.name; }, op);
}

std::optional<int> aliased_input(const Node& node, int output) {
    if (node.as<op::View>()) return op::View::x;
    if (node.as<op::CacheWrite>()) return op::CacheWrite::cache;
    if (node.as<op::PrepareAttention>() && output > 0)
        return output == 1 ? op::PrepareAttention::key_cache : op::PrepareAttention::value_cache;
    if (node.as<op::CausalConv>() && output == op::CausalConv::new_state) return op::CausalConv::state;
    if (node.as<op::StateScan>() && output == op::StateScan::new_state) return op::StateScan::state;
    return std::nullopt;
}

bool writes_in_place(const Node& node) {
    return node.as<op::CacheWrite>() || node.as<op::PrepareAttention>() || node.as<op::CausalConv>() ||
           node.as<op::StateScan>();
}

bool is_fused(const Node& node) {
    if (const auto* matmul = node.as<op::MatMul>()) {
        const auto present = [](const Value& input) { return static_cast<bool>(input); };
        return matmul->norm || matmul->activation || std::ranges::count_if(node.inputs, present) > 2;
    }
    if (node.as<op::Route>()) return static_cast<bool>(node.inputs[op::Route::router]);
    if (const auto* experts = node.as<op::ExpertMatMul>())
        return experts->norm || experts->activation || node.inputs[op::ExpertMatMul::mix];
    if (const auto* attention = node.as<op::Attention>()) return attention->output_rotation.has_value();
    if (node.as<op::ResidualNorm>()) return true;
    return node.as<op::PrepareAttention>() != nullptr;
}

bool is_cache_format(Format format) { return format != Format::f32 && can_encode(format); }

}  // namespace skiff
