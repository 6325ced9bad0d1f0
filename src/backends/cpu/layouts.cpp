#include "backends/cpu/layouts.h"

#include <array>
#include <cstring>

#include "backends/cpu/packing.h"
#include "base/byte_order.h"
#include "formats/blocks.h"
#include "formats/cache_rounding.h"
#include "graph/ops.h"

namespace skiff::cpu {
namespace {

// One row's part of a block in a panel.
template <class Byte>
struct Lane {
    Byte* block;
    int64_t rows;
    int64_t row;

    Byte* byte(int at) const { return block + at * rows + row; }
    Byte* half(int at) const { return block + at * rows + 2 * row; }
    Byte* word(int at, int index) const { return block + (at + 4 * index) * rows + 4 * row; }
};

template <BitPlanes PLANES, class Quad>
void write_quads(Lane<std::byte> lane, int at, const Quad& quad_at) {
    std::array<uint32_t, PLANES.words()> words = {};
#pragma GCC unroll 64
    for (int quad = 0; quad < PLANES.quads; quad++) {
        const uint32_t value = quad_at(quad);
        words[PLANES.low(quad).word] |= (value & PLANES.mask(PLANES.low_bits())) << PLANES.low(quad).shift;
        words[PLANES.high(quad).word] |= (value >> PLANES.low_bits() & PLANES.mask(PLANES.high_bits()))
                                         << PLANES.high(quad).shift;
    }
    for (int word = 0; word < PLANES.words(); word++) store_little(lane.word(at, word), words[word]);
}

uint32_t read_quad(Lane<const std::byte> lane, int at, BitPlanes planes, int quad) {
    const auto part = [&](BitPlanes::Place place, int width) {
        return load_little<uint32_t>(lane.word(at, place.word)) >> place.shift & planes.mask(width);
    };
    return part(planes.low(quad), planes.low_bits()) | part(planes.high(quad), planes.high_bits()) << planes.low_bits();
}

template <class Accessor>
uint32_t factor_quad(HostBlock block, int quad) {
    constexpr Packing packing = {Accessor::traits};
    uint32_t factors = 0;
    for (int i = 0; i < 4; i++) {
        const uint32_t group = quad % packing.scale_quads() * 4 + i;
        int factor = Accessor::group_scale(block, group);
        if constexpr (packing.minimum_quads() > 0)
            if (quad >= packing.scale_quads()) factor = Accessor::group_minimum(block, group);
        factors |= (factor & 255u) << Packing::factor_shift(i);
    }
    return factors;
}

template <class Accessor>
void write_block(HostBlock block, Lane<std::byte> lane) {
    constexpr Packing packing = {Accessor::traits};
    if constexpr (packing.traits.scale_bytes() == 1)
        *lane.byte(packing.scale_at) = block.bytes[0];
    else
        store_little(lane.half(packing.scale_at), float_to_f16(Accessor::block_scale(block)));
    if constexpr (packing.traits.has_minimum)
        store_little(lane.half(packing.minimum_at), float_to_f16(Accessor::block_minimum(block)));
    if constexpr (packing.scale_quads() > 0)
        write_quads<packing.factors()>(lane, packing.factors_at(),
                                       [&](int quad) { return factor_quad<Accessor>(block, quad); });
    write_quads<packing.codes()>(lane, packing.codes_at(), [&](uint32_t quad) { return Accessor::codes(block, quad); });
}

void decode_block(const Packing& packing, Lane<const std::byte> lane, float* values) {
    const BlockTraits& traits = packing.traits;
    const auto half = [&](int at) { return f16_to_float(load_little<uint16_t>(lane.half(at))); };
    const auto factor = [&](int first_quad, int group) -> int {
        const uint32_t quad = read_quad(lane, packing.factors_at(), packing.factors(), first_quad + group / 4);
        return static_cast<int>(quad >> Packing::factor_shift(group) & 255);
    };
    const float block_scale =
        traits.scale_type == BlockTraits::f16
            ? half(packing.scale_at)
            : blocks::exponent_scale<HostBlock>(load_little<uint8_t>(lane.byte(packing.scale_at)));
    const int quads = traits.group_elements / 4;
    const int sign = traits.signed_group_scales ? 1 << (traits.group_scale_bits - 1) : 0;
    for (int group = 0; group < traits.groups(); group++) {
        float scale = block_scale, minimum = traits.has_minimum ? half(packing.minimum_at) : 0;
        if (packing.scale_quads() > 0) scale *= (factor(0, group) ^ sign) - sign;
        if (packing.minimum_quads() > 0) minimum *= factor(packing.scale_quads(), group);
        for (int quad = group * quads; quad < (group + 1) * quads; quad++) {
            const uint32_t codes = read_quad(lane, packing.codes_at(), packing.codes(), quad);
            for (int i = 0; i < 4; i++)
                values[4 * quad + i] = scale * (traits.level(codes >> 8 * i & 255) - traits.code_zero) - minimum;
        }
    }
}

// Calls move(place in the panel, offset in the file's block, bytes) for each part of a WordPacking.
template <class Byte, class Move>
void for_each_word(const BlockTraits& traits, Lane<Byte> lane, const Move& move) {
    const WordPacking packing(traits);
    if (packing.words_at > 0) move(lane.half(0), traits.scale_at, 2);
    for (int word = 0; word < packing.words; word++)
        move(lane.word(packing.words_at, word), packing.file_words_at + 4 * word, 4);
}

void decode_words(Format format, const BlockTraits& traits, Lane<const std::byte> lane, float* values) {
    std::byte plain[256];
    SKIFF_ASSERT(traits.block_bytes <= std::ssize(plain));
    for_each_word(traits, lane,
                  [&](const std::byte* place, int at, int bytes) { std::memcpy(plain + at, place, bytes); });
    decode(format, plain, std::span(values, traits.block_elements));
}

template <class Element>
void write_column(std::byte* panel, int64_t rows, int64_t row, const std::byte* plain, int64_t width) {
    const auto place = [&](int64_t column) { return panel + (column * rows + row) * sizeof(Element); };
    for (int64_t column = 0; column < width; column++)
        store_unaligned(place(column), load_unaligned<Element>(plain + column * sizeof(Element)));
    for (int64_t column = width; column % float_block_elements != 0; column++)
        store_unaligned(place(column), Element{});
}

// Calls move(offset in the head's page, offset in the file's row, bytes, bits that differ) for each part of a row.
template <class Move>
void for_each_value_part(const TensorType& cache, int64_t token, const Move& move) {
    const BlockTraits traits = *block_traits(cache.format);
    const ValuePacking packing(traits);
    const std::byte flipped{traits.code_bits == 8 ? uint8_t{128} : uint8_t{0}};
    for (int64_t at = 0; at < cache.width() / CacheBlock::size * traits.block_bytes; at += traits.block_bytes) {
        const int64_t codes_at = at + packing.header_bytes;
        for (int64_t half = at; half < codes_at; half += 2) move(half * page_tokens + 2 * token, half, 2, std::byte{});
        if (!packing.in_quads) {
            move(codes_at * page_tokens + token * packing.code_bytes, codes_at, packing.code_bytes, flipped);
            continue;
        }
        const int64_t first = codes_at * page_tokens + token % value_quads * packing.quad_bytes + token / value_quads;
        for (int j = 0; j < packing.code_bytes; j++) move(first + 4 * j, codes_at + j, 1, flipped);
    }
}

void place_cache_row(const TensorType& cache, int64_t panel_rows, std::byte* pages, int64_t row,
                     const std::byte* plain) {
    if (cache.layout == panel_layout) return Panels(cache, panel_rows).write_row(pages, row, plain);
    const int64_t token = row % page_tokens;
    std::byte* head = pages + (row - token) * stored_bytes(cache.format, cache.width());
    for_each_value_part(cache, token, [&](int64_t place, int64_t at, int bytes, std::byte flipped) {
        for (int i = 0; i < bytes; i++) head[place + i] = plain[at + i] ^ flipped;
    });
}

void read_key_row(const Panels& panels, const std::byte* page, int64_t row, std::byte* plain) {
    Lane<const std::byte> lane = {page + row / panels.panel_rows * panels.panel_bytes, panels.panel_rows,
                                  row % panels.panel_rows};
    if (!is_quantized(panels.format)) {
        for (int at = 0; at < 2 * panels.width; at += 2) std::memcpy(plain + at, lane.half(at), 2);
        return;
    }
    const Packing packing = {*block_traits(panels.format)};
    for (int64_t column = 0; column < panels.width; column += CacheBlock::size) {
        CacheBlock block = {load_little<uint16_t>(lane.half(Packing::scale_at))};
        // A panel holds what is subtracted, and a file what is added.
        if (packing.traits.has_minimum) block.offset = load_little<uint16_t>(lane.half(Packing::minimum_at)) ^ 0x8000;
        for (int quad = 0; quad < CacheBlock::size / 4; quad++)
            store_little(block.codes.data() + quad * sizeof(uint32_t),
                         read_quad(lane, packing.codes_at(), packing.codes(), quad));
        block.write(packing.traits, plain);
        plain += packing.bytes();
        lane.block += packing.bytes() * lane.rows;
    }
}

void read_value_row(const TensorType& cache, const std::byte* head, int64_t token, std::byte* plain) {
    for_each_value_part(cache, token, [&](int64_t place, int64_t at, int bytes, std::byte flipped) {
        for (int i = 0; i < bytes; i++) plain[at + i] = head[place + i] ^ flipped;
    });
}

}  // namespace

Panels::Panels(const TensorType& type, int64_t rows_per_panel)
    : format(type.format),
      width(type.width()),
      panel_rows(rows_per_panel),
      panel_bytes(panel_rows * stored_bytes(format, round_up(width, float_block_elements))) {}

void Panels::write_row(std::byte* matrix, int64_t row, const std::byte* plain) const {
    std::byte* panel = matrix + row / panel_rows * panel_bytes;
    const bool quantized = blocks::All::visit(format, [&]<class Accessor>(Accessor) {
        constexpr int64_t bytes = Accessor::traits.block_bytes;
        for (int64_t block = 0; block < width / Accessor::traits.block_elements; block++, plain += bytes) {
            const Lane<std::byte> lane = {panel + block * bytes * panel_rows, panel_rows, row % panel_rows};
            if constexpr (fits_planes(Accessor::traits))
                write_block<Accessor>({plain}, lane);
            else
                for_each_word(Accessor::traits, lane,
                              [&](std::byte* place, int at, int count) { std::memcpy(place, plain + at, count); });
        }
    });
    if (quantized) return;
    const auto write = format == Format::f32 ? write_column<uint32_t> : write_column<uint16_t>;
    write(panel, panel_rows, row % panel_rows, plain, width);
}

void Panels::decode_row(const std::byte* matrix, int64_t row, float* values) const {
    const std::byte* panel = matrix + row / panel_rows * panel_bytes;
    row %= panel_rows;
    if (const auto traits = block_traits(format)) {
        for (int64_t column = 0; column < width; column += traits->block_elements) {
            if (fits_planes(*traits))
                decode_block({*traits}, {panel, panel_rows, row}, values + column);
            else
                decode_words(format, *traits, {panel, panel_rows, row}, values + column);
            panel += traits->block_bytes * panel_rows;
        }
        return;
    }
    for (int64_t column = 0, element = row; column < width; column++, element += panel_rows) {
        if (format == Format::f32) {
            values[column] = load_unaligned<float>(panel + 4 * element);
        } else {
            const auto half = load_little<uint16_t>(panel + 2 * element);
            values[column] = format == Format::f16 ? f16_to_float(half) : bf16_to_float(half);
        }
    }
}

void write_cache_row(const TensorType& cache, int64_t panel_rows, std::byte* pages, int64_t row, const float* values,
                     std::span<const float> queries) {
    const int64_t width = cache.width(), row_bytes = stored_bytes(cache.format, width);
    if (cache.layout == Layout::plain)
        return encode_head(cache.format, std::span(values, width), queries, pages + row * row_bytes);
    std::byte plain[max_head_size * sizeof(uint16_t)];
    encode_head(cache.format, std::span(values, width), queries, plain);
    place_cache_row(cache, panel_rows, pages, row, plain);
}

void page_to_plain(const TensorType& cache, int64_t panel_rows, const std::byte* page, std::byte* plain) {
    const int64_t row_bytes = stored_bytes(cache.format, cache.width());
    for (int64_t row = 0; row < cache.size(1) * page_tokens; row++) {
        const int64_t token = row % page_tokens;
        if (cache.layout == panel_layout)
            read_key_row(Panels(cache, panel_rows), page, row, plain + row * row_bytes);
        else
            read_value_row(cache, page + (row - token) * row_bytes, token, plain + row * row_bytes);
    }
}

void page_from_plain(const TensorType& cache, int64_t panel_rows, const std::byte* plain, std::byte* page) {
    const int64_t row_bytes = stored_bytes(cache.format, cache.width());
    for (int64_t row = 0; row < cache.size(1) * page_tokens; row++)
        place_cache_row(cache, panel_rows, page, row, plain + row * row_bytes);
}

}  // namespace skiff::cpu
