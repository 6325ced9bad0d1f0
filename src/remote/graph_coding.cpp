#include "remote/graph_coding.h"

#include <bit>

#include "base/strings.h"

namespace skiff::remote {
namespace {

constexpr int64_t max_rank = 8, max_terms = 1024, max_list = 1024, max_references = 1 << 16;
constexpr int64_t max_step_size = 1 << 24;
// No attribute is near this, and sums of two cannot overflow.
constexpr int64_t max_attribute = int64_t{1} << 48;

// How many members a struct has. A struct that gains or loses one stops compiling here, and needs a new version.
template <class T>
constexpr int member_count = 0;
// clang-format off
template <> constexpr int member_count<op::View> = 1;
template <> constexpr int member_count<op::Copy> = 2;
template <> constexpr int member_count<op::Copy::Axis> = 2;
template <> constexpr int member_count<op::Concat> = 1;
template <> constexpr int member_count<op::Elementwise> = 1;
template <> constexpr int member_count<op::Norm> = 2;
template <> constexpr int member_count<op::ResidualNorm> = 1;
template <> constexpr int member_count<op::Activation> = 3;
template <> constexpr int member_count<op::MatMul> = 2;
template <> constexpr int member_count<op::Route> = 7;
template <> constexpr int member_count<op::ExpertMatMul> = 2;
template <> constexpr int member_count<op::Rope> = 3;
template <> constexpr int member_count<op::Hadamard> = 2;
template <> constexpr int member_count<op::Attention> = 6;
template <> constexpr int member_count<op::PrepareAttention> = 4;
template <> constexpr int member_count<op::PrepareAttention::Steps> = 3;
template <> constexpr int member_count<op::CausalConv> = 2;
template <> constexpr int member_count<op::StateScan> = 5;
template <> constexpr int member_count<op::HyperWeights> = 3;
template <> constexpr int member_count<op::GatedSum> = 1;
template <> constexpr int member_count<op::TopK> = 1;
template <> constexpr int member_count<op::Delay> = 2;
template <> constexpr int member_count<op::PoolTokens> = 2;
template <> constexpr int member_count<op::Indexer> = 2;
template <> constexpr int member_count<op::SparseAttention> = 5;
template <> constexpr int member_count<op::NgramEmbedding> = 3;
template <> constexpr int member_count<op::NgramEmbedding::Head> = 3;
template <> constexpr int member_count<op::Iota> = 1;
template <> constexpr int member_count<op::Clone> = 2;
template <> constexpr int member_count<op::Fold> = 2;
template <> constexpr int member_count<op::ScatterAdd> = 1;
template <> constexpr int member_count<op::Sort> = 1;
template <> constexpr int member_count<op::Convolution> = 3;
template <> constexpr int member_count<op::Convolution::Axis> = 5;
template <> constexpr int member_count<op::DenseAttention> = 4;

template <class T, class Visit>
void for_members(T& whole, Visit& visit) {
    constexpr int count = member_count<std::remove_const_t<T>>;
    const auto each = [&](auto&... members) { (visit(members), ...); };
    if constexpr (count == 1) { auto& [a] = whole; each(a); }
    else if constexpr (count == 2) { auto& [a, b] = whole; each(a, b); }
    else if constexpr (count == 3) { auto& [a, b, c] = whole; each(a, b, c); }
    else if constexpr (count == 4) { auto& [a, b, c, d] = whole; each(a, b, c, d); }
    else if constexpr (count == 5) { auto& [a, b, c, d, e] = whole; each(a, b, c, d, e); }
    else if constexpr (count == 6) { auto& [a, b, c, d, e, f] = whole; each(a, b, c, d, e, f); }
    else if constexpr (count == 7) { auto& [a, b, c, d, e, f, g] = whole; each(a, b, c, d, e, f, g); }
    else { static_assert(std::is_empty_v<T>); each(); }
}
// clang-format on

template <class T>
T blank() {
    if constexpr (std::is_same_v<T, Dim>)
        return Dim(1);
    else if constexpr (std::is_same_v<T, op::Elementwise>)
        return {Expression(0)};
    else
        return {};
}

struct AttributeWriter {
    Writer& writer;

    void operator()(float value) { writer.number(std::bit_cast<uint32_t>(value)); }
    void operator()(const Dim& dim) { writer.number(static_cast<int>(dim.symbol)).number(dim.size); }
    void operator()(const op::Custom& /*custom*/) {}
    void operator()(const Expression& expression) { (*this)(expression.terms()); }
    void operator()(const Expression::Term& term) {
        writer.number(static_cast<int>(term.function)).number(term.operand);
        (*this)(term.constant);
    }
    template <class T>
    void operator()(const std::optional<T>& value) {
        writer.number(value.has_value());
        if (value) (*this)(*value);
    }
    template <class T>
    void operator()(const std::vector<T>& list) {
        writer.number(std::ssize(list));
        for (const T& element : list) (*this)(element);
    }
    template <class T>
    void operator()(const T& value) {
        if constexpr (std::is_class_v<T>)
            for_members(value, *this);
        else
            writer.number(static_cast<int64_t>(value));
    }
};

struct AttributeReader {
    Reader& reader;

    void operator()(bool& value) { value = reader.number(0, 1) != 0; }
    void operator()(int& value) { value = static_cast<int>(reader.number(INT32_MIN, INT32_MAX)); }
    void operator()(int64_t& value) { value = reader.number(-max_attribute, max_attribute); }
    void operator()(uint64_t& value) { value = static_cast<uint64_t>(reader.number()); }
    void operator()(float& value) { value = std::bit_cast<float>(static_cast<uint32_t>(reader.number(0, UINT32_MAX))); }
    void operator()(op::Activation::Kind& kind) {
        kind = static_cast<op::Activation::Kind>(reader.number(0, op::Activation::swiglu_oai));
    }
    void operator()(op::Route::Scoring& scoring) {
        scoring = static_cast<op::Route::Scoring>(reader.number(0, op::Route::late_softmax));
    }
    void operator()(op::Custom& /*custom*/) { reader.set_error(fail("a worker runs no kernels of its clients")); }
    void operator()(Format& format) {
        const FormatInfo* known = find_format(static_cast<uint32_t>(reader.number(0, UINT32_MAX)));
        if (!known) return reader.set_error(fail("an op names no storage type"));
        format = known->format;
    }
    void operator()(Dim& dim) {
        const auto symbol = static_cast<Symbol>(reader.number(-1, symbol_count - 1));
        const int64_t size = reader.number(0, max_attribute);
        dim = symbol == Symbol::none ? Dim(size) : Dim(symbol);
    }
    void operator()(Expression& expression) {
        using Function = Expression::Function;
        std::vector<Expression> stack;
        for (int64_t left = reader.number(1, max_terms); left > 0 && reader.status(); left--) {
            Expression::Term term = {static_cast<Function>(reader.number(0, static_cast<int>(Function::where))),
                                     static_cast<int>(reader.number(0, max_list))};
            (*this)(term.constant);
            if (std::ssize(stack) < term.arguments()) return reader.set_error(fail("an expression lacks an argument"));
            if (term.arguments() == 0) {
                stack.push_back(term.function == Function::operand ? Expression::operand(term.operand) : term.constant);
                continue;
            }
            Expression result = Expression::call(term.function, std::span(stack).last(term.arguments()));
            stack.erase(stack.end() - term.arguments(), stack.end());
            stack.push_back(std::move(result));
        }
        if (stack.size() != 1) return reader.set_error(fail("an expression has no single result"));
        expression = stack[0];
    }
    template <class T>
    void operator()(std::optional<T>& value) {
        if (reader.number(0, 1) != 0) (*this)(value.emplace(blank<T>()));
    }
    template <class T>
    void operator()(std::vector<T>& list) {
        list.assign(reader.number(0, max_list), blank<T>());
        for (T& element : list) (*this)(element);
    }
    template <class T>
    void operator()(T& value) {
        for_members(value, *this);
    }
};

template <class... Kinds>
struct OpReader {
    static Op read(Reader& reader) {
        const std::string name = reader.text();
        Op op;
        if (!(read_if_named<Kinds>(reader, name, op) || ...))
            reader.set_error(fail("there is no op '{}'", printable(name)));
        return op;
    }

    template <class Kind>
    static bool read_if_named(Reader& reader, std::string_view name, Op& op) {
        if (name != Kind::name) return false;
        Kind kind = blank<Kind>();
        AttributeReader{reader}(kind);
        op = std::move(kind);
        return true;
    }
};

}  // namespace

void write_type(Writer& writer, const TensorType& type) {
    writer.number(static_cast<int64_t>(type.format)).number(static_cast<int64_t>(type.layout));
    AttributeWriter{writer}(type.shape);
}

TensorType read_type(Reader& reader) {
    const auto id = static_cast<uint32_t>(reader.number(0, UINT32_MAX));
    TensorType type = {static_cast<Format>(id), {}, static_cast<Layout>(reader.number(0, UINT32_MAX))};
    AttributeReader{reader}(type.shape);
    if (!find_format(id) || (type.format != Format::i32 && !can_decode(type.format)))
        reader.set_error(fail("there is no storage type {}", id));
    if (type.rank() > max_rank) reader.set_error(fail("a tensor has {} axes", type.rank()));
    if (Graph judge; reader.status() && !judge.input("a tensor", type)) reader.set_error(judge.status().error());
    return reader.status() ? type : TensorType{Format::f32, {1}};
}

void write_bounds(Writer& writer, const Bounds& bounds) {
    const auto [tokens, sequences, outputs, page_entries, sequence_tokens] = bounds;
    writer.number(tokens).number(sequences).number(outputs).number(page_entries).number(sequence_tokens);
}

Bounds read_bounds(Reader& reader) {
    return {reader.number(1, max_step_size), reader.number(1, max_step_size), reader.number(1, max_step_size),
            reader.number(1, INT32_MAX), reader.number(1, max_step_size)};
}

// Values are numbered from 1 as they appear, inputs first. 0 is an absent one.
void write_graph(Writer& writer, const Graph& graph) {
    std::vector<int64_t> numbers(graph.value_count());
    int64_t last = 0;
    const auto refer_to = [&](const std::vector<Value>& values) {
        writer.number(std::ssize(values));
        for (const Value& value : values) writer.number(value ? numbers[value.id] : 0);
    };
    writer.number(std::ssize(graph.inputs()));
    for (const Graph::Input& input : graph.inputs()) {
        write_type(writer, input.value.type);
        numbers[input.value.id] = ++last;
    }
    writer.number(std::ssize(graph.nodes()));
    for (const Node& node : graph.nodes()) {
        writer.text(op_name(node.op));
        std::visit(AttributeWriter{writer}, node.op);
        refer_to(node.inputs);
        for (const Value& output : node.outputs) numbers[output.id] = ++last;
    }
    refer_to(graph.outputs());
}

Graph read_graph(Reader& reader) {
    Graph graph;
    std::vector<Value> values(1);
    const auto referred = [&] {
        std::vector<Value> list(reader.number(0, max_references));
        for (Value& value : list) value = values[reader.number(0, std::ssize(values) - 1)];
        return list;
    };
    for (int64_t left = reader.count(); left > 0 && reader.status(); left--)
        values.push_back(graph.input(fmt::format("input {}", values.size() - 1), read_type(reader)));
    for (int64_t left = reader.count(); left > 0 && reader.status(); left--) {
        Op op = OpKinds<OpReader>::read(reader);
        std::vector<Value> inputs = referred();
        if (!reader.status()) break;
        for (Value& output : graph.apply_all(std::move(op), std::move(inputs))) values.push_back(std::move(output));
        if (!graph.status()) reader.set_error(graph.status().error());
    }
    for (const Value& output : referred()) graph.add_output(output);
    if (!graph.status()) reader.set_error(graph.status().error());
    return graph;
}

}  // namespace skiff::remote
