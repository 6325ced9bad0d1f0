// The inner step of dense and expert products: a few panels of one weight meet a run of prepared tokens.
#pragma once

#include <algorithm>

#include "backends/cpu/call.h"
#include "backends/cpu/tuned.h"

namespace skiff::cpu {

// An item is one thread's turn of work. For several tokens it has as many panels as stay in the second cache, unpacked.
// For one token it is long, because each pause in the stream from memory costs several round trips.
constexpr int64_t max_item_rows = 128, max_products = max_product_tokens * max_item_rows;
constexpr int64_t streamed_item_bytes = 4 << 20;
// For fewer, unpacking in registers is cheaper, since it overlaps with waiting for memory.
constexpr int64_t min_unpack_tokens = 64;
// For fewer, unpacking for a matrix unit costs more than the unit saves.
constexpr int64_t min_batch_tokens = 32;

inline bool unpacks(const ProductKernels& kernels, int64_t tokens) {
    return kernels.unpack && tokens >= (kernels.multiply_tile ? min_unpack_tokens : kernels.input.min_tiled_tokens);
}

// The most panels in an item.
struct ItemLengths {
    int64_t streamed = 1, reused = 1;

    ItemLengths() = default;
    // The narrowest formats grow fivefold when they are unpacked, and then get fewer panels.
    ItemLengths(const ProductKernels& kernels, int64_t panel_rows, int64_t panel_bytes, int64_t unpacked_panel_bytes)
        : streamed(std::clamp<int64_t>(streamed_item_bytes / panel_bytes, 1, max_products / panel_rows)),
          reused(std::clamp<int64_t>(kernels.reused_bytes / std::max(panel_bytes, unpacked_panel_bytes / 2), 1,
                                     max_item_rows / panel_rows)) {
        // Where even one token is tiled, its panels must fit the room for unpacking.
        if (!kernels.multiply_token) streamed = reused;
    }

    int64_t for_tokens(int64_t tokens) const { return tokens == 1 ? streamed : reused; }
};

// How many of the remaining tokens the next product takes.
inline int64_t next_tokens(const InputForm& form, int64_t remaining) {
    return remaining < form.min_tiled_tokens ? 1 : std::min<int64_t>(form.tiles_at_once * form.tile_tokens, remaining);
}

// Brings rows of floats into the form that a product takes, through the norm if there is one.
struct TilePreparer {
    const Routines& routines;
    const InputForm& form;
    int64_t width;
    const std::optional<op::Norm>& norm;
    const float *norm_weight, *norm_bias;

    // `room` holds a row of floats.
    template <class RowAt>
    void prepare(int64_t count, const RowAt& row_at, std::byte* tile, std::byte* room) const {
        if (count >= form.min_tiled_tokens && count < form.tile_tokens)
            std::fill_n(tile, form.bytes(count, width), std::byte{});
        auto* normalized = reinterpret_cast<float*>(room);
        for (int64_t i = 0; i < count; i++) {
            if (norm) routines.normalize(*norm, row_at(i), norm_weight, norm_bias, width, normalized);
            form.prepare(norm ? normalized : row_at(i), width, tile + form.offset(i, width));
        }
    }
};

class PanelProduct {
public:
    PanelProduct() = default;
    // If the panels will meet enough tokens, they are unpacked to `spare`, which moves past them.
    PanelProduct(const ProductKernels& kernels, const std::byte* panels, int64_t panel_count, int64_t blocks,
                 int64_t tokens, std::byte*& spare)
        : kernels_(&kernels), stored_(panels), panel_count_(panel_count), blocks_(blocks) {
        if (!unpacks(kernels, tokens)) return;
        kernels.unpack(panels, panel_count * blocks, spare);
        unpacked_ = spare;
        spare += panel_count * blocks * kernels.unpacked_block_bytes;
    }

    // `count` comes from next_tokens(). The output has max_products floats, with max_item_rows for each token.
    void multiply(const std::byte* input, int64_t count, float* output) const {
        const bool tiled = count >= kernels_->input.min_tiled_tokens, unpacked = tiled && unpacked_;
        const auto kernel = unpacked ? kernels_->multiply_unpacked_tile
                            : tiled  ? kernels_->multiply_tile
                                     : kernels_->multiply_token;
        kernel({unpacked ? unpacked_ : stored_, panel_count_, blocks_, input, output, max_item_rows,
                tiled ? streaming.lookahead : streaming.token_lookahead, ceil_div(count, kernels_->input.tile_tokens),
                streaming.token_streams});
    }

private:
    const ProductKernels* kernels_ = nullptr;
    const std::byte *stored_ = nullptr, *unpacked_ = nullptr;
    int64_t panel_count_ = 0, blocks_ = 0;
};

// Each launch takes the matrix unit if there is one, and if its panels meet enough tokens on average.
template <class Work>
std::optional<Kernel> product_kernel(std::string name, const Machine& machine, const Node& node, const Bounds& bounds) {
    const Routines& routines = machine.routines;
    const Work few(routines, routines.weight_product, node, bounds);
    if (!few.weights_take_one_form()) return std::nullopt;
    const int64_t scratch_bytes = few.scratch_bytes(machine.threads);
    if (!routines.batch_product || few.tokens_per_panel(node.outputs[0].type.shape[0].bound(bounds)) < min_batch_tokens)
        return make_kernel(std::move(name), few, scratch_bytes);

    const Work many(routines, routines.batch_product, node, bounds);
    const auto run = [few, many](const Call& call) {
        (few.tokens_per_panel(call.size(call.output_type().shape[0])) < min_batch_tokens ? few : many)(call);
    };
    return make_kernel(std::move(name), run, std::max(scratch_bytes, many.scratch_bytes(machine.threads)));
}

}  // namespace skiff::cpu
