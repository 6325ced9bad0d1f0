#include "backends/cuda/layouts.h"

#include <fmt/ranges.h>

#include <bit>

#include "base/numeric.h"
#include "kernels/print_cuda.h"

namespace skiff::cuda {
namespace {

// Two slabs keep a unit of narrow codes large enough to be worth a copy of its own.
int64_t columns_of_unit(const BlockTraits& traits) {
    return (traits.block_elements > slab_columns || traits.code_bits < 6 ? 2 : 1) * slab_columns;
}

// Of the group scales and minimums that one of four lanes holds for a row.
int64_t field_bits(const BlockTraits& traits) {
    return columns_of_unit(traits) / 4 / traits.group_elements * (traits.group_scale_bits + traits.group_minimum_bits);
}

// Block scales are always held as f16: one for a row of the unit, or else one for every 32 columns.
int64_t bytes_of_unit(const BlockTraits& traits) {
    const int64_t columns = columns_of_unit(traits), scales = traits.block_elements == columns ? 1 : columns / 32;
    const int64_t field_bytes = field_bits(traits) > 0 ? 4 * std::max<int64_t>(2, ceil_div(field_bits(traits), 8)) : 0;
    return tile_rows * (columns * traits.code_bits / 8 + scales * (traits.has_minimum ? 4 : 2) + field_bytes);
}

// Tiles must hold a format exactly, and grow it by no more than mxfp4's seventeenth. f32 would lose bits.
bool fits_tiles(Format format) {
    const std::optional<BlockTraits> traits = block_traits(format);
    if (!traits) return format == Format::f16 || format == Format::bf16;
    return !traits->has_grid && field_bits(*traits) <= 32 &&
           17 * bytes_of_unit(*traits) <= 18 * stored_bytes(format, tile_rows * columns_of_unit(*traits));
}

// Pages hold evenly spaced levels around zero, in fields that divide 16 bits.
bool fits_pages(Format format) {
    const std::optional<BlockTraits> traits = block_traits(format);
    return !traits || (!traits->has_minimum && !traits->has_table() && 16 % traits->code_bits == 0);
}

}  // namespace

Layout choose_layout(const TensorType& type, Use use, const Target& target) {
    if (use == Use::keys || use == Use::values)
        return target.has_tuned_attention() && fits_pages(type.format) ? pages_layout : Layout::plain;
    // Kernels load activations four at a time, and hold a row in registers.
    constexpr int64_t max_columns = 1 << 16, max_rows = 1 << 23;
    const bool matrix = use == Use::matrix && type.rank() == 2;
    const bool stack = (use == Use::experts || use == Use::heads) && type.rank() == 3 && type.size(0) <= max_experts &&
                       type.size(1) % tile_rows == 0;
    const bool tiled = (matrix || stack) && target.has_tuned_products() && fits_tiles(type.format) &&
                       !type.shape[0].is_symbol() && type.width() % 4 == 0 && type.width() <= max_columns &&
                       type.elements({}) / type.width() <= max_rows;
    return tiled ? tiles_layout : Layout::plain;
}

int64_t layout_bytes(const TensorType& type) {
    if (type.layout == pages_layout)
        return type.size(0) * type.size(1) * (page_tokens / group_tokens) * CachePages(type).group_bytes;
    const WeightTiles matrix(type);
    return matrix.factors_offset() + matrix.experts * matrix.tiles * tile_rows * static_cast<int64_t>(sizeof(float));
}

WeightTiles::WeightTiles(const TensorType& type)
    : format(type.format), experts(type.rank() == 3 ? type.size(0) : 1), rows(type.size(-2)), columns(type.width()) {
    const std::optional<BlockTraits> traits = block_traits(format);
    unit_columns = traits ? columns_of_unit(*traits) : slab_columns;
    unit_bytes = traits ? bytes_of_unit(*traits) : stored_bytes(format, tile_rows * unit_columns);
    tiles = ceil_div(rows, tile_rows);
    units = ceil_div(columns, unit_columns);
}

void WeightTiles::define_format(Source& source, std::string_view name) const {
    std::string type = "HalfTiles";
    if (const std::optional<BlockTraits> t = block_traits(format))
        type = fmt::format("BlockTiles<{}, {}, {}, {}, {}, {}, {}, {}, LevelTable<{}u>, {}>", t->block_elements,
                           t->group_elements, t->code_bits, t->code_zero, t->has_minimum, t->group_scale_bits,
                           t->signed_group_scales, t->group_minimum_bits,
                           fmt::join(std::bit_cast<std::array<uint32_t, 4>>(t->table), "u, "),
                           unit_columns / slab_columns);
    source.include("weight_tiles.cuh");
    source.line(fmt::format("using {0} = {1}; static_assert({0}::BYTES == {2});", name, type, unit_bytes));
}

void WeightTiles::define_matrix(Source& source, std::string_view name) const {
    define_format(source, fmt::format("{}Format", name));
    source.line(fmt::format("using {0} = TiledMatrix<{0}Format, {1}, {2}, {3}>;", name, rows, columns, experts));
}

CachePages::CachePages(const TensorType& type, std::optional<int64_t> seen_size)
    : format(type.format),
      heads(type.size(1)),
      stored_size(type.width()),
      head_size(seen_size.value_or(stored_size)),
      padded_size(round_up(head_size, 16)),
      group_bytes(stored_bytes(format, group_tokens * round_up(stored_size, 16))) {}

void CachePages::define(Source& source, std::string_view name) const {
    const std::optional<BlockTraits> traits = block_traits(format);
    source.include("cache_pages.cuh");
    source.line(fmt::format("using {0} = CachePages<{1}, {2}, {3}, {4}, {5}>; static_assert({0}::GROUP_BYTES == {6});",
                            name, traits ? traits->code_bits : 16, format == Format::bf16, heads, stored_size,
                            head_size, group_bytes));
}

Launch repack_launch(const WeightTiles& matrix) {
    Source source;
    matrix.define_format(source, "Tiles");
    if (is_quantized(matrix.format)) source.line(print_cuda_accessor(matrix.format));
    source.line(fmt::format("#define QUANTIZED_SOURCE {:d}", is_quantized(matrix.format)));
    source.set("SOURCE_BF16", matrix.format == Format::bf16);
    return source.set("SOURCE_BLOCK_BYTES", info(matrix.format).block_bytes).launch("repack", 32 * tile_rows);
}

}  // namespace skiff::cuda
