// Sizes convolve.cu.
#include <algorithm>

#include "backends/cuda/layouts.h"
#include "backends/cuda/select.h"
#include "base/numeric.h"

namespace skiff::cuda {
namespace {

using op::Convolution;

constexpr int64_t group_filters = FilterGroups::group_filters, cell_bytes = FilterGroups::octet_bytes,
                  group_threads = 128;

// An axis of the planes of convolution_cells.cuh.
struct CellAxis : Convolution::Axis {
    int64_t phases() const { return std::min(stride, reach()); }
    int64_t farthest_tap() const { return (reach() - 1) / stride; }
    // Windows may reach into the padding that comes before the next row.
    int64_t pitch() const {
        const int64_t covered = places() + farthest_tap(), to_last_pixel = (padding + size - 1) / stride + 1;
        return std::max({places(), covered - padding / stride, std::min(covered, to_last_pixel)});
    }
    std::string definition(std::string_view name) const {
        return fmt::format(
            "struct {} {{ static constexpr int SIZE = {}, TAPS = {}, STRIDE = {}, PADDING = {}, DILATION = {}, "
            "PLACES = {}, PHASES = {}, PITCH = {}; }};",
            name, size, taps, stride, padding, dilation, places(), phases(), pitch());
    }
};

struct CellSizes {
    CellAxis down, across;
    int64_t images;
    FilterGroups filters;
    int64_t groups, block_cells;

    int64_t phases() const { return down.phases() * across.phases(); }
    int64_t image_cells() const { return down.pitch() * across.pitch(); }
    int64_t filter_blocks() const { return ceil_div(filters.groups(), groups); }
    int64_t blocks() const { return filter_blocks() * ceil_div(images * image_cells(), block_cells); }

    int64_t window_cells() const { return down.farthest_tap() * across.pitch() + across.farthest_tap(); }
    int64_t strips() const { return across.pitch() > block_cells ? down.farthest_tap() + 1 : 1; }
    int64_t strip_cells() const {
        return round_up(block_cells + (strips() > 1 ? across.farthest_tap() : window_cells()), 16);
    }
    int64_t filter_cells() const { return groups * filters.taps * group_filters; }
    int64_t octet_cells() const { return phases() * strips() * strip_cells(); }
    int64_t items() const { return filters.chunk_octets() / 2 * octet_cells(); }
    int64_t block_images() const {
        return ceil_div((strips() - 1) * across.pitch() + strip_cells(), image_cells()) + 1;
    }

    int64_t shared_bytes(int64_t stages) const {
        constexpr int64_t barrier_bytes = 8, item_bytes = 8, range_bytes = 12;
        const int64_t stage = filters.chunk_octets() * (filter_cells() + octet_cells() + 4 * phases()) * cell_bytes;
        const int64_t sums = groups * group_filters * (block_cells + 8) * 4;
        return std::max(stages * stage, sums) + 2 * stages * barrier_bytes + items() * item_bytes +
               round_up(block_images() * range_bytes + 4, 16);
    }
    // Loading sets the pace. A cell of an image, which threads convert from f32, costs as much as four of the filters.
    int64_t cost(const Target& target) const {
        return ceil_div(blocks(), target.multiprocessors) * (filter_cells() + 4 * octet_cells());
    }
};

std::optional<CellSizes> choose_blocks(CellSizes sizes, const Target& target) {
    constexpr int64_t most_cells = 208;  // whose sums fit the registers
    std::optional<CellSizes> best;
    for (sizes.groups = 1; sizes.groups <= 2; sizes.groups++) {
        for (sizes.block_cells = 16; sizes.block_cells <= most_cells; sizes.block_cells += 16) {
            if (sizes.shared_bytes(2) > target.shared_bytes) break;
            if (!best || sizes.cost(target) < best->cost(target)) best = sizes;
        }
    }
    return best;
}

Launch product_launch(const CellSizes& sizes, const Target& target) {
    // Two blocks on a multiprocessor hide each other's writing. It has registers for four warpgroups.
    const bool pairs = sizes.groups == 1 && sizes.blocks() > target.multiprocessors &&
                       sizes.shared_bytes(2) <= target.half_shared_bytes();
    const int64_t stages = sizes.shared_bytes(3) <= (pairs ? target.half_shared_bytes() : target.shared_bytes) ? 3 : 2;
    const int64_t loading_groups = std::min((pairs ? 2 : 4) - sizes.groups, stages);
    // Small chunks are loaded side by side, to keep memory busy. A large one comes sooner from all loading threads.
    constexpr int64_t most_group_items = 768;
    const int64_t loaders = sizes.items() > most_group_items ? 1 : loading_groups;
    const int64_t loader_threads = loading_groups / loaders * group_threads;
    const bool has_long_rows = sizes.across.size >= 32;
    const int64_t thread_items = ceil_div(sizes.items(), loader_threads);
    constexpr int64_t most_items_at_once = 4;  // whose values fit the registers
    const int64_t rounds = ceil_div(thread_items, most_items_at_once);
    // One instruction for more would need over a thread's 128 registers.
    const int64_t product_cells = sizes.block_cells > 192 ? sizes.block_cells / 2 : sizes.block_cells;

    Source source = sizes.filters.constants();
    source.line(sizes.down.definition("Down")).line(sizes.across.definition("Across"));
    source.set("IMAGES", sizes.images).set("BLOCK_IMAGES", sizes.block_images()).set("BLOCK_CELLS", sizes.block_cells);
    source.set("STRIPS", sizes.strips()).set("STRIP_CELLS", sizes.strip_cells());
    source.set("CHUNK_OCTETS", sizes.filters.chunk_octets()).set("HAS_LONG_ROWS", has_long_rows);
    source.set("GROUPS", sizes.groups).set("STAGES", stages).set("LOADERS", loaders);
    source.set("LOADER_THREADS", loader_threads).set("ITEMS_AT_ONCE", ceil_div(thread_items, rounds));
    source.set("PRODUCT_CELLS", product_cells).line(print_wgmma_from_shared(static_cast<int>(product_cells), false));
    const auto threads = static_cast<int>((sizes.groups + loading_groups) * group_threads);
    Launch launch = source.launch("convolve", threads, sizes.shared_bytes(stages));
    launch.blocks[0] = sizes.blocks();
    return launch;
}

}  // namespace

std::optional<Kernel> select_convolution(const Node& node, const Target& target) {
    constexpr int64_t most_count = 1 << 29;
    const Convolution& op = *node.as<Convolution>();
    const TensorType& weight = node.inputs[Convolution::weight].type;
    if (weight.format != Format::f16 || op.groups > 1 || op.axes.size() > 2) return std::nullopt;
    const bool is_arranged = weight.layout == filters_layout;
    if (is_arranged ? weight.size(1) != op.channels : weight.layout != Layout::plain) return std::nullopt;
    const FilterGroups filters = {weight.size(0), op.channels, op.terms() / op.channels};
    if (!filters.suits(target)) return std::nullopt;
    const std::optional<CellSizes> sizes = choose_blocks({{op.axes.size() == 2 ? op.axes[0] : Convolution::Axis{1, 1}},
                                                          {op.axes.back()},
                                                          node.inputs[Convolution::x].type.size(0),
                                                          filters},
                                                         target);
    if (!sizes) return std::nullopt;
    // The kernel counts these in 32 bits.
    const int64_t block_elements = std::min(sizes->block_images(), sizes->images) * op.image_elements();
    if (block_elements > 4 * most_count ||
        std::max({sizes->images * sizes->image_cells(), sizes->window_cells(), sizes->blocks()}) > most_count)
        return std::nullopt;

    Launch product = product_launch(*sizes, target);
    product.parameters = {input(Convolution::x), is_arranged ? input(Convolution::weight) : scratch(0), output(0)};
    if (is_arranged) return Kernel{"convolve", 0, std::vector{product}};
    Launch arranging = arranging_launch(filters);
    arranging.parameters = {input(Convolution::weight), scratch(0)};
    return Kernel{"convolve", filters.bytes(), std::vector{arranging, product}};
}

}  // namespace skiff::cuda
