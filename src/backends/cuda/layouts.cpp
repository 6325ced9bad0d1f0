#include "backends/cuda/layouts.h"

#include "base/numeric.h"
#include "kernels/print_cuda.h"

namespace skiff::cuda {

Layout choose_layout(const TensorType& type, Use use, const Target& target) {
    if (use == Use::keys || use == Use::values) return target.has_tuned_attention() ? pages_layout : Layout::plain;
    // f32 would lose bits on the tensor cores. Kernels load activations four at a time, and hold a row in registers.
    constexpr int64_t max_columns = 1 << 16, max_rows = 1 << 22;
    // Tiles hold f16 scales, and codes that stand for themselves.
    const std::optional<BlockTraits> traits = block_traits(type.format);
    if (traits && (traits->has_table() || traits->scale_type != BlockTraits::f16)) return Layout::plain;
    const bool tiled = use == Use::matrix && target.has_tuned_products() && can_decode(type.format) &&
                       type.format != Format::f32 && type.rank() == 2 && !type.shape[0].is_symbol() &&
                       type.width() % 4 == 0 && type.width() <= max_columns && type.size(0) <= max_rows;
    return tiled ? tiles_layout : Layout::plain;
}

int64_t layout_bytes(const TensorType& type) {
    if (type.layout == pages_layout)
        return type.size(0) * type.size(1) * (page_tokens / group_tokens) * CachePages(type).group_bytes;
    const WeightTiles matrix(type);
    return matrix.factors_offset() + matrix.tiles * tile_rows * static_cast<int64_t>(sizeof(float));
}

WeightTiles::WeightTiles(const TensorType& type) : format(type.format), rows(type.size(0)), columns(type.width()) {
    const std::optional<BlockTraits> traits = block_traits(format);
    // Two slabs keep a unit of narrow codes large enough to be worth a copy of its own.
    const bool two_slabs = traits && (traits->block_elements > slab_columns || traits->code_bits < 6);
    unit_columns = (two_slabs ? 2 : 1) * slab_columns;
    unit_bytes = stored_bytes(format, tile_rows * unit_columns);
    tiles = ceil_div(rows, tile_rows);
    units = ceil_div(columns, unit_columns);
}

void WeightTiles::define_format(Source& source, std::string_view name) const {
    std::string type = "HalfTiles";
    if (const std::optional<BlockTraits> t = block_traits(format))
        type = fmt::format("BlockTiles<{}, {}, {}, {}, {}, {}, {}, {}, {}>", t->block_elements, t->group_elements,
                           t->code_bits, t->code_zero, t->has_minimum, t->group_scale_bits, t->signed_group_scales,
                           t->group_minimum_bits, unit_columns / slab_columns);
    source.include("weight_tiles.cuh");
    source.line(fmt::format("using {0} = {1}; static_assert({0}::BYTES == {2});", name, type, unit_bytes));
}

void WeightTiles::define_matrix(Source& source, std::string_view name) const {
    define_format(source, fmt::format("{}Format", name));
    source.line(fmt::format("using {0} = TiledMatrix<{0}Format, {1}, {2}>;", name, rows, columns));
}

CachePages::CachePages(const TensorType& type)
    : format(type.format),
      heads(type.size(1)),
      head_size(type.width()),
      padded_size(round_up(head_size, 16)),
      group_bytes(stored_bytes(format, group_tokens * padded_size)) {}

void CachePages::define(Source& source, std::string_view name) const {
    const std::optional<BlockTraits> traits = block_traits(format);
    source.include("cache_pages.cuh");
    source.line(fmt::format("using {0} = CachePages<{1}, {2}, {3}, {4}>; static_assert({0}::GROUP_BYTES == {5});", name,
                            traits ? traits->code_bits : 16, format == Format::bf16, heads, head_size, group_bytes));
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
