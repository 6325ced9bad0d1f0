// Two loops: one brings each token into the form that the weights' kernels take, and one works through the weights,
// a few panels at a time, finishing every output that depends on them.
#include <array>

#include "backends/cpu/call.h"
#include "backends/cpu/layouts.h"
#include "backends/cpu/panel_product.h"
#include "backends/cpu/tuned.h"
#include "backends/cpu/weight_panels.h"

namespace skiff::cpu {
namespace {

using op::MatMul;

struct Weight {
    ProductKernels kernels;
    int64_t rows;
    int64_t panel_bytes;
    int64_t unpacked_panel_bytes;
};

// Panels of one output's weights: of one weight, or the same panels of a gate and its partner.
struct Item {
    int output;
    int64_t first_panel;
    int64_t panel_count;
};

class MatMulTask {
public:
    MatMulTask(const Routines& routines, ProductsOf products_of, const Node& node, const Bounds& bounds)
        : routines_(routines),
          width_(node.inputs[MatMul::x].type.width()),
          outputs_(static_cast<int>(node.outputs.size())),
          weights_per_output_(MatMul::weight_count(node.inputs) / outputs_) {
        const int64_t tokens = node.inputs[MatMul::x].type.shape[0].bound(bounds);
        int64_t panel_bytes = 1, unpacked_bytes = 0;
        for (int i = 0; i < outputs_ * weights_per_output_; i++) {
            const TensorType& type = node.inputs[MatMul::weight + i].type;
            const ProductKernels kernels = products_of(type.format);
            weights_[i] = {kernels, type.size(0), Panels(type, routines_.panel_rows).panel_bytes,
                           unpacks(kernels, tokens) ? kernels.input.blocks(width_) * kernels.unpacked_block_bytes : 0};
            panel_bytes = std::max(panel_bytes, weights_per_output_ * weights_[i].panel_bytes);
            unpacked_bytes = std::max(unpacked_bytes, weights_per_output_ * weights_[i].unpacked_panel_bytes);
            if (i < outputs_) all_panels_ += panel_count(i);
        }
        lengths_ = {weights_[0].kernels, routines_.panel_rows, panel_bytes, unpacked_bytes};

        input_bytes_ = round_up(form().bytes(tokens, width_), tensor_alignment);
        thread_bytes_ =
            round_up(std::max<int64_t>(width_ * sizeof(float), lengths_.reused * unpacked_bytes), tensor_alignment);
    }

    bool weights_take_one_form() const {
        return std::all_of(weights_.begin(), weights_.begin() + outputs_ * weights_per_output_,
                           [&](const Weight& weight) { return weight.kernels.input.prepare == form().prepare; });
    }
    int64_t scratch_bytes(int threads) const { return input_bytes_ + threads * thread_bytes_; }
    static int64_t tokens_per_panel(int64_t tokens) { return tokens; }

    void operator()(const Call& call) const {
        const int64_t tokens = call.rows(call.input_type(MatMul::x));
        if (tokens == 0) return;
        call.pool().for_each(ceil_div(tokens, form().tile_tokens),
                             [&](int64_t tile, int thread) { prepare_tile(call, tile, tokens, thread); });

        call.pool().for_runs(all_panels_, lengths_.for_tokens(tokens), [&](ItemRun run, int thread) {
            for (int output = 0; output < outputs_; run.first -= panel_count(output++)) {
                const int64_t first = std::max<int64_t>(run.first, 0),
                              end = std::min(run.first + run.count, panel_count(output));
                if (first < end) multiply(call, {output, first, end - first}, tokens, thread);
            }
        });
    }

private:
    const InputForm& form() const { return weights_[0].kernels.input; }
    int64_t panel_count(int weight) const { return ceil_div(weights_[weight].rows, routines_.panel_rows); }
    std::byte* thread_scratch(const Call& call, int thread) const {
        return call.scratch() + input_bytes_ + thread * thread_bytes_;
    }

    void prepare_tile(const Call& call, int64_t tile, int64_t tokens, int thread) const {
        const int64_t first = tile * form().tile_tokens, count = std::min<int64_t>(form().tile_tokens, tokens - first);
        const TilePreparer preparer = {routines_,
                                       form(),
                                       width_,
                                       call.op<MatMul>().norm,
                                       call.input(MatMul::norm_weight),
                                       call.input(MatMul::norm_bias)};
        preparer.prepare(
            count, [&](int64_t i) { return call.input(MatMul::x) + (first + i) * width_; },
            call.scratch() + form().offset(first, width_), thread_scratch(call, thread));
    }

    void multiply(const Call& call, const Item& item, int64_t tokens, int thread) const {
        std::array<PanelProduct, 2> panels;
        std::byte* spare = thread_scratch(call, thread);
        for (int i = 0; i < weights_per_output_; i++) {
            const Weight& weight = weights_[item.output + i];
            const std::byte* stored =
                weight_panels(call, MatMul::weight + item.output + i,
                              {item.first_panel, item.panel_count, routines_.panel_rows, weight.panel_bytes}, i);
            panels[i] = {weight.kernels, stored, item.panel_count, form().blocks(width_), tokens, spare};
        }

        alignas(64) float products[2][max_products];
        for (int64_t token = 0, count = 0; token < tokens; token += count) {
            count = next_tokens(form(), tokens - token);
            for (int i = 0; i < weights_per_output_; i++)
                panels[i].multiply(call.scratch() + form().offset(token, width_), count, products[i]);
            finish(call, item, token, count, products[0], weights_per_output_ == 2 ? products[1] : nullptr);
        }
    }

    void finish(const Call& call, const Item& item, int64_t token, int64_t count, const float* x,
                const float* up) const {
        const int64_t rows = weights_[item.output].rows, first_row = item.first_panel * routines_.panel_rows;
        const auto operand = [&](int slot, int64_t offset) {
            return call.input(slot) ? call.input(slot) + offset : nullptr;
        };
        const auto& activation = call.op<MatMul>().activation;
        routines_.finish({.rows = count,
                          .columns = std::min(item.panel_count * routines_.panel_rows, rows - first_row),
                          .x = x,
                          .up = up,
                          .input_stride = max_item_rows,
                          .bias = operand(MatMul::bias + item.output, first_row),
                          .up_bias = up ? operand(MatMul::bias + 1, first_row) : nullptr,
                          .activation = activation ? &*activation : nullptr,
                          .residual = operand(MatMul::residual, token * rows + first_row),
                          .output = call.output(item.output) + token * rows + first_row,
                          .output_stride = rows});
    }

    const Routines& routines_;
    int64_t width_;
    int outputs_;
    int weights_per_output_;
    std::array<Weight, MatMul::max_weights> weights_ = {};
    int64_t all_panels_ = 0;  // of the outputs, one after another
    ItemLengths lengths_;
    int64_t input_bytes_, thread_bytes_;
};

}  // namespace

std::optional<Kernel> matmul_kernel(const Machine& machine, const Node& node, const Bounds& bounds) {
    for (int i = 0; i < MatMul::weight_count(node.inputs); i++)
        if (node.inputs[MatMul::weight + i].type.layout != panel_layout) return std::nullopt;
    return product_kernel<MatMulTask>("matmul", machine, node, bounds);
}

}  // namespace skiff::cpu
