// What the definitions of the ops work with.
#pragma once

#include <set>

#include "tensor/ops.h"

namespace skiff::tensor {

using arrays::in0;
using arrays::in1;
using arrays::in2;
using arrays::in3;
using arrays::map;

// One use of an op. As in a Graph, the first error is kept, and harmless stand-ins follow it.
class Call {
public:
    Call(Tracer& tracer, std::span<const Array> inputs, const Attributes& attributes, std::string_view context)
        : tracer_(tracer), inputs_(inputs), attributes_(attributes), context_(context) {}

    Graph& graph() const { return tracer_.graph; }
    size_t input_count() const { return inputs_.size(); }
    // Both are absent for an input that was not given.
    Array stored(size_t index) const { return index < inputs_.size() ? inputs_[index] : Array(); }
    Array input(size_t index) const;  // as f32
    // The same for whole numbers below `size`. Any other fails the evaluation.
    Array indices(size_t index, int64_t size) const;
    void forbid(const Array& violations, std::string_view message) const;

    // Without a fallback, the attribute is needed.
    float number(std::string_view name, std::optional<float> fallback = {});
    int64_t integer(std::string_view name, std::optional<int64_t> fallback = {}, int64_t least = INT32_MIN);
    bool flag(std::string_view name);
    Sizes integers(std::string_view name, std::optional<Sizes> fallback = {}, int64_t least = INT32_MIN);
    // A single value holds for all.
    Sizes for_each_axis(std::string_view name, size_t axes, std::optional<Sizes> fallback, int64_t least);
    std::string text(std::string_view name, std::optional<std::string_view> fallback = {});
    size_t choice(std::string_view name, const std::vector<std::string_view>& words);  // by default the first
    // Counted from the start.
    int axis(const Array& x, int fallback = -1);
    std::vector<int> axes(const Array& x);  // distinct; by default all

    Status check_all_read() const;

private:
    template <class T>
    const T* find(std::string_view name, bool is_needed);
    int checked_axis(const Array& x, int64_t axis);

    Tracer& tracer_;
    std::span<const Array> inputs_;
    const Attributes& attributes_;
    std::string_view context_;
    std::set<std::string_view> read_;
};

using Results = Result<std::vector<Array>>;
inline Results one(Array result) { return std::vector{std::move(result)}; }

struct Definition {
    std::string_view name;
    size_t least_inputs, most_inputs;
    int least_rank;  // of the first input
    Results (*trace)(Call&);
    bool keeps_integers = false;  // it only moves elements
};

std::span<const Definition> elementwise_ops();
std::span<const Definition> reducing_ops();
std::span<const Definition> shaping_ops();
std::span<const Definition> indexing_ops();
std::span<const Definition> linear_ops();
std::span<const Definition> image_ops();
std::span<const Definition> network_ops();
std::span<const Definition> custom_ops();

Expression exp_minus_one(const Expression& x);
Expression remainder_of(const Expression& whole, int64_t divisor);  // not negative

}  // namespace skiff::tensor
