// Routing from the router's input: the norm, the product and the choice.
#include "backends/cpu/layouts.h"
#include "backends/cpu/panel_product.h"
#include "backends/cpu/route.h"
#include "backends/cpu/tuned.h"
#include "backends/cpu/weight_panels.h"

namespace skiff::cpu {
namespace {

using op::Route;

class RouterTask {
public:
    RouterTask(const Machine& machine, const Node& node, const Bounds& bounds) : routines_(machine.routines) {
        const TensorType& router = node.inputs[Route::router].type;
        kernels_ = routines_.weight_product(router.format);
        experts_ = router.size(0);
        width_ = router.width();
        panels_ = ceil_div(experts_, routines_.panel_rows);
        panel_bytes_ = Panels(router, routines_.panel_rows).panel_bytes;

        logit_bytes_ =
            round_up(node.inputs[Route::x].type.shape[0].bound(bounds) * experts_ * sizeof(float), tensor_alignment);
        input_bytes_ = round_up(form().bytes(form().tile_tokens, width_), tensor_alignment);
        const int64_t unpacked_bytes = form().blocks(width_) * kernels_.unpacked_block_bytes;
        thread_bytes_ =
            input_bytes_ + round_up(std::max<int64_t>(width_ * sizeof(float), unpacked_bytes), tensor_alignment);
    }

    int64_t scratch_bytes(int threads) const { return logit_bytes_ + threads * thread_bytes_; }

    // A thread takes a tile of tokens all the way. With too few tiles, threads share each tile's panels instead.
    void operator()(const Call& call) const {
        const int64_t tokens = call.rows(call.input_type(Route::x)), tiles = ceil_div(tokens, form().tile_tokens);
        if (tokens == 0) return;
        const int64_t parts = std::min(panels_, ceil_div(call.pool().size(), tiles));
        const auto tile_at = [&](int64_t index) {
            const int64_t first = index * form().tile_tokens;
            return ItemRun{first, std::min<int64_t>(form().tile_tokens, tokens - first)};
        };
        call.pool().for_each(tiles * parts, [&](int64_t item, int thread) {
            const int64_t first = item % parts * panels_ / parts, end = (item % parts + 1) * panels_ / parts;
            multiply(call, tile_at(item / parts), {first, end - first}, thread);
            if (parts == 1) choose(call, tile_at(item));
        });
        if (parts > 1) call.pool().for_each(tiles, [&](int64_t tile, int) { choose(call, tile_at(tile)); });
    }

private:
    const InputForm& form() const { return kernels_.input; }
    float* logits(const Call& call, int64_t token) const { return call.scratch<float>() + token * experts_; }

    void multiply(const Call& call, ItemRun tile, ItemRun panels, int thread) const {
        std::byte *input = call.scratch() + logit_bytes_ + thread * thread_bytes_, *room = input + input_bytes_;
        const TilePreparer preparer = {routines_, form(), width_, call.op<Route>().norm, call.input(Route::norm_weight),
                                       nullptr};
        preparer.prepare(
            tile.count, [&](int64_t i) { return call.input(Route::x) + (tile.first + i) * width_; }, input, room);

        const float* bias = call.input(Route::router_bias);
        alignas(64) float products[max_products];
        for (int64_t panel = panels.first; panel < panels.first + panels.count; panel++) {
            std::byte* spare = room;
            const PanelProduct product(
                kernels_, weight_panels(call, Route::router, {panel, 1, routines_.panel_rows, panel_bytes_}), 1,
                form().blocks(width_), tile.count, spare);
            const int64_t first_row = panel * routines_.panel_rows;
            for (int64_t done = 0, count = 0; done < tile.count; done += count) {
                count = next_tokens(form(), tile.count - done);
                product.multiply(input + form().offset(done, width_), count, products);
                routines_.finish({.rows = count,
                                  .columns = std::min<int64_t>(routines_.panel_rows, experts_ - first_row),
                                  .x = products,
                                  .input_stride = max_item_rows,
                                  .bias = bias ? bias + first_row : nullptr,
                                  .output = logits(call, tile.first + done) + first_row,
                                  .output_stride = experts_});
            }
        }
    }

    void choose(const Call& call, ItemRun tile) const {
        for (int64_t token = tile.first; token < tile.first + tile.count; token++)
            route_token(call, token, std::span(logits(call, token), experts_));
    }

    const Routines& routines_;
    ProductKernels kernels_;
    int64_t experts_, width_, panels_, panel_bytes_;
    // The scratch holds the logits, then for each thread a prepared tile and room to normalize or unpack.
    int64_t logit_bytes_, input_bytes_, thread_bytes_;
};

}  // namespace

std::optional<Kernel> router_kernel(const Machine& machine, const Node& node, const Bounds& bounds) {
    const Value& router = node.inputs[Route::router];
    if (!router || router.type.layout != panel_layout) return std::nullopt;
    const RouterTask task(machine, node, bounds);
    return make_kernel("router", task, task.scratch_bytes(machine.threads));
}

}  // namespace skiff::cpu
