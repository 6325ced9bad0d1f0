// The ops that serve programs of tensors. Each has one form, which follows its definition.
#include <cmath>
#include <numeric>

#include "backends/cpu/call.h"
#include "backends/cpu/reference.h"

namespace skiff::cpu {
namespace {

void iota(const Call& call) { std::iota(call.output(), call.output() + call.op<op::Iota>().size, 0.0f); }

int32_t saturated_integer(float x) {
    constexpr float limit = 0x1p31f;
    return std::isnan(x) ? 0 : x >= limit ? INT32_MAX : static_cast<int32_t>(std::max(x, -limit));
}

void convert(const Call& call) {
    const int64_t count = call.output_type().elements({});
    if (call.output_type().format == Format::f32)
        std::copy_n(call.input<int32_t>(op::Convert::x), count, call.output());
    else
        std::ranges::transform(std::span(call.input(op::Convert::x), count), call.output<int32_t>(), saturated_integer);
}

void clone_bytes(const Call& call) {
    const auto bytes_of = [](const TensorType& type) { return stored_bytes(type.format, type.elements({})); };
    const std::byte* x = call.input<std::byte>(op::Clone::x);
    const int64_t bytes = bytes_of(call.output_type());
    const int64_t kept = x ? std::min(bytes, bytes_of(call.input_type(op::Clone::x))) : 0;
    std::fill_n(std::copy_n(x, kept, call.output<std::byte>()), bytes - kept, std::byte{});
}

void custom(const Call& call) {
    std::vector<std::span<std::byte>> tensors;
    const auto add = [&](const std::byte* data, const TensorType& type) {
        tensors.emplace_back(const_cast<std::byte*>(data), stored_bytes(type.format, type.elements({})));
    };
    for (int slot = 0; slot < call.input_count(); slot++) add(call.input<std::byte>(slot), call.input_type(slot));
    add(call.output<std::byte>(), call.output_type());
    call.report(call.op<op::Custom>().kernel->run(tensors));
}

void maximum(const Call& call) {
    const int64_t width = call.input_type(op::Maximum::x).width();
    call.for_rows(call.rows(call.output_type()), width, [&](int64_t row, int) {
        float greatest = -INFINITY;
        for (const float value : std::span(call.input(op::Maximum::x) + row * width, width))
            greatest = value > greatest ? value : greatest;
        call.output()[row] = greatest;
    });
}

// Gives the end of what it has read.
const float* add_along(std::span<const op::Copy::Axis> axes, const float* x, float* y) {
    const auto [size, stride] = axes[0];
    if (axes.size() == 1)
        for (int64_t i = 0; i < size; i++) y[i * stride] += *x++;
    else
        for (int64_t i = 0; i < size; i++) x = add_along(axes.subspan(1), x, y + i * stride);
    return x;
}

void fold(const Call& call) {
    const op::Copy& copy = call.op<op::Fold>().copy;
    const int64_t elements = call.output_type().width(), terms = call.input_type(op::Fold::x).inner_elements();
    call.for_rows(call.rows(call.output_type()), terms, [&](int64_t row, int) {
        float* y = call.output() + row * elements;
        std::fill_n(y, elements, 0.0f);
        add_along(copy.axes, call.input(op::Fold::x) + row * terms, y + copy.offset);
    });
}

// For Take and ScatterAdd: calls visit(place among [A, M, B], place among [A, size, B]) for one index of A and M.
template <class Visit>
void for_indexed(const Call& call, int64_t outer, int64_t entry, int64_t size, const Visit& visit) {
    const TensorType& type = call.input_type(op::Take::indices);
    const int64_t inner = call.output_type().width(), count = type.size(1), step = type.width() > 1;
    const float* indices = call.input(op::Take::indices) + (outer % type.size(0) * count + entry) * type.width();
    for (int64_t i = 0; i < inner; i++) {
        const int64_t index = std::clamp<int64_t>(saturated_integer(indices[i * step]), 0, size - 1);
        visit((outer * count + entry) * inner + i, (outer * size + index) * inner + i);
    }
}

void take(const Call& call) {
    const int64_t count = call.output_type().size(1), size = call.input_type(op::Take::x).size(1);
    const float* x = call.input(op::Take::x);
    float* y = call.output();
    call.for_rows(call.rows(call.output_type()), call.output_type().width(), [&](int64_t row, int) {
        for_indexed(call, row / count, row % count, size, [&](int64_t entry, int64_t place) { y[entry] = x[place]; });
    });
}

void scatter_add(const Call& call) {
    const TensorType &from = call.input_type(op::ScatterAdd::x), &to = call.output_type();
    const float* x = call.input(op::ScatterAdd::x);
    float* y = call.output();
    call.for_rows(to.size(0), to.inner_elements(), [&](int64_t outer, int) {
        std::fill_n(y + outer * to.inner_elements(), to.inner_elements(), 0.0f);
        for (int64_t i = 0; i < from.size(1); i++)
            for_indexed(call, outer, i, to.size(1), [&](int64_t entry, int64_t place) { y[place] += x[entry]; });
    });
}

void sort(const Call& call) {
    const int64_t width = call.output_type().width();
    const bool descending = call.op<op::Sort>().descending;
    call.for_rows(call.rows(call.output_type()), width, [&](int64_t row, int) {
        const float* x = call.input(op::Sort::x) + row * width;
        const auto precedes = [&](float first, float second) {
            float a = x[static_cast<int>(first)], b = x[static_cast<int>(second)];
            if (descending) std::swap(a, b);
            const bool are_equal = a == b || (std::isnan(a) && std::isnan(b));
            return are_equal ? first < second : a < b || std::isnan(b);
        };
        const std::span places(call.output() + row * width, width);
        std::iota(places.begin(), places.end(), 0.0f);
        std::ranges::sort(places, precedes);
    });
}

// The rows of a head's state are independent.
void linear_scan(const Call& call) {
    using enum op::LinearScan::Input;
    const TensorType& type = call.output_type();
    const int64_t tokens = type.size(1), heads = type.size(2), rows = type.width();
    const int64_t width = call.input_type(keys).width();
    call.for_rows(type.size(0) * heads * rows, tokens * width, [&](int64_t item, int) {
        const int64_t batch = item / rows / heads, head = item / rows % heads;
        float* m = call.output(op::LinearScan::last_state) + item * width;
        for (int64_t i = 0; i < width; i++) m[i] = call.input(state) ? call.input(state)[item * width + i] : 0;
        const float* extra = call.input(bonus) ? call.input(bonus) + head * width : nullptr;
        for (int64_t token = 0; token < tokens; token++) {
            const int64_t at = (batch * tokens + token) * heads + head;
            const auto row_of = [&](int slot) { return call.input(slot) ? call.input(slot) + at * width : nullptr; };
            const float *q = row_of(queries), *k = row_of(keys), *decay = row_of(decays), *written = row_of(write);
            const float value = call.input(values)[at * rows + item % rows];
            const float erased = written ? std::inner_product(m, m + width, row_of(erase), 0.0f) : 0;
            float result = 0;
            for (int64_t i = 0; i < width; i++) {
                const float old = m[i];
                m[i] = old * decay[i] + (written ? erased * written[i] : 0) + value * k[i];
                result += q[i] * (extra ? old + value * extra[i] * k[i] : m[i]);
            }
            call.output()[at * rows + item % rows] = result;
        }
    });
}

}  // namespace

std::optional<Kernel> array_kernel(const Node& node) {
    const auto kernel = [&](const Task& task) { return make_kernel(std::string(op_name(node.op)), task); };
    if (node.as<op::Iota>()) return kernel(iota);
    if (node.as<op::Convert>()) return kernel(convert);
    if (node.as<op::Clone>()) return kernel(clone_bytes);
    if (node.as<op::Maximum>()) return kernel(maximum);
    if (node.as<op::Fold>()) return kernel(fold);
    if (node.as<op::Take>()) return kernel(take);
    if (node.as<op::ScatterAdd>()) return kernel(scatter_add);
    if (node.as<op::Sort>()) return kernel(sort);
    if (node.as<op::LinearScan>()) return kernel(linear_scan);
    if (node.as<op::Custom>()) return kernel(custom);
    return std::nullopt;
}

}  // namespace skiff::cpu
