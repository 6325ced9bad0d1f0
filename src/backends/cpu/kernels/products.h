// Products of panels and activations.
//
// A kernel adds one block's share to the totals of TOKENS tokens: one token in generation, where memory sets the
// pace, and for prompts as many as the registers hold. A block that meets several blocks of input is added in parts.
#pragma once

#include "backends/cpu/kernels/byte_panels.h"
#include "backends/cpu/kernels/word_panels.h"

// Over a tile's tokens and its panel's vectors.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names to declare
#define SKIFF_FOR_TILE(token, vector) \
    SKIFF_UNROLL                      \
    for (int token = 0; token < TOKENS; token++) SKIFF_UNROLL for (int vector = 0; vector < panel_vectors; vector++)
// NOLINTEND(bugprone-macro-parentheses)

namespace skiff::cpu {
namespace {

template <Format FORMAT>
struct FloatKernel {
    using Input = FloatInput;
    static constexpr int element_bytes = FORMAT == Format::f32 ? 4 : 2;
    static constexpr int block_bytes = Input::elements * panel_rows * element_bytes;
    static constexpr int parts = 1;

    template <int TOKENS>
    SKIFF_INLINE static void add(const std::byte* bytes, int /*part*/, int64_t lookahead, const Input* x,
                                 F32 (&totals)[TOKENS][panel_vectors]) {
        prefetch_ahead<block_bytes>(bytes, lookahead);
        SKIFF_UNROLL
        for (int column = 0; column < Input::elements; column++) {
            F32 weights[panel_vectors];
            for (int v = 0; v < panel_vectors; v++)
                weights[v] = load_floats<FORMAT>(bytes + (column * panel_rows + v * lanes) * element_bytes);
            SKIFF_FOR_TILE(t, v) totals[t][v] = multiply_add(weights[v], splat(x[t].values[column]), totals[t][v]);
        }
    }
};

// Adds a group's codes, times the tokens' bytes for it and times `multipliers`. The bytes lie in `Input`s. Each dot is
// emptied as soon as it is full, which frees its register.
template <class Input, class Block, class Dot, int TOKENS>
SKIFF_INLINE void add_quads(const Block& block, LoopPlace group, const void* bytes,
                            const U32 (&multipliers)[panel_vectors], Dot (&dots)[TOKENS][panel_vectors],
                            U32 (&sums)[TOKENS][panel_vectors]) {
    constexpr int quads = Block::traits.group_elements / 4, run = std::min(quads, Dot::max_quads);
    SKIFF_UNROLL
    for (int quad = 0; quad < quads; quad++) {
        U32 codes[panel_vectors];
        SKIFF_UNROLL
        for (int v = 0; v < panel_vectors; v++) codes[v] = block.codes(group, quad, v);
        const std::byte* own = static_cast<const std::byte*>(bytes) + 4 * quad;
        SKIFF_FOR_TILE(t, v) {
            dots[t][v].add(codes[v], splat_word(own + t * sizeof(Input)));
            if ((quad + 1) % run != 0) continue;
            sums[t][v] += dots[t][v].times(multipliers[v]);
            if constexpr (run < quads) sums[t][v] = pin(sums[t][v]);
            dots[t][v] = {};
        }
    }
}

// A sum of 32 bits can start at minus the zero code times the sum of its activations, which saves correcting it later.
constexpr bool can_start_centred(const BlockTraits& traits) {
    return has_byte_dot && std::has_single_bit(static_cast<unsigned>(traits.code_zero));
}

template <unsigned CODE_ZERO>
SKIFF_INLINE U32 centring(const int32_t* for_bytes) {
    return as<U32>(as<I32>(splat_word(for_bytes)) >> std::countr_zero(byte_zero / CODE_ZERO));
}

// For short blocks, whose parts are their groups.
template <class Block, int DIGITS>
struct ShortKernel {
    static constexpr BlockTraits traits = Block::traits;
    using Input = ShortInput<DIGITS, traits.group_elements>;
    using Dot = ByteDot<traits.level_bits()>;
    static constexpr int block_bytes = Block::size, parts = traits.groups();
    static constexpr bool starts_centred = can_start_centred(traits);
    static_assert(traits.group_minimum_bits == 0);

    template <int TOKENS>
    SKIFF_INLINE static void add(const std::byte* bytes, int part, int64_t lookahead, const Input* x,
                                 F32 (&totals)[TOKENS][panel_vectors]) {
        if constexpr (!Block::is_unpacked)
            prefetch_ahead<block_bytes / parts>(bytes + part * (block_bytes / parts), lookahead);
        const Block block(bytes);
        const U32 one = Dot::multiplier(U32{} + 1, 0);
        U32 sums[TOKENS][panel_vectors] = {};
        SKIFF_UNROLL
        for (int digit = 0; digit < DIGITS; digit++) {
            SKIFF_FOR_TILE(t, v) sums[t][v] <<= Input::digit_bits;
            Dot dots[TOKENS][panel_vectors] = {};
            if constexpr (starts_centred)
                if (digit == DIGITS - 1)
                    SKIFF_FOR_TILE(t, v) dots[t][v].sum = centring<traits.code_zero>(&x[t].centring);
            add_quads<Input>(block, part, x->codes[digit], {one, one}, dots, sums);
        }
        SKIFF_FOR_TILE(t, v) {
            const U32 input_sum = splat_word(&x[t].sum);
            const U32 centred = starts_centred ? sums[t][v] : sums[t][v] - input_sum * (traits.code_zero - Dot::zero);
            F32 value = to_float(centred) * short_group_scale(block, part, v);
            if constexpr (traits.has_minimum) value = multiply_add(-block.minimum(v), to_float(input_sum), value);
            totals[t][v] = multiply_add(value, splat(x[t].scale), totals[t][v]);
        }
    }
};

// For formats whose groups have integer scales, and either integer minimums or a code that stands for zero.
template <class Block>
struct LongKernel {
    static constexpr BlockTraits traits = Block::traits;
    using Input = LongInput;
    using Dot = ByteDot<traits.level_bits()>;
    static constexpr int block_bytes = Block::size, parts = 1, groups = traits.groups();
    static_assert(traits.block_elements == Input::elements && traits.has_minimum == (traits.code_zero == 0));
    static_assert(!traits.has_minimum || Dot::zero == 0);
    static_assert(traits.group_minimum_bits == (traits.has_minimum ? traits.group_scale_bits : 0));

    template <int TOKENS>
    SKIFF_INLINE static void add(const std::byte* bytes, int /*part*/, int64_t lookahead, const Input* x,
                                 F32 (&totals)[TOKENS][panel_vectors]) {
        const Block block(bytes);
        U32 scales[groups / 2][panel_vectors];
        SKIFF_UNROLL
        for (int pair = 0; pair < groups / 2; pair++)
            for (int v = 0; v < panel_vectors; v++) scales[pair][v] = block.group_scales(pair, v);

        constexpr uint32_t step = TOKENS == 1 ? turn_elements / traits.group_elements : 1;
        U32 sums[TOKENS][panel_vectors] = {};
        SKIFF_KEEP_ROLLED
        for (size_t turn = 0; turn < groups / step; turn++) {
            SKIFF_UNROLL
            for (uint32_t i = 0; i < step; i++) {
                constexpr int share = block_bytes / groups;
                if constexpr (!Block::is_unpacked) prefetch_ahead<share>(bytes + (turn * step + i) * share, lookahead);
                add_group(block, {i, step, turn}, scales, x, sums);
            }
        }

        SKIFF_FOR_TILE(t, v) {
            // What each group subtracts from its codes meets only the sum of the group's activations.
            U32 offset = {};
            SKIFF_UNROLL
            for (int pair = 0; pair < (starts_centred ? 0 : groups / 2); pair++) {
                const U32 input_sums = splat_word(x[t].template sums<traits.group_elements>() + 2 * pair);
                if constexpr (traits.has_minimum)
                    offset += multiply_pairs(block.group_minimums(pair, v), input_sums);
                else
                    offset += multiply_pairs(scales[pair][v], input_sums);
            }
            F32 value = to_float(sums[t][v] - offset * (traits.code_zero - Dot::zero)) * block.scale(v);
            if constexpr (traits.has_minimum) value = multiply_add(-block.minimum(v), to_float(offset), value);
            totals[t][v] = multiply_add(value, splat(x[t].scale), totals[t][v]);
        }
    }

private:
    static constexpr bool starts_centred = can_start_centred(traits) && traits.group_elements == 16;

    template <int TOKENS>
    SKIFF_INLINE static void add_group(const Block& block, LoopPlace group,
                                       const U32 (&pairs)[groups / 2][panel_vectors], const Input* x,
                                       U32 (&sums)[TOKENS][panel_vectors]) {
        U32 scales[panel_vectors];
        for (int v = 0; v < panel_vectors; v++)
            scales[v] = Dot::multiplier(pairs[(group / 2).value()][v], static_cast<int>((group % 2).value()));
        Dot dots[TOKENS][panel_vectors] = {};
        if constexpr (starts_centred)
            SKIFF_FOR_TILE(t, v) dots[t][v].sum = centring<traits.code_zero>(x[t].centrings + group.value());
        add_quads<Input>(block, group, x->codes + group.value() * traits.group_elements, scales, dots, sums);
    }
};

// One tile of tokens.
template <class Kernel, int TOKENS>
[[gnu::flatten]] void multiply(const Product& product) {
    const std::byte* block = product.panels;
    for (int64_t panel = 0; panel < product.panel_count; panel++) {
        const auto* x = reinterpret_cast<const typename Kernel::Input*>(product.input);
        F32 totals[TOKENS][panel_vectors] = {};
        for (int64_t left = product.blocks; left > 0; left -= Kernel::parts, block += Kernel::block_bytes) {
            SKIFF_KEEP_ROLLED
            for (int part = 0; part < Kernel::parts; part++, x += TOKENS)
                Kernel::add(block, part, product.lookahead, x, totals);
        }
        float* y = product.output + panel * panel_rows;
        const int64_t stride = product.output_stride;
        SKIFF_FOR_TILE(t, v) store(y + t * stride + v * lanes, totals[t][v]);
    }
}

// The first token of a tile. The panels are dealt out to several streams, which take turns at a block each.
template <class Kernel, int TILE>
[[gnu::flatten]] void multiply_token(const Product& product) {
    const int64_t share = ceil_div(product.panel_count, product.streams);
    const int64_t panel_bytes = product.blocks / Kernel::parts * Kernel::block_bytes;
    for (int64_t first = 0; first < share; first++) {
        const int64_t streams = ceil_div(product.panel_count - first, share);
        const std::byte* block = product.panels + first * panel_bytes;
        const auto* x = reinterpret_cast<const typename Kernel::Input*>(product.input);
        F32 totals[max_token_streams][1][panel_vectors] = {};
        for (int64_t left = product.blocks; left > 0; left -= Kernel::parts) {
            SKIFF_KEEP_ROLLED
            for (int64_t stream = 0; stream < streams; stream++) {
                SKIFF_KEEP_ROLLED
                for (int part = 0; part < Kernel::parts; part++)
                    Kernel::add(block + stream * share * panel_bytes, part, product.lookahead, x + part * TILE,
                                totals[stream]);
            }
            block += Kernel::block_bytes;
            x += Kernel::parts * TILE;
        }
        for (int64_t stream = 0; stream < streams; stream++)
            for (int v = 0; v < panel_vectors; v++)
                store(product.output + (first + stream * share) * panel_rows + v * lanes, totals[stream][0][v]);
    }
}

template <int TILE, class Kernel>
constexpr ProductKernels product_kernels = {input_form<typename Kernel::Input, TILE>, multiply_token<Kernel, TILE>,
                                            multiply<Kernel, TILE>};

// Floats need one register for each sum; integers need two, and more temporaries.
constexpr int float_tile = vector_registers == 32 ? 12 : 6;
constexpr int integer_tile = vector_registers == 32 ? 6 : 4;

template <class Block>
using WeightKernel = std::conditional_t<is_long(Block::traits), LongKernel<Block>, ShortKernel<Block, 1>>;

// Wide codes cost little to take apart in registers, so these formats get kernels of their own for tiles.
template <Packing PACKING>
ProductKernels own_kernels() {
    ProductKernels kernels = product_kernels<integer_tile, WeightKernel<PanelBlock<PACKING>>>;
    // Without byte products in hardware, unpacking is too small a part of the work to matter.
    if constexpr (PACKING.stored_bits < 8 && vector_bytes > 16) {
        using Unpacked = PanelBlock<PACKING.unpacked()>;
        kernels.unpack = unpack<PACKING>;
        kernels.multiply_unpacked_tile = multiply<WeightKernel<Unpacked>, integer_tile>;
        kernels.unpacked_block_bytes = Unpacked::size;
    }
    return kernels;
}

template <class Block>
ProductKernels shared_kernels() {
    using Bytes = ByteBlock<byte_traits(Block::traits)>;
    return {.input = input_form<typename WeightKernel<Block>::Input, integer_tile>,
            .multiply_token = multiply_token<WeightKernel<Block>, integer_tile>,
            .unpack = unpack_to_bytes<Block>,
            .multiply_unpacked_tile = multiply<WeightKernel<Bytes>, integer_tile>,
            .unpacked_block_bytes = Bytes::size};
}

// For an instruction set with tiles of its own: see signed_panels.h.
#ifdef SKIFF_SIGNED_TILES
template <class Block>
ProductKernels signed_kernels() {
    constexpr SignedShape shape = signed_shape(Block::traits);
    using Signed = SignedBlock<Tiles, shape>;
    ProductKernels kernels = {.input = input_form<typename Signed::Input, Tiles<shape>::tokens>,
                              .unpack = Signed::template unpack<Block>,
                              .unpacked_block_bytes = Signed::size};
    if constexpr (requires { Tiles<shape>::complete(kernels); }) {
        Tiles<shape>::complete(kernels);
    } else {
        kernels.multiply_token = multiply_token<WeightKernel<Block>, Tiles<shape>::tokens>;
        kernels.multiply_unpacked_tile = Signed::multiply;
    }
    return kernels;
}
#endif

inline ProductKernels quantized_product(Format format) {
    ProductKernels found = {};
    blocks::All::visit(format, [&]<class Accessor>(Accessor) {
        constexpr Packing packing = {Accessor::traits};
#ifdef SKIFF_SIGNED_TILES
        found =
            signed_kernels<std::conditional_t<fits_planes(packing.traits), PanelBlock<packing>, WordBlock<Accessor>>>();
#else
        if constexpr (!fits_planes(packing.traits))
            found = shared_kernels<WordBlock<Accessor>>();
        else if constexpr (packing.stored_bits < 4)
            found = shared_kernels<PanelBlock<packing>>();
        else
            found = own_kernels<packing>();
#endif
    });
    return found;
}

inline ProductKernels weight_product(Format format) {
    if (format == Format::f32) return product_kernels<float_tile, FloatKernel<Format::f32>>;
    if (format == Format::f16) return product_kernels<float_tile, FloatKernel<Format::f16>>;
    if (format == Format::bf16) return product_kernels<float_tile, FloatKernel<Format::bf16>>;
    return quantized_product(format);
}

}  // namespace
}  // namespace skiff::cpu
