// Cases of op files that Skiff composes of other ops.
#include "check/case_file.h"
#include "graph/arrays/convolution.h"
#include "graph/arrays/softmax.h"
#include "graph/gradient.h"

namespace skiff::checks {
namespace {

const std::vector<int64_t> any_four_axes(4, any_size);

Result<arrays::Array> read_array(const Entry& entry, std::string_view field, const std::vector<int64_t>& shape,
                                 Problem& problem) {
    SKIFF_ASSIGN(const FileTensor tensor, entry.floats(field, shape));
    return arrays::Array(problem.graph, problem.constant(tensor.format, arrays::shape_of(tensor.shape), tensor.stored));
}

Result<Case> composed_case(const Entry& entry, Problem& problem, const arrays::Array& result) {
    SKIFF_TRY(problem.graph.status());
    for (const Node& node : problem.graph.nodes())
        if (node.outputs[0].type.elements({}) > max_case_elements) return fail("its result is too large");
    SKIFF_ASSIGN(FileTensor out, entry.floats("out", any_four_axes));
    if (std::ssize(out.values) != result.elements())
        return fail("out has {} elements, and the result is {}", out.values.size(), arrays::to_string(result.sizes()));
    problem.graph.add_output(result.value());
    problem.add_launch({});
    return whole_tensor_case(entry, std::move(problem), std::move(out.values));
}

Result<Case> read_image_convolution(const Entry& entry) {
    using Axis = op::Convolution::Axis;
    Problem problem = {.tolerance = entry.tolerance};
    SKIFF_ASSIGN(const arrays::Array x, read_array(entry, "x", any_four_axes, problem));
    SKIFF_ASSIGN(const arrays::Array weight, read_array(entry, "w", any_four_axes, problem));
    SKIFF_TRY(problem.graph.status());
    arrays::Window window = {{x.size(2), weight.size(2)}, {x.size(3), weight.size(3)}};
    for (const auto& [field, member] :
         {std::pair{"stride", &Axis::stride}, {"padding", &Axis::padding}, {"dilation", &Axis::dilation}}) {
        SKIFF_ASSIGN(const std::vector<int64_t> width_first, entry.file.metadata().get_ints(entry.key(field)));
        if (width_first.size() != 2) return fail("{} has {} values, not 2", field, width_first.size());
        window[0].*member = width_first[1];
        window[1].*member = width_first[0];
    }
    for (const Axis& axis : window) SKIFF_TRY(axis.check());
    return composed_case(entry, problem, convolve(x.floats(), weight, window, 1));
}

Result<Case> read_transposed_convolution(const Entry& entry) {
    SKIFF_ASSIGN(const int64_t stride, entry.integer("stride"));
    Problem problem = {.tolerance = entry.tolerance};
    SKIFF_ASSIGN(const arrays::Array x, read_array(entry, "x", any_four_axes, problem));
    SKIFF_ASSIGN(const arrays::Array weight, read_array(entry, "w", any_four_axes, problem));
    SKIFF_TRY(problem.graph.status());
    arrays::Window window;
    for (const int axis : {2, 3}) {
        window.push_back({weight.size(axis), weight.size(axis), stride});
        SKIFF_TRY(window.back().check());
        window.back().size += (x.size(axis) - 1) * stride;
    }
    return composed_case(entry, problem, convolve_transposed(x.floats(), weight, window, 1));
}

// The gradient is that of the graph, and so checks differentiation too.
Result<Case> read_cross_entropy(const Entry& entry, bool is_gradient) {
    Problem problem = {.tolerance = entry.tolerance};
    SKIFF_ASSIGN(const arrays::Array stored, read_array(entry, "logits", any_four_axes, problem));
    SKIFF_ASSIGN(const arrays::Array labels, read_array(entry, "labels", stored.sizes(), problem));
    SKIFF_TRY(problem.graph.status());
    const arrays::Array logits = stored.floats().rows();
    const arrays::Array loss =
        cross_entropy(logits, labels.floats().rows()).sum({0}).map(arrays::in0 / static_cast<float>(logits.size(0)));
    if (!is_gradient) return composed_case(entry, problem, loss);
    SKIFF_ASSIGN(const arrays::Array factor, read_array(entry, "grad", {1}, problem));
    return composed_case(entry, problem, gradients(loss, factor.floats(), {&logits, 1})[0]);
}

}  // namespace

std::optional<Result<Case>> read_composed_case(const Entry& entry, std::string_view kind) {
    if (kind == "conv_2d") return read_image_convolution(entry);
    if (kind == "conv_transpose_2d") return read_transposed_convolution(entry);
    if (kind == "cross_entropy_loss") return read_cross_entropy(entry, false);
    if (kind == "cross_entropy_loss_back") return read_cross_entropy(entry, true);
    return std::nullopt;
}

}  // namespace skiff::checks
