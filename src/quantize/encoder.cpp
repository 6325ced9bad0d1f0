#include "quantize/encoder.h"

#include <algorithm>
#include <numeric>

#include "base/numeric.h"
#include "quantize/recipes.h"

namespace skiff::quantize {
namespace {

// Importance comes from a sample of text, so a column that the sample hardly used still counts for this much of a
// typical one.
constexpr float importance_floor = 0.7f;

std::vector<float> column_weights(std::span<const float> importance, int64_t columns) {
    std::vector<float> weights(columns, 1);
    if (importance.empty()) return weights;
    // A few columns can outweigh all others together, which would make a floor under the mean drown the rest.
    std::vector<float> sorted(importance.begin(), importance.end());
    std::ranges::nth_element(sorted, sorted.begin() + columns / 2);
    const double mean = std::accumulate(importance.begin(), importance.end(), 0.0) / static_cast<double>(columns);
    const double typical = std::max<double>(sorted[columns / 2], 1e-4 * mean);
    for (int64_t i = 0; typical > 0 && i < columns; i++) weights[i] = importance[i] / typical + importance_floor;
    return weights;
}

// Turns runs of `rows.size()` values into lanes. Small tiles let the compiler do it with shuffles.
void spread(const std::array<const float*, lanes>& groups, LaneRows& rows) {
    using Quad = float __attribute__((vector_size(16)));
    const size_t size = rows.size();
    Lanes* const out = rows.data();
    for (int lane = 0; lane < lanes; lane += 4) {
        for (size_t i = 0; i < size; i += 4) {
            const auto a = load_unaligned<Quad>(groups[lane] + i), b = load_unaligned<Quad>(groups[lane + 1] + i);
            const auto c = load_unaligned<Quad>(groups[lane + 2] + i), d = load_unaligned<Quad>(groups[lane + 3] + i);
#pragma GCC unroll 4
            for (int j = 0; j < 4; j++) store_unaligned(&out[i + j][lane], Quad{a[j], b[j], c[j], d[j]});
        }
    }
}

}  // namespace

bool has_encoder(Format format) { return is_quantized(format) ? find_recipe(format) != nullptr : can_encode(format); }

void encode_rows(Format format, std::span<const float> values, int64_t columns, std::span<const float> importance,
                 std::byte* stored) {
    const FormatInfo& sizes = info(format);
    SKIFF_ASSERT(has_encoder(format) && columns % sizes.block_elements == 0 && values.size() % columns == 0);
    SKIFF_ASSERT(importance.empty() || std::ssize(importance) == columns);
    if (!is_quantized(format)) {
        encode(format, values, stored);
        return;
    }
    const Recipe& recipe = *find_recipe(format);
    const Search& search = recipe.search;
    const auto rounder =
        search.grid ? make_grid_rounder(*search.grid) : make_level_rounder(search.levels, search.has_minimum);
    const int size = search.group_elements, batch = lanes * size, block_groups = sizes.block_elements / size;
    const int vector_width = search.grid ? search.grid->width : 1;
    const std::vector<float> weights = column_weights(importance, columns), zeros(size);
    Groups groups = {LaneRows(size), LaneRows(size)};
    Solution solution = {{std::vector<uint8_t>(batch), std::vector<uint16_t>(batch), std::vector<uint8_t>(batch / 8)}};
    const Codes& codes = solution.codes;

    auto* bytes = reinterpret_cast<uint8_t*>(stored);
    std::fill_n(bytes, stored_bytes(format, std::ssize(values)), 0);
    for (int64_t first = 0, column = 0; first < std::ssize(values); first += batch) {
        const int64_t count = std::min<int64_t>(batch, std::ssize(values) - first);
        std::array<const float*, lanes> value_runs, weight_runs;
        for (int lane = 0; lane < lanes; lane++) {
            value_runs[lane] = lane * size < count ? &values[first + lane * size] : zeros.data();
            weight_runs[lane] = &weights[column];
            column = column + size < columns ? column + size : 0;
        }
        spread(value_runs, groups.values);
        spread(weight_runs, groups.weights);
        search_scales(search, *rounder, groups, solution);
        for (int block = 0; block * sizes.block_elements < count; block++, bytes += sizes.block_bytes) {
            const int group = block * block_groups, at = block * sizes.block_elements;
            recipe.pack({solution.block_scales[block], solution.block_minimums[block], &solution.group_scales[group],
                         &solution.group_minimums[group], &codes.levels[at], &codes.entries[at / vector_width],
                         &codes.signs[at / 8]},
                        bytes);
        }
    }
}

}  // namespace skiff::quantize
