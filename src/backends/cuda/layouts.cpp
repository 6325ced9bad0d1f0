#include "backends/cuda/layouts.h"

#include "base/numeric.h"
#include "kernels/print_cuda.h"

namespace skiff::cuda {
namespace {

// Pages hold evenly spaced levels around zero, in fields that divide 16 bits.
bool fits_pages(Format format) {
    const std::optional<BlockTraits> traits = block_traits(format);
    return !traits || (!traits->has_minimum && !traits->has_table() && 16 % traits->code_bits == 0);
}

}  // namespace

Layout choose_layout(const TensorType& type, Use use, const Target& target) {
    if (use == Use::keys || use == Use::values)
        return target.has_tuned_attention() && fits_pages(type.format) ? pages_layout : Layout::plain;
    if (use == Use::filters) {
        const bool has_taps = type.rank() > 2 && !type.shape[0].is_symbol();
        return type.format == Format::f16 && has_taps && FilterGroups::of(type).suits(target) ? filters_layout
                                                                                              : Layout::plain;
    }
    // Kernels load activations four at a time, and hold a row in registers.
    constexpr int64_t max_columns = 1 << 16, max_rows = 1 << 23;
    const bool matrix = use == Use::matrix && type.rank() == 2;
    const bool stack = (use == Use::experts || use == Use::heads) && type.rank() == 3 && type.size(0) <= max_experts &&
                       type.size(1) % tile_rows == 0;
    const bool tiled = (matrix || stack) && target.has_tuned_products() && find_tile_format(type.format) &&
                       !type.shape[0].is_symbol() && type.width() % 4 == 0 && type.width() <= max_columns &&
                       type.elements({}) / type.width() <= max_rows;
    return tiled ? tiles_layout : Layout::plain;
}

int64_t layout_bytes(const TensorType& type) {
    if (type.layout == pages_layout)
        return type.size(0) * type.size(1) * (page_tokens / group_tokens) * CachePages(type).group_bytes;
    if (type.layout == filters_layout) return FilterGroups::of(type).bytes();
    const WeightTiles matrix(type);
    return matrix.factors_offset() + matrix.experts * matrix.tiles * tile_rows * static_cast<int64_t>(sizeof(float));
}

WeightTiles::WeightTiles(const TensorType& type)
    : format(type.format), experts(type.rank() == 3 ? type.size(0) : 1), rows(type.size(-2)), columns(type.width()) {
    const TileFormat& kind = *find_tile_format(format);
    unit_columns = kind.unit_columns, unit_bytes = kind.unit_bytes;
    tiles = ceil_div(rows, tile_rows);
    units = ceil_div(columns, unit_columns);
}

void WeightTiles::define_format(Source& source, std::string_view name) const {
    const TileFormat& kind = *find_tile_format(format);
    source.include(kind.file);
    source.line(fmt::format("using {0} = {1}; static_assert({0}::BYTES == {2});", name, kind.type, unit_bytes));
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

FilterGroups FilterGroups::of(const TensorType& type) {
    return {type.size(0), type.size(1), type.inner_elements() / type.size(1)};
}

bool FilterGroups::suits(const Target& target) const {
    constexpr int64_t least_channels = 16, most_taps = 25, most_octets = 1 << 29;  // which kernels count in 32 bits
    return target.has_tuned_products() && target.has_wgmma() && count >= group_filters / 2 &&
           channels >= least_channels && taps <= most_taps && all_octets() <= most_octets;
}

Source FilterGroups::constants() const {
    Source source;
    source.set("TAPS", taps).set("CHANNELS", channels).set("OCTETS", octets());
    source.set("FILTERS", count).set("FILTER_GROUPS", groups()).set("GROUP_FILTERS", group_filters);
    return source;
}

Launch arranging_launch(const FilterGroups& filters) {
    constexpr int threads = 64;
    Launch launch = filters.constants().set("THREADS", threads).launch("arrange_filters", threads);
    launch.blocks[0] = ceil_div(filters.all_octets(), threads);
    return launch;
}

Launch repack_launch(const WeightTiles& matrix) {
    Source source;
    matrix.define_format(source, "Tiles");
    const std::optional<BlockTraits> traits = block_traits(matrix.format);
    if (traits) source.line(print_cuda_accessor(matrix.format)).set("GROUP_ELEMENTS", traits->group_elements);
    source.line(fmt::format("#define QUANTIZED_SOURCE {:d}", traits.has_value()));
    source.line(fmt::format("#define GRID_SOURCE {:d}", traits && traits->has_grid));
    source.set("SOURCE_BF16", matrix.format == Format::bf16).set("BLOCK_ELEMENTS", info(matrix.format).block_elements);
    return source.set("BLOCK_BYTES", info(matrix.format).block_bytes).launch("repack", 32 * tile_rows);
}

}  // namespace skiff::cuda
