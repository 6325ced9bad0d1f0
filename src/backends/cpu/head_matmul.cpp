// A head's matrix is small, so one thread takes it through all tokens while it stays in that thread's cache.
#include "backends/cpu/call.h"
#include "backends/cpu/layouts.h"
#include "backends/cpu/tuned.h"
#include "backends/cpu/weight_panels.h"

namespace skiff::cpu {

std::optional<Kernel> head_matmul_kernel(const Machine& machine, const Node& node) {
    const TensorType& weight = node.inputs[op::HeadMatMul::weight].type;
    if (weight.layout != panel_layout) return std::nullopt;
    const ProductKernels kernels = machine.routines.weight_product(weight.format);
    const int64_t heads = weight.size(0), rows = weight.size(1), width = weight.width();
    const int64_t panels = rows / machine.routines.panel_rows, blocks = kernels.input.blocks(width);
    const Panels layout(weight, machine.routines.panel_rows);
    const int64_t input_bytes = round_up(kernels.input.bytes(1, width), tensor_alignment);
    const int64_t thread_bytes =
        input_bytes + round_up(panels * blocks * kernels.unpacked_block_bytes, tensor_alignment);

    const auto multiply_head = [=](const Call& call, int64_t tokens, int64_t head, std::byte* input) {
        const InputForm& form = kernels.input;
        const PanelRange range = {head * panels, panels, layout.panel_rows, layout.panel_bytes};
        const std::byte *stored = weight_panels(call, op::HeadMatMul::weight, range), *unpacked = stored;
        auto multiply_tile = kernels.multiply_tile;
        if (kernels.unpack && tokens >= form.tile_tokens) {
            kernels.unpack(stored, panels * blocks, input + input_bytes);
            unpacked = input + input_bytes;
            multiply_tile = kernels.multiply_unpacked_tile;
        }
        for (int64_t token = 0, count = 0; token < tokens; token += count) {
            const bool tiled = tokens - token >= form.tile_tokens;
            count = tiled ? form.tile_tokens : 1;
            for (int64_t i = 0; i < count; i++)
                form.prepare(call.input(op::HeadMatMul::x) + ((token + i) * heads + head) * width, width,
                             input + form.offset(i, width));
            (tiled ? multiply_tile
                   : kernels.multiply_token)({tiled ? unpacked : stored, panels, blocks, input,
                                              call.output() + (token * heads + head) * rows, heads * rows});
        }
    };
    const auto run = [=](const Call& call) {
        const int64_t tokens = call.size(call.output_type().shape[0]);
        call.pool().for_each(heads, [&](int64_t head, int thread) {
            multiply_head(call, tokens, head, call.scratch() + thread * thread_bytes);
        });
    };
    return make_kernel("head_matmul", run, machine.threads * thread_bytes);
}

}  // namespace skiff::cpu
