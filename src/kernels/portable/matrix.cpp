#include "kernels/portable/matrix.h"

#include <numeric>

#include "formats/blocks.h"

namespace skiff::portable {
namespace {

// The reader that formats/blocks.h asks for. A block starts `phase` bytes into a word, an even number unless
// its size is odd.
struct TracedBlock {
    using U32 = kl::U32;
    using I32 = kl::I32;
    using F32 = kl::F32;

    Input<U32> words;
    Index first_word;
    U32 phase;
    bool odd_size;

    U32 u8(U32 at) const { return from(at) & 255; }
    I32 i8(U32 at) const { return I32(from(at) << 24) >> 24; }
    F32 f16(U32 at) const { return unpack_f16(from(at)); }
    // Where the offset is known to be aligned, the device's compiler drops the second load.
    U32 u32(U32 at) const {
        const U32 low = from(at), within = (at + phase) % 4;
        return choose(within == 0, low,
                      low | (odd_size ? word_with(at + 3) << (4 - within) % 4 * 8 : word_with(at + 2) << 16));
    }
    static U32 select(Bool condition, U32 a, U32 b) { return choose(condition, a, b); }
    static I32 as_signed(U32 value) { return I32(value); }
    static F32 from_bits(U32 bits) { return float_from_bits(bits); }

private:
    U32 word_with(U32 at) const { return words[first_word + (at + phase) / 4]; }
    U32 from(U32 at) const { return word_with(at) >> (at + phase) % 4 * 8; }
};

// code - zero, exactly. Floats from 2^23 are spaced by one, and this is faster than a conversion.
F32 centered(U32 code, int zero) { return float_from_bits(code | 0x4b000000) - ((1 << 23) + zero); }

// The table's entries for four codes at once. Each bit of the codes halves the candidates.
U32 look_up(const std::array<uint8_t, 16>& table, U32 codes) {
    std::vector<U32> candidates;
    candidates.reserve(table.size());
    for (const uint8_t entry : table) candidates.emplace_back(entry * 0x01010101u);
    for (int bit = 3; bit >= 0; bit--) {
        const U32 is_set = (codes >> bit & 0x01010101) * 255;
        for (int i = 0; i < 1 << bit; i++)
            candidates[i] = candidates[i] ^ ((candidates[i] ^ candidates[i + (1 << bit)]) & is_set);
    }
    return candidates[0];
}

template <class Accessor>
Run load_quantized(const Input<U32>& words, int64_t width, Index row, U32 column) {
    constexpr BlockTraits traits = Accessor::traits;
    static_assert(traits.group_elements % run_length == 0);
    const Index index = row * (width / traits.block_elements) + column / traits.block_elements;
    constexpr int alignment = std::gcd(traits.block_bytes, 4), per_word = 4 / alignment;
    const Index start = index * (traits.block_bytes / alignment);
    const TracedBlock block = {words, start / per_word, U32(start) % per_word * alignment, alignment == 1};
    const U32 run = column / run_length % (traits.block_elements / run_length);
    const U32 group = run / (traits.group_elements / run_length);

    F32 scale = Accessor::block_scale(block), offset = 0;
    if constexpr (traits.group_scale_bits > 0) scale = scale * F32(Accessor::group_scale(block, group));
    if constexpr (traits.has_minimum) offset = -Accessor::block_minimum(block);
    if constexpr (traits.group_minimum_bits > 0) offset = offset * F32(Accessor::group_minimum(block, group));
    Run values;
    for (int quad = 0; quad < run_length / 4; quad++) {
        U32 codes = Accessor::codes(block, run * (run_length / 4) + quad);
        if constexpr (traits.has_table()) codes = look_up(traits.table, codes);
        for (int i = 0; i < 4; i++) {
            const F32 code = centered(codes >> 8 * i & 255, traits.code_zero);
            values.push_back(traits.has_minimum ? fma(scale, code, offset) : scale * code);
        }
    }
    return values;
}

// The value in a word's lowest bits.
F32 widen(Format format, U32 bits) {
    return format == Format::f16 ? unpack_f16(bits) : float_from_bits(format == Format::bf16 ? bits << 16 : bits);
}

}  // namespace

Run Matrix::load(Index row, U32 column) const {
    if (!is_quantized(format_)) return load_floats(row, column);
    Run values;
    blocks::All::visit(
        format_, [&]<class Accessor>(Accessor) { values = load_quantized<Accessor>(words_, width_, row, column); });
    return values;
}

Halves to_halves(const Run& run) {
    Halves words;
    for (int i = 0; i < run_length; i += 2) words.push_back(pack_f16(run[i], run[i + 1]));
    return words;
}

Halves Matrix::load_halves(Index row, U32 column) const {
    if (format_ != Format::f16 || width_ % run_length != 0) return to_halves(load(row, column));
    Halves words;
    for (int i = 0; i < run_length / 2; i += 4)
        for (const U32 word : words_.load4(row * (width_ / 2) + (column / 2 + i))) words.push_back(word);
    return words;
}

Run Matrix::load_floats(Index row, U32 column) const {
    const int per_word = format_ == Format::f32 ? 1 : 2;
    const bool wide = width_ % (4 * per_word) == 0;
    const int per_load = wide ? 4 * per_word : 1;
    const Index start = row * width_;
    Run values;
    for (int first = 0; first < run_length; first += per_load) {
        // Only a row's last run can be cut short. There the loads repeat, and their values are dropped.
        const bool may_pass_end = width_ % run_length != 0 && first >= width_ % run_length;
        const U32 wanted = column + first;
        const Index element = start + (may_pass_end ? min(wanted, width_ - per_load) : wanted);
        const auto add = [&](U32 bits) {
            values.push_back(may_pass_end ? choose(wanted < width_, widen(format_, bits), 0) : widen(format_, bits));
        };
        if (wide) {
            for (const U32 word : words_.load4(element / per_word))
                for (int i = 0; i < per_word; i++) add(word >> 16 * i);
        } else {
            add(per_word == 1 ? words_[element] : words_[element / 2] >> U32(element) % 2 * 16);
        }
    }
    return values;
}

Run Matrix::load_or_zeros(Bool wanted, Index row, U32 column) const {
    const Array<F32> kept(run_length, 0);
    when(wanted && column < width_, [&] {
        const Run loaded = load(row, column);
        for (int i = 0; i < run_length; i++) kept[i] = loaded[i];
    });
    Run values;
    for (int i = 0; i < run_length; i++) values.push_back(kept[i]);
    return values;
}

}  // namespace skiff::portable
