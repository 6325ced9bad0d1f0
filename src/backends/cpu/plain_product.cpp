// Products whose weight has no layout, as when it was itself computed. Each turn of work packs a few of its rows as
// panels of f32, and takes them through a run of tokens.
#include "backends/cpu/layouts.h"
#include "backends/cpu/panel_product.h"

namespace skiff::cpu {
namespace {

// Packing is not worth it for fewer, and is repeated for each run of the most.
constexpr int64_t least_packed_tokens = 4, run_tiles = 48;

class PlainProduct {
public:
    PlainProduct(const Routines& routines, const Node& node)
        : routines_(routines),
          kernels_(routines.weight_product(Format::f32)),
          tokens_(node.outputs[0].type.size(0)),
          rows_(node.outputs[0].type.width()),
          heads_(node.outputs[0].type.inner_elements() / rows_),
          width_(node.inputs[op::MatMul::x].type.width()),
          panel_bytes_(Panels({Format::f32, {rows_, width_}}, routines.panel_rows).panel_bytes),
          item_rows_(ItemLengths(kernels_, routines.panel_rows, panel_bytes_, 0).reused * routines.panel_rows),
          head_bytes_(round_up(kernels_.input.bytes(tokens_, width_), tensor_alignment)),
          row_bytes_(round_up(width_ * int64_t{sizeof(float)}, tensor_alignment)),
          thread_bytes_(row_bytes_ + round_up(item_rows_ / routines.panel_rows * panel_bytes_, tensor_alignment)) {}

    int64_t scratch_bytes(int threads) const { return heads_ * head_bytes_ + threads * thread_bytes_; }

    void operator()(const Call& call) const {
        const InputForm& form = kernels_.input;
        const int64_t tiles = ceil_div(tokens_, form.tile_tokens);
        call.for_rows(heads_ * tiles, form.tile_tokens * width_, [&](int64_t item, int) {
            const int64_t head = item / tiles, first = item % tiles * form.tile_tokens;
            const auto row_at = [&](int64_t i) {
                return call.input(op::MatMul::x) + ((first + i) * heads_ + head) * width_;
            };
            TilePreparer{routines_, form, width_, std::nullopt}.prepare(
                std::min<int64_t>(form.tile_tokens, tokens_ - first), row_at, prepared(call, head, first), nullptr);
        });
        const int64_t run_tokens = run_tiles * form.tile_tokens;
        const int64_t runs = ceil_div(tokens_, run_tokens), parts = ceil_div(rows_, item_rows_);
        call.pool().for_each(heads_ * runs * parts, [&](int64_t item, int thread) {
            const int64_t token = item / parts % runs * run_tokens;
            multiply(call, item / parts / runs, item % parts * item_rows_, token, std::min(tokens_, token + run_tokens),
                     call.scratch() + heads_ * head_bytes_ + thread * thread_bytes_);
        });
    }

private:
    std::byte* prepared(const Call& call, int64_t head, int64_t token) const {
        return call.scratch() + head * head_bytes_ + kernels_.input.offset(token, width_);
    }

    void pack(const Call& call, int64_t first, int64_t count, float* decoded, std::byte* panels) const {
        const Format format = call.input_type(op::MatMul::weight).format;
        const int64_t panel_rows = routines_.panel_rows, row_bytes = stored_bytes(format, width_);
        if (count % panel_rows != 0 || width_ % float_block_elements != 0)
            std::fill_n(panels, ceil_div(count, panel_rows) * panel_bytes_, std::byte{});
        for (int64_t row = 0; row < count; row++) {
            decode(format, call.input<std::byte>(op::MatMul::weight) + (first + row) * row_bytes,
                   std::span(decoded, width_));
            float* lane = reinterpret_cast<float*>(panels + row / panel_rows * panel_bytes_) + row % panel_rows;
            for (int64_t column = 0; column < width_; column++) lane[column * panel_rows] = decoded[column];
        }
    }

    void multiply(const Call& call, int64_t head, int64_t first_row, int64_t token, int64_t end,
                  std::byte* room) const {
        const int64_t rows = std::min(item_rows_, rows_ - first_row);
        std::byte *panels = room + row_bytes_, *no_spare = nullptr;
        pack(call, head * rows_ + first_row, rows, reinterpret_cast<float*>(room), panels);
        const PanelProduct product(kernels_, panels, ceil_div(rows, routines_.panel_rows),
                                   kernels_.input.blocks(width_), /*tokens=*/0, no_spare);
        alignas(64) float products[max_products];
        for (int64_t count = 0; token < end; token += count) {
            count = next_tokens(kernels_.input, end - token);
            product.multiply(prepared(call, head, token), count, products);
            for (int64_t i = 0; i < count; i++)
                std::copy_n(products + i * max_item_rows, rows,
                            call.output() + ((token + i) * heads_ + head) * rows_ + first_row);
        }
    }

    const Routines& routines_;
    ProductKernels kernels_;
    int64_t tokens_, rows_, heads_, width_;
    int64_t panel_bytes_, item_rows_, head_bytes_, row_bytes_, thread_bytes_;
};

}  // namespace

std::optional<Kernel> plain_product_kernel(const Machine& machine, const Node& node) {
    const Dim tokens = node.outputs[0].type.shape[0];
    if (is_fused(node) || node.inputs[op::MatMul::weight].type.layout != Layout::plain || tokens.is_symbol() ||
        tokens.size < least_packed_tokens)
        return std::nullopt;
    const PlainProduct product(machine.routines, node);
    return make_kernel("plain_product", product, product.scratch_bytes(machine.threads));
}

}  // namespace skiff::cpu
