// Reading panels that keep a file's words. The format's own accessor runs on vectors, with a row in each lane.
#pragma once

#include "backends/cpu/kernels/loop_place.h"
#include "backends/cpu/kernels/panels.h"

namespace skiff::cpu {
namespace {

// The reader that formats/blocks/accessor.h asks for.
template <class Accessor>
struct VectorBlock {
    using U32 = cpu::U32;
    using I32 = cpu::I32;
    using F32 = cpu::F32;
    using Place = LoopPlace;
    static constexpr WordPacking packing{Accessor::traits};

    const std::byte* bytes;
    int vector;
    // Scalar loads read a codebook, so its indices go through memory: the accessor runs once to note them.
    uint32_t* indices = nullptr;
    bool notes_indices = false;

    SKIFF_INLINE U32 u8(Place at) const { return from(at) & 0xff; }
    SKIFF_INLINE U32 u16(Place at) const { return from(at) & 0xffff; }
    SKIFF_INLINE U32 u32(Place at) const {
        const size_t word = (among_words(at) / 4).value() - 1;
        return load<U32>(bytes + (packing.words_at + 4 * word) * panel_rows + vector * vector_bytes);
    }
    SKIFF_INLINE F32 f16(Place at) const {
        const bool is_apart = packing.words_at > 0 && at.value() == Accessor::traits.scale_at;
        return is_apart ? load_f16(bytes + 2 * lanes * vector) : widen_f16(from(at));
    }
    SKIFF_INLINE U32 entry(std::span<const uint32_t> words, U32 index) const {
        if (!notes_indices) return gather(words.data(), indices);
        store(indices, index);
        return index;
    }
    template <class Condition, class A, class B>
    SKIFF_INLINE static auto select(Condition condition, A a, B b) {
        if constexpr (std::is_same_v<A, Place> || std::is_same_v<B, Place>)
            return Place(condition ? Place(a).value() : Place(b).value());
        else
            return condition ? a : b;
    }
    SKIFF_INLINE static I32 as_signed(U32 value) { return as<I32>(value); }
    SKIFF_INLINE static F32 from_bits(uint32_t bits) { return as<F32>(bits + U32{}); }
    SKIFF_INLINE static F32 from_f16_bits(U32 bits) { return widen_f16(bits); }

    // Narrower vectors may have no shuffle of bytes.
    static constexpr bool has_byte_lanes = vector_bytes > 16;
    SKIFF_INLINE static U32 look_up(const uint8_t* table, U32 nibbles) { return cpu::look_up(table, nibbles); }
    SKIFF_INLINE static U32 with_parity(U32 seven_bits) {
        static constexpr uint8_t parities[] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
        return seven_bits | look_up(parities, (seven_bits ^ seven_bits >> 4) & 15);
    }
    // By the signs in the lower or the upper half of each lane's lowest byte.
    SKIFF_INLINE static U32 mirrored(U32 codes, uint32_t bits, U32 signs, Place half) {
        const U8 own = as<U8>(U32{} + (0x08040201u << 4 * half.value())), plain = as<U8>(codes);
        const U8 repeated = repeat_lowest(as<U8>(signs), std::make_integer_sequence<int, vector_bytes>());
        const auto end = static_cast<uint8_t>(1 << bits);
        return as<U32>((repeated & own) == own ? end - plain : plain);
    }

private:
    // Counted from a word before the first, which keeps it positive.
    SKIFF_INLINE static Place among_words(Place at) { return at + (4 - packing.file_words_at); }
    SKIFF_INLINE U32 from(Place at) const { return u32(at) >> among_words(at) % 4 * 8; }
    template <int... BYTE>
    SKIFF_INLINE static U8 repeat_lowest(U8 bytes, std::integer_sequence<int, BYTE...>) {
        return __builtin_shufflevector(bytes, bytes, (BYTE / 4 * 4 + 3 * is_big_endian)...);
    }
};

// As PanelBlock.
template <class Accessor>
class WordBlock {
public:
    static constexpr BlockTraits traits = Accessor::traits;
    static constexpr int size = traits.block_bytes * panel_rows;
    static constexpr bool is_unpacked = false;
    static_assert(traits.block_bytes % 2 == 0 && !traits.has_minimum);

    SKIFF_INLINE explicit WordBlock(const std::byte* bytes) : bytes_(bytes) {
        // A whole block goes ahead, or each look-up would wait for its indices to be stored.
        if constexpr (traits.has_grid) {
            constexpr uint32_t run = turn_elements / 4;
            SKIFF_KEEP_ROLLED
            for (size_t turn = 0; turn < traits.block_elements / turn_elements; turn++) {
                SKIFF_UNROLL
                for (uint32_t quad = 0; quad < run; quad += quads_per_entry)
                    for (int v = 0; v < panel_vectors; v++) read({quad, run, turn}, v, true);
            }
        }
    }

    SKIFF_INLINE F32 scale(int vector) const { return Accessor::block_scale(Reader{bytes_, vector}); }

    SKIFF_INLINE U32 codes(LoopPlace group, int index, int vector) const {
        const U32 stored = read(group * (traits.group_elements / 4) + index, vector, false);
        if constexpr (traits.has_table()) return look_up(table.data(), stored);
        return stored;
    }

    SKIFF_INLINE U32 group_scale(LoopPlace group, int vector) const {
        if constexpr (traits.group_scale_bits == 0)
            return U32{} + 1;
        else
            return as<U32>(Accessor::group_scale(Reader{bytes_, vector}, group));
    }
    SKIFF_INLINE U32 group_scales(int pair, int vector) const {
        return (group_scale(2 * pair, vector) & 0xffff) | group_scale(2 * pair + 1, vector) << 16;
    }

private:
    using Reader = VectorBlock<Accessor>;
    static constexpr auto table = traits.table;
    static constexpr int quads_per_entry = requires { Accessor::has_octets; } ? 2 : 1;

    [[gnu::flatten]] U32 read(LoopPlace quad, int vector, bool notes_indices) const {
        uint32_t* indices = indices_[traits.has_grid ? (quad / quads_per_entry).value() : 0][vector];
        return Accessor::codes(Reader{bytes_, vector, indices, notes_indices}, quad);
    }

    const std::byte* bytes_;
    alignas(vector_bytes) mutable uint32_t
        indices_[traits.has_grid ? traits.block_elements / 4 / quads_per_entry : 1][panel_vectors][lanes];
};

}  // namespace
}  // namespace skiff::cpu
