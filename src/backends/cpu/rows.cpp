#include <cmath>

#include "backends/cpu/call.h"
#include "backends/cpu/layouts.h"
#include "backends/cpu/planes.h"
#include "backends/cpu/tuned.h"

namespace skiff::cpu {
namespace {

using Prepare = op::PrepareAttention;

// A head, padded to whole blocks of any rotation.
constexpr int64_t max_prepared_width = 1024;

void gather(const Routines& routines, const Call& call) {
    const Panels table(call.input_type(op::Gather::table), routines.panel_rows);
    call.for_rows(call.rows(call.output_type()), table.width, [&](int64_t row, int) {
        const auto* stored = call.input<std::byte>(op::Gather::table);
        const int64_t index = call.input<int32_t>(op::Gather::indices)[row];
        const std::span<float> values(call.output() + row * table.width, table.width);
        if (call.is_shared(op::Gather::table))
            decode(table.format, stored + index * stored_bytes(table.format, table.width), values);
        else
            table.decode_row(stored, index, values.data());
    });
}

void norm(const Routines& routines, const Call& call) {
    const int64_t width = call.output_type().width();
    call.for_rows(call.rows(call.output_type()), width, [&](int64_t row, int) {
        routines.normalize(call.op<op::Norm>(), call.input(op::Norm::x) + row * width, call.input(op::Norm::weight),
                           call.input(op::Norm::bias), width, call.output() + row * width);
    });
}

void residual_norm(const Routines& routines, const Call& call) {
    using op::ResidualNorm;
    const int64_t width = call.output_type().width();
    const float* scale = call.input(ResidualNorm::scale);
    call.for_rows(call.rows(call.output_type()), width, [&](int64_t row, int) {
        float* y = call.output() + row * width;
        routines.normalize(call.op<ResidualNorm>().norm, call.input(ResidualNorm::x) + row * width,
                           call.input(ResidualNorm::weight), call.input(ResidualNorm::bias), width, y);
        routines.finish({.rows = 1,
                         .columns = width,
                         .x = y,
                         .residual = call.input(ResidualNorm::residual) + row * width,
                         .output = y});
        if (scale) std::transform(y, y + width, y, [factor = *scale](float value) { return value * factor; });
    });
}

void activation(const Routines& routines, const Call& call) {
    const int64_t width = call.output_type().width();
    const float* up = call.input(op::Activation::up);
    call.for_rows(call.rows(call.output_type()), width, [&](int64_t row, int) {
        routines.finish({.rows = 1,
                         .columns = width,
                         .x = call.input(op::Activation::x) + row * width,
                         .up = up ? up + row * width : nullptr,
                         .activation = &call.op<op::Activation>(),
                         .output = call.output() + row * width});
    });
}

void hadamard(const Routines& routines, const Call& call) {
    const int64_t from = call.input_type(op::Hadamard::x).width(), to = call.output_type().width();
    call.for_rows(call.rows(call.output_type()), to, [&](int64_t row, int) {
        routines.rotate(call.op<op::Hadamard>(), call.input(op::Hadamard::x) + row * from, from,
                        call.output() + row * to);
    });
}

void write_head(const Routines& routines, const Call& call, int output, int64_t slot, int64_t head, const float* values,
                std::span<const float> queries) {
    if (slot < 0) return;
    const TensorType& cache = call.output_type(output);
    const int64_t row = (slot / page_tokens * cache.size(1) + head) * page_tokens + slot % page_tokens;
    write_cache_row(cache, routines.panel_rows, call.output<std::byte>(output), row, values, queries);
}

void cache_write(const Routines& routines, const Call& call) {
    const int64_t heads = call.output_type().size(1), width = call.output_type().width();
    call.for_rows(call.rows(call.input_type(op::CacheWrite::x)), width, [&](int64_t row, int) {
        write_head(routines, call, 0, call.input<int32_t>(op::CacheWrite::slots)[row / heads], row % heads,
                   call.input(op::CacheWrite::x) + row * width, guiding_queries(call, row));
    });
}

// One token's rotary angles, which all its heads share.
class Turns {
public:
    Turns(const Call& call, int64_t token) {
        const float* frequencies = call.input(Prepare::frequencies);
        if (!frequencies) return;
        pairs_ = call.input_type(Prepare::frequencies).size(0);
        const int64_t axes = call.input_type(Prepare::frequencies).width();
        const int32_t* positions = call.input<int32_t>(Prepare::positions) + token * axes;
        for (int64_t pair = 0; pair < pairs_; pair++) {
            float angle = 0;
            for (int64_t axis = 0; axis < axes; axis++) angle += static_cast<float>(positions[axis]) * *frequencies++;
            cosines_[pair] = std::cos(angle);
            sines_[pair] = std::sin(angle);
        }
    }

    void apply(const op::Rope& rope, float* head) const {
        if (rope.split_halves)
            turn<1>(rope.magnitude, head + rope.offset, pairs_);
        else
            turn<2>(rope.magnitude, head + rope.offset, 1);
    }

private:
    template <int STEP>
    void turn(float magnitude, float* first, int64_t partner) const {
        for (int64_t pair = 0; pair < pairs_; pair++, first += STEP) {
            const float u = first[0], v = first[partner];
            const float cosine = cosines_[pair] * magnitude, sine = sines_[pair] * magnitude;
            first[0] = u * cosine - v * sine;
            first[partner] = u * sine + v * cosine;
        }
    }

    int64_t pairs_ = 0;
    float cosines_[max_prepared_width / 2], sines_[max_prepared_width / 2];
};

void prepare_token(const Routines& routines, const Call& call, int64_t token) {
    const auto& prepare = call.op<Prepare>();
    const Prepare::Steps* all_steps[] = {&prepare.query, &prepare.key, &prepare.value};
    const float* norm_weights[] = {call.input(Prepare::query_norm), call.input(Prepare::key_norm), nullptr};
    const Turns turns(call, token);
    const int64_t query_elements = call.output_type().inner_elements();
    const std::span<const float> queries(call.output() + token * query_elements, query_elements);
    alignas(64) float values[max_prepared_width];
    // Queries, keys and values come in this order among both the inputs and the outputs.
    for (const int part : {Prepare::queries, Prepare::keys, Prepare::values}) {
        const Prepare::Steps& steps = *all_steps[part];
        const int64_t heads = call.input_type(part).size(1), width = call.input_type(part).width();
        const int64_t result_width = call.output_type(part).width();
        const int64_t guiding = part == Prepare::keys && prepare.guided ? query_elements / heads : 0;
        const float* x = call.input(part) + token * heads * width;
        for (int64_t head = 0; head < heads; head++, x += width) {
            if (steps.norm)
                routines.normalize(*steps.norm, x, norm_weights[part], nullptr, width, values);
            else
                std::copy_n(x, width, values);
            if (steps.rope) turns.apply(*steps.rope, values);
            if (steps.rotation) routines.rotate(*steps.rotation, values, width, values);
            if (part == Prepare::queries)
                std::copy_n(values, result_width, call.output() + (token * heads + head) * result_width);
            else
                write_head(routines, call, part, call.input<int32_t>(Prepare::slots)[token], head, values,
                           queries.subspan(head * guiding, guiding));
        }
    }
}

void prepare_attention(const Routines& routines, const Call& call) {
    const TensorType& queries = call.output_type();
    call.for_rows(call.size(queries.shape[0]), queries.inner_elements(),
                  [&](int64_t token, int) { prepare_token(routines, call, token); });
}

}  // namespace

std::optional<Kernel> row_kernel(const Machine& machine, const Node& node) {
    const auto kernel = [&](void (*run)(const Routines&, const Call&)) {
        return make_kernel(std::string(op_name(node.op)),
                           [run, &routines = machine.routines](const Call& call) { run(routines, call); });
    };
    if (node.as<op::Gather>() && node.inputs[op::Gather::table].type.layout == panel_layout) return kernel(gather);
    if (node.as<op::Norm>()) return kernel(norm);
    if (node.as<op::ResidualNorm>()) return kernel(residual_norm);
    if (node.as<op::Activation>()) return kernel(activation);
    if (node.as<op::Hadamard>()) return kernel(hadamard);
    if (node.as<op::CacheWrite>()) return kernel(cache_write);
    if (node.as<Prepare>() && node.outputs[0].type.width() <= max_head_size) return kernel(prepare_attention);
    return std::nullopt;
}

}  // namespace skiff::cpu
