#include "engine/low_rank.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/numeric.h"
#include "graph/replay.h"

namespace skiff {
namespace {

// Tuned kernels take whole tiles of 16-bit weights.
constexpr int64_t rank_step = 16;
constexpr Format factor_format = Format::f16;
constexpr float largest_factor = 65504;

// An input's changes, side by side along the rank. Its matrices were [rows, columns] in the file.
struct JoinedChanges {
    std::vector<LowRankChange> changes;
    int64_t matrices, rows, columns, rank;

    // [matrices, rows, rank]
    Result<std::vector<float>> left() const {
        std::vector<float> joined(matrices * rows * rank);
        int64_t first = 0;
        for (const LowRankChange& change : changes) {
            SKIFF_ASSIGN(const std::vector<float> values, change.left.load_floats());
            for (int64_t row = 0; row < matrices * rows; row++) {
                const int64_t stored = change.origin.stored_row(row);
                for (int64_t i = 0; stored >= 0 && i < change.rank; i++)
                    joined[row * rank + first + i] =
                        values[stored * change.rank + i] * change.scales[matrix_of(change, stored)];
            }
            first += change.rank;
        }
        return joined;
    }

    // [matrices, rank, columns]
    Result<std::vector<float>> right() const {
        std::vector<float> joined(matrices * rank * columns);
        int64_t first = 0;
        for (const LowRankChange& change : changes) {
            SKIFF_ASSIGN(std::vector<float> values, change.right.load_floats());
            if (change.is_table) values = transposed(values, columns, change.rank);
            const int64_t size = change.rank * columns;
            for (int64_t matrix = 0; matrix < matrices; matrix++) {
                const int64_t stored = std::max<int64_t>(change.origin.stored_row(matrix * rows), 0);
                std::copy_n(&values[matrix_of(change, stored) * size], size,
                            &joined[(matrix * rank + first) * columns]);
            }
            first += change.rank;
        }
        return joined;
    }

    static int64_t matrix_of(const LowRankChange& change, int64_t stored_row) {
        return stored_row / (change.left.elements() / change.rank / std::ssize(change.scales));
    }

    // Each matrix of a stack.
    static std::vector<float> transposed(const std::vector<float>& values, int64_t height, int64_t width) {
        std::vector<float> result(values.size());
        for (int64_t first = 0; first < std::ssize(values); first += height * width)
            for (int64_t row = 0; row < height; row++)
                for (int64_t column = 0; column < width; column++)
                    result[first + column * height + row] = values[first + row * width + column];
        return result;
    }
};

enum class Factor { left, right };

class ChangeWriter {
public:
    ChangeWriter(ModelGraph& model, std::span<const LowRankChange> changes)
        : model_(model), values_(model.graph.value_count()) {
        for (const auto& [name, value] : model.graph.inputs()) values_[value.id] = graph_.input(name, value.type);
        for (const LowRankChange& change : changes)
            weights_[{model.graph.inputs()[change.origin.input].value.id, change.is_table}].changes.push_back(change);
    }

    Status write() {
        const std::vector<Node>& nodes = model_.graph.nodes();
        std::optional<size_t> first_drafting;
        for (size_t i = 0; i < nodes.size() && graph_.status(); i++) {
            if (model_.draft && i == model_.draft->first_node) first_drafting = graph_.nodes().size();
            replay(nodes[i], graph_, values_);
            if (const Value change = change_of(nodes[i])) {
                Value& result = values_[nodes[i].outputs[0].id];
                result = graph_.add(result, change);
            }
        }
        SKIFF_TRY(graph_.status());
        for (const auto& [key, weight] : weights_)
            if (!weight.first)
                return fail("{} is not read in a way that can be adapted", weight.changes[0].origin.tensor);
        for (const Value& output : model_.graph.outputs()) graph_.add_output(values_[output.id]);
        if (model_.draft && first_drafting) model_.draft = {*first_drafting, values_[model_.draft->logits.id]};
        model_.graph = std::move(graph_);
        return {};
    }

private:
    struct Weight {
        std::vector<LowRankChange> changes;
        Value first, second;  // in the order in which they are met
    };

    Value change_of(const Node& node) {
        const auto in = [&](int slot) { return values_[node.inputs[slot].id]; };
        if (node.as<op::Gather>()) {
            const Weight* table = find(node.inputs[op::Gather::table], true);
            return table ? graph_.matmul(graph_.gather(table->first, in(op::Gather::indices)), table->second) : Value{};
        }
        const bool for_experts = node.as<op::ExpertMatMul>() != nullptr;
        if (!for_experts && !node.as<op::MatMul>() && !node.as<op::HeadMatMul>()) return {};
        // All three have x and the weight in the same slots.
        const Weight* weight = find(node.inputs[op::MatMul::weight], false);
        if (!weight) return {};
        Value x = in(op::MatMul::x);
        for (const Value& factor : {weight->first, weight->second})
            x = graph_.apply(node.op,
                             for_experts ? std::vector{x, factor, in(op::ExpertMatMul::ids)} : std::vector{x, factor});
        return x;
    }

    const Weight* find(const Value& input, bool is_table) {
        const auto found = weights_.find({input.id, is_table});
        if (found == weights_.end()) return nullptr;
        Weight& weight = found->second;
        if (weight.first) return &weight;

        const bool transposed = weight.changes[0].origin.transposed;
        const TensorType& type = input.type;
        JoinedChanges joined = {weight.changes, type.rank() == 3 ? type.size(0) : 1, type.size(-2), type.width(), 0};
        if (transposed) std::swap(joined.rows, joined.columns);
        for (const LowRankChange& change : joined.changes) joined.rank += change.rank;
        joined.rank = round_up(joined.rank, rank_step);
        const bool left_first = is_table || transposed;
        weight.first = add_factor(type, joined, left_first ? Factor::left : Factor::right, transposed);
        weight.second = add_factor(type, joined, left_first ? Factor::right : Factor::left, left_first);
        return &weight;
    }

    Value add_factor(const TensorType& whole, const JoinedChanges& joined, Factor factor, bool transposed) {
        const bool is_left = factor == Factor::left;
        const int64_t height = is_left ? joined.rows : joined.rank, width = is_left ? joined.rank : joined.columns;
        Shape shape = transposed ? Shape{width, height} : Shape{height, width};
        if (whole.rank() == 3) shape.insert(shape.begin(), joined.matrices);
        const std::string& tensor = joined.changes[0].origin.tensor;
        model_.sources.emplace_back(WeightLoader([=]() -> Result<SharedBytes> {
            SKIFF_ASSIGN(std::vector<float> values, is_left ? joined.left() : joined.right());
            if (transposed) values = JoinedChanges::transposed(values, height, width);
            if (!std::ranges::all_of(values, [](float value) { return std::abs(value) <= largest_factor; }))
                return fail("the adapter of {} has a value that is not finite, or too large at its scale", tensor);
            std::vector<std::byte> bytes(stored_bytes(factor_format, std::ssize(values)));
            encode(factor_format, values, bytes.data());
            return SharedBytes::adopt(std::move(bytes));
        }));
        return graph_.input(fmt::format("adapter.{}.{}", graph_.inputs().size(), tensor), {factor_format, shape});
    }

    ModelGraph& model_;
    Graph graph_;
    std::vector<Value> values_;
    std::map<std::pair<int, bool>, Weight> weights_;  // by value id, and whether it is looked up
};

}  // namespace

Status add_low_rank_changes(ModelGraph& model, std::span<const LowRankChange> changes) {
    return ChangeWriter(model, changes).write();
}

}  // namespace skiff
