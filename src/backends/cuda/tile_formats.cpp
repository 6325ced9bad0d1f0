#include "backends/cuda/tile_formats.h"

#include <fmt/ranges.h>

#include <bit>
#include <map>

#include "base/numeric.h"
#include "formats/grid.h"

namespace skiff::cuda {
namespace {

int64_t block_pair_bytes(const BlockTraits& traits, int64_t columns) { return 32 * columns / traits.block_elements; }

TileFormat packed_unit(const BlockTraits& traits, std::string file, std::string type, int64_t lane_bytes) {
    constexpr int64_t columns = 2 * slab_columns;
    return {std::move(file), std::move(type), columns, 32 * lane_bytes + block_pair_bytes(traits, columns)};
}

std::optional<TileFormat> block_tiles(const BlockTraits& t) {
    // Two slabs keep a unit of narrow codes large enough to be worth a copy of its own.
    const int64_t columns = (t.block_elements > slab_columns || t.code_bits < 6 ? 2 : 1) * slab_columns;
    const bool float_scales = t.group_scale_bits > 8;
    // Of the group scales and minimums that one of four lanes holds for a row.
    const int64_t field_bits =
        columns / 4 / t.group_elements * (float_scales ? 8 : t.group_scale_bits + t.group_minimum_bits);
    if (field_bits > 32) return std::nullopt;
    const int64_t field_bytes = field_bits > 0 ? 4 * std::max<int64_t>(2, ceil_div(field_bits, 8)) : 0;
    const int64_t factor_bytes = float_scales ? 0 : block_pair_bytes(t, columns) * (t.has_minimum ? 2 : 1);
    const std::string type = fmt::format(
        "BlockTiles<{}, {}, {}, {}, {}, {}, {}, {}, LevelTable<{}u>, {}>", t.block_elements, t.group_elements,
        t.code_bits, t.code_zero, t.has_minimum, t.group_scale_bits, t.signed_group_scales, t.group_minimum_bits,
        fmt::join(std::bit_cast<std::array<uint32_t, 4>>(t.table), "u, "), columns / slab_columns);
    return TileFormat{"block_tiles.cuh", type, columns,
                      tile_rows * (columns * t.code_bits / 8 + field_bytes) + factor_bytes};
}

int index_bits(const Grid& grid) { return std::countr_zero(static_cast<unsigned>(grid.entries())); }

// As grid_tiles.cuh describes them.
std::vector<uint32_t> table_words(const Grid& grid) {
    const size_t count = grid.values.size();
    std::vector<uint32_t> words(count / 4);
    for (size_t i = 0; i < count; i++) {
        if (!grid.is_shifted()) {
            words[i / 4] |= static_cast<uint32_t>(grid.values[i]) << i % 4 * 8;
            continue;
        }
        for (const int lowered : {0, 1})
            words[(lowered * count + i) / 8] |= static_cast<uint32_t>(4 * grid.values[i] + 5 - lowered)
                                                << (i % 8 / 2 * 4 + i % 2 * 16);
    }
    return words;
}

std::string grid_source(std::string_view name, const BlockTraits& traits, const Grid& grid) {
    const std::vector<uint32_t> words = table_words(grid);
    return fmt::format(
        "#pragma once\n#include \"grid_tiles.cuh\"\n"
        "__device__ __align__(16) const u32 {0}_words[] = {{{1}u}};\n"
        "struct {0}_grid {{\n"
        "  static constexpr int BLOCK_ELEMENTS = {2}, GROUP_ELEMENTS = {3}, SCALE_BITS = {4};\n"
        "  static constexpr int ENTRY_ELEMENTS = {5}, INDEX_BITS = {6}, SIGNS = {7}, WORDS = {8};\n"
        "  static DEVICE const uint4* words() {{ return reinterpret_cast<const uint4*>({0}_words); }}\n}};\n",
        name, fmt::join(words, "u,"), traits.block_elements, traits.group_elements, traits.group_scale_bits,
        grid.entry_elements, index_bits(grid), static_cast<int>(grid.signs), words.size());
}

TileFormat grid_tiles(std::string_view name, const BlockTraits& traits, const Grid& grid) {
    const int octet_bits = grid.signs == GridSigns::all ? 8 : grid.signs == GridSigns::even ? 7 : 1;
    const int run_bits = 32 / grid.entry_elements * index_bits(grid) +
                         32 / traits.group_elements * (traits.group_scale_bits - 1) +
                         (grid.signs == GridSigns::group_shift ? 1 : 4 * octet_bits);
    TileFormat tiles = packed_unit(traits, fmt::format("{}_grid.cuh", name), fmt::format("GridTiles<{}_grid>", name),
                                   ceil_div(run_bits, 2));
    tiles.table_bytes = std::ssize(grid.values);
    return tiles;
}

std::optional<TileFormat> choose_tiles(const FormatInfo& format) {
    const std::optional<BlockTraits> traits = block_traits(format.format);
    // f32 would lose bits.
    if (!traits && format.format != Format::f16 && format.format != Format::bf16) return std::nullopt;
    if (!traits) return TileFormat{"weight_tiles.cuh", "HalfTiles", slab_columns, 2 * tile_rows * slab_columns};
    if (const Grid* grid = find_grid(format.format)) return grid_tiles(format.name, *traits, *grid);

    const bool is_symmetric = traits->code_zero == 1 && !traits->has_minimum && traits->group_scale_bits == 0;
    const auto narrow = [&](std::string_view kind, int64_t lane_bytes) {
        return packed_unit(*traits, "narrow_tiles.cuh", fmt::format("{}<{}>", kind, format.block_elements), lane_bytes);
    };
    if (is_symmetric && traits->code_bits == 1 && traits->level(0) == 0 && traits->level(1) == 2)
        return narrow("SignTiles", 16);
    // Codes of two bits that take less room than that have three values.
    if (is_symmetric && traits->code_bits == 2 && 4 * format.block_bytes < format.block_elements)
        return narrow("TernaryTiles", 26);
    return block_tiles(*traits);
}

}  // namespace

const TileFormat* find_tile_format(Format format) {
    static const std::map<Format, TileFormat> all = [] {
        std::map<Format, TileFormat> found;
        for (const FormatInfo& each : all_formats()) {
            const std::optional<TileFormat> tiles = choose_tiles(each);
            // Tiles may grow a format by mxfp4's seventeenth.
            if (tiles && 17 * tiles->unit_bytes <= 18 * stored_bytes(each.format, tile_rows * tiles->unit_columns))
                found.emplace(each.format, *tiles);
        }
        return found;
    }();
    const auto found = all.find(format);
    return found == all.end() ? nullptr : &found->second;
}

std::span<const KernelFile> grid_files() {
    static std::map<std::string, std::string> texts;
    static const std::vector<KernelFile> files = [] {
        std::vector<KernelFile> made;
        for (const FormatInfo& format : all_formats()) {
            const Grid* grid = find_grid(format.format);
            const TileFormat* tiles = find_tile_format(format.format);
            if (!grid || !tiles) continue;
            const std::string& text = texts[tiles->file] =
                grid_source(format.name, *block_traits(format.format), *grid);
            made.push_back({tiles->file.c_str(), text.c_str()});
        }
        return made;
    }();
    return files;
}

}  // namespace skiff::cuda
