#include "kernels/portable/matrix.h"

#include <numeric>

#include "formats/blocks.h"

namespace skiff::portable {
namespace {

std::optional<uint64_t> constant_of(U32 value) { return Recording::current().program().registers[value.id()].constant; }

// The reader that formats/blocks/accessor.h asks for. A block starts `phase` bytes into the words, an even number
// unless its size is odd.
struct TracedBlock {
    using U32 = kl::U32;
    using I32 = kl::I32;
    using F32 = kl::F32;
    using Place = U32;

    std::function<U32(U32)> word;
    U32 phase;
    bool odd_size;

    U32 u8(U32 at) const { return from(at) & 255; }
    U32 u16(U32 at) const { return from(at) & 0xffff; }
    I32 i8(U32 at) const { return I32(from(at) << 24) >> 24; }
    F32 f16(U32 at) const { return unpack_f16(from(at)); }
    // Where the offset is known to be aligned, the device's compiler drops the second load.
    U32 u32(U32 at) const {
        const U32 low = from(at), within = (at + phase) % 4;
        if (constant_of(within) == 0) return low;
        if (constant_of(within)) return low | word_with(at + 3) << (4 - within) * 8;
        return choose(within == 0, low,
                      low | (odd_size ? word_with(at + 3) << (4 - within) % 4 * 8 : word_with(at + 2) << 16));
    }
    static U32 entry(std::span<const uint32_t> words, U32 index) { return table_entry(words, index); }
    static U32 select(Bool condition, U32 a, U32 b) { return choose(condition, a, b); }
    static I32 as_signed(U32 value) { return I32(value); }
    static F32 from_bits(U32 bits) { return float_from_bits(bits); }
    static F32 from_f16_bits(U32 bits) { return unpack_f16(bits); }

private:
    U32 word_with(U32 at) const { return word((at + phase) / 4); }
    U32 from(U32 at) const { return word_with(at) >> (at + phase) % 4 * 8; }
};

// code - zero, exactly. Floats from 2^23 are spaced by one, and this is faster than a conversion.
F32 centered(U32 code, int zero) { return float_from_bits(code | 0x4b000000) - ((1 << 23) + zero); }

// The table's entries for four codes at once. Each bit of the codes halves the candidates.
U32 look_up(std::span<const uint8_t> table, U32 codes) {
    std::vector<U32> candidates;
    candidates.reserve(table.size());
    for (const uint8_t entry : table) candidates.emplace_back(entry * 0x01010101u);
    for (int bit = std::countr_zero(table.size()) - 1; bit >= 0; bit--) {
        const U32 is_set = (codes >> bit & 0x01010101) * 255;
        for (int i = 0; i < 1 << bit; i++)
            candidates[i] = candidates[i] ^ ((candidates[i] ^ candidates[i + (1 << bit)]) & is_set);
    }
    return candidates[0];
}

template <class Accessor>
CodedRun read_run(const TracedBlock& block, U32 run) {
    constexpr BlockTraits traits = Accessor::traits;
    static_assert(traits.group_elements % run_length == 0);
    const auto levels = [&](int quad) {
        const U32 codes = Accessor::codes(block, run * (run_length / 4) + quad);
        return traits.has_table() ? look_up(std::span(Accessor::traits.table).first(1 << traits.code_bits), codes)
                                  : codes;
    };
    CodedRun coded = {{levels(0), levels(1), levels(2), levels(3)},
                      traits.level_bits(),
                      traits.code_zero,
                      Accessor::block_scale(block)};
    const U32 group = run / (traits.group_elements / run_length);
    if constexpr (traits.group_scale_bits > 0) coded.scale = coded.scale * F32(Accessor::group_scale(block, group));
    if constexpr (traits.has_minimum) coded.shift = -Accessor::block_minimum(block);
    if constexpr (traits.group_minimum_bits > 0)
        coded.shift = *coded.shift * F32(Accessor::group_minimum(block, group));
    return coded;
}

// Of the blocks that follow each other from byte `phase` of the words, the run with this number.
CodedRun read_run(Format format, std::function<U32(U32)> word, U32 phase, U32 run) {
    const FormatInfo& sizes = info(format);
    const int block_runs = sizes.block_elements / run_length;
    const TracedBlock block = {std::move(word), run / block_runs * sizes.block_bytes + phase,
                               sizes.block_bytes % 2 == 1};
    std::optional<CodedRun> coded;
    blocks::All::visit(format, [&]<class Accessor>(Accessor) { coded = read_run<Accessor>(block, run % block_runs); });
    return *coded;
}

// The value in a word's lowest bits.
F32 widen(Format format, U32 bits) {
    return format == Format::f16 ? unpack_f16(bits) : float_from_bits(format == Format::bf16 ? bits << 16 : bits);
}

}  // namespace

CodedRun CodedRun::with_signed_levels() const {
    if (level_bits < 8) return *this;
    CodedRun shifted = *this;
    for (U32& word : shifted.levels) word = word ^ 0x80808080;
    shifted.zero -= 128;
    return shifted;
}

Run CodedRun::values() const {
    Run all;
    for (int i = 0; i < run_length; i++) {
        const F32 level = centered(levels[i / 4] >> i % 4 * 8 & 255, zero);
        all.push_back(shift ? fma(scale, level, *shift) : scale * level);
    }
    return all;
}

// As the second byte of the float 2^15, a level is added to it. The offset takes that away again.
Run CodedRun::rough_values(F32 factor) const {
    const F32 step = scale * factor, start = fma(step, -((1 << 15) + zero), shift ? *shift * factor : 0);
    Run all;
    for (const U32 word : levels)
        for (const U32 moved : {word << 8, word, word >> 8, word >> 16})
            all.push_back(fma(step, float_from_bits((moved & 0xff00) | 0x47000000), start));
    return all;
}

CodedRun HeldBlocks::coded(int run) const {
    return read_run(format, [&](U32 index) { return words.at(constant_of(index).value()); }, phase, run);
}

Matrix::Matrix(Launch& launch, const Job& job, int slot)
    : words_(launch.input<U32>(slot)), format_(job.input(slot).format), width_(job.input(slot).width()) {
    if (job.input(slot).layout == strips_layout) strips_.emplace(job.input(slot));
}

Run Matrix::load(Index row, U32 column) const {
    return is_quantized(format_) ? load_coded(row, column).values() : load_floats(row, column);
}

Run Matrix::load_spread(Index row, U32 column, int stride) const {
    Run values;
    for (int quad = 0; quad < run_length / 4; quad++)
        for (const U32 word : words_.load4(row * width_ + (column + quad * stride)))
            values.push_back(float_from_bits(word));
    return values;
}

CodedRun Matrix::load_coded(Index row, U32 column) const {
    if (strips_) {
        const Index first = chunk_position(U32(row), column / Strips::chunk_columns);
        const auto word = [&](U32 index) { return words_[first + (index / 4 * Strips::piece_stride + index % 4)]; };
        return read_run(format_, word, 0, column % Strips::chunk_columns / run_length);
    }
    const FormatInfo& sizes = info(format_);
    const int alignment = std::gcd(sizes.block_bytes, 4), per_word = 4 / alignment;
    const Index start =
        (row * (width_ / sizes.block_elements) + column / sizes.block_elements) * (sizes.block_bytes / alignment);
    const Index first = start / per_word;
    return read_run(
        format_, [&](U32 index) { return words_[first + index]; }, U32(start) % per_word * alignment,
        column % sizes.block_elements / run_length);
}

HeldBlocks Matrix::fetch_block(Index row, U32 block) const {
    HeldBlocks held = {format_};
    if (format_ == Format::f16) {
        for (int column = 0; column < block_columns; column += 8)
            for (const U32 word :
                 words_.load4(row * (width_ / 2) + min(block * block_columns + column, width_ - 8) / 2))
                held.words.push_back(word);
        return held;
    }
    const FormatInfo& sizes = info(format_);
    SKIFF_ASSERT(sizes.block_elements == block_columns && sizes.block_bytes % 2 == 0);
    const int64_t row_blocks = width_ / block_columns;
    const Index start = (row * row_blocks + min(block, row_blocks - 1)) * (sizes.block_bytes / 2), first = start / 2;
    if (sizes.block_bytes % 4 == 0) {
        for (int i = 0; i < sizes.block_bytes / 4; i++) held.words.push_back(words_[first + i]);
        return held;
    }
    // A scale and then whole words of codes. Every other block is moved by half a word, so that all have those aligned.
    const Bool is_in_place = U32(start) % 2 == 1;
    U32 before = 0;
    for (int i = 0; i <= sizes.block_bytes / 4; i++) {
        const U32 word = words_[first + i];
        held.words.push_back(choose(is_in_place, word, word << 16 | std::exchange(before, word) >> 16));
    }
    held.phase = 2;
    return held;
}

Index Matrix::chunk_position(U32 row, U32 chunk) const {
    return Index(row / Strips::rows) * strips_->strip_words() + Index(chunk) * strips_->chunk_words() +
           row % Strips::rows * 4;
}

HeldBlocks Matrix::fetch_chunk(U32 row, U32 chunk) const {
    HeldBlocks held = {format_};
    const Index first = chunk_position(row, chunk);
    for (int64_t piece = 0; piece < strips_->pieces; piece++)
        for (const U32 word : words_.load4(first + piece * Strips::piece_stride)) held.words.push_back(word);
    return held;
}

F32 Matrix::magnitude_bound(U32 row) const {
    const Index strip = Index(row / Strips::rows) * strips_->strip_words();
    return float_from_bits(words_[strip + strips_->tail_position() + row % Strips::rows]);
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
