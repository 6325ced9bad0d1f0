// Reading panels that keep a file's words. The format's own accessor runs on vectors, with a row in each lane.
#pragma once

#include "backends/cpu/kernels/panels.h"

namespace skiff::cpu {
namespace {

// The reader that formats/blocks/accessor.h asks for.
template <class Accessor>
struct VectorBlock {
    using U32 = cpu::U32;
    using I32 = cpu::I32;
    using F32 = cpu::F32;
    using Place = uint32_t;
    static constexpr WordPacking packing{Accessor::traits};

    const std::byte* bytes;
    int vector;
    U32* last_entry = nullptr;
    bool repeats_entry = false;

    SKIFF_INLINE U32 u8(Place at) const { return from(at) & 0xff; }
    SKIFF_INLINE U32 u16(Place at) const { return from(at) & 0xffff; }
    SKIFF_INLINE U32 u32(Place at) const {
        const size_t word = (at - packing.file_words_at) / 4;
        return load<U32>(bytes + (packing.words_at + 4 * word) * panel_rows + vector * vector_bytes);
    }
    SKIFF_INLINE F32 f16(Place at) const {
        const bool is_apart = packing.words_at > 0 && at == Accessor::traits.scale_at;
        return is_apart ? load_f16(bytes + 2 * lanes * vector) : widen_f16(from(at));
    }
    // Gathers set the pace, and the compiler does not see that two are the same.
    SKIFF_INLINE U32 entry(std::span<const uint32_t> words, U32 index) const {
        if (!repeats_entry) *last_entry = gather(words.data(), index);
        return *last_entry;
    }
    template <class Condition, class A, class B>
    SKIFF_INLINE static auto select(Condition condition, A a, B b) {
        return condition ? a : b;
    }
    SKIFF_INLINE static I32 as_signed(U32 value) { return as<I32>(value); }
    SKIFF_INLINE static F32 from_bits(uint32_t bits) { return as<F32>(bits + U32{}); }
    SKIFF_INLINE static F32 from_f16_bits(U32 bits) { return widen_f16(bits); }

private:
    SKIFF_INLINE U32 from(Place at) const { return u32(at) >> (at - packing.file_words_at) % 4 * 8; }
};

// As PanelBlock.
template <class Accessor>
struct WordBlock {
    static constexpr BlockTraits traits = Accessor::traits;
    static constexpr int size = traits.block_bytes * panel_rows;
    static constexpr bool is_unpacked = false;
    static_assert(traits.block_bytes % 2 == 0 && !traits.has_minimum);
    const std::byte* bytes;
    mutable U32 last_entries[panel_vectors] = {};

    SKIFF_INLINE F32 scale(int vector) const { return Accessor::block_scale(Reader{bytes, vector}); }

    // A group's quads must be read in order.
    SKIFF_INLINE U32 codes(int64_t group, int index, int vector) const {
        constexpr bool has_octets = requires { Accessor::has_octets; };
        const Reader reader = {bytes, vector, &last_entries[vector], has_octets && index % 2 == 1};
        const U32 stored = Accessor::codes(reader, group * (traits.group_elements / 4) + index);
        if constexpr (traits.has_table()) return look_up(table.data(), stored);
        return stored;
    }

    SKIFF_INLINE U32 group_scale(int group, int vector) const {
        if constexpr (traits.group_scale_bits == 0)
            return U32{} + 1;
        else
            return as<U32>(Accessor::group_scale(Reader{bytes, vector}, group));
    }
    SKIFF_INLINE U32 group_scales(int pair, int vector) const {
        return (group_scale(2 * pair, vector) & 0xffff) | group_scale(2 * pair + 1, vector) << 16;
    }

private:
    using Reader = VectorBlock<Accessor>;
    static constexpr auto table = traits.table;
};

}  // namespace
}  // namespace skiff::cpu
