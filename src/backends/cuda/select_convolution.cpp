// Sizes arrange_filters.cu and convolve.cu.
#include <algorithm>

#include "backends/cuda/select.h"
#include "base/numeric.h"

namespace skiff::cuda {
namespace {

using op::Convolution;

constexpr int64_t group_filters = 64, cell_bytes = 16, group_threads = 128;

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
    int64_t images, channels, filters;
    int64_t groups, block_cells;

    int64_t taps() const { return down.taps * across.taps; }
    int64_t phases() const { return down.phases() * across.phases(); }
    int64_t image_cells() const { return down.pitch() * across.pitch(); }
    // A chunk has at least a few products for its wait.
    int64_t chunk_octets() const { return taps() == 1 ? 8 : 2; }
    int64_t octets() const { return round_up(ceil_div(channels, 8), chunk_octets()); }

    int64_t filter_blocks() const { return ceil_div(filters, groups * group_filters); }
    int64_t filter_octets() const { return filter_blocks() * groups * group_filters * octets(); }
    int64_t blocks() const { return filter_blocks() * ceil_div(images * image_cells(), block_cells); }

    int64_t window_cells() const { return down.farthest_tap() * across.pitch() + across.farthest_tap(); }
    int64_t strips() const { return across.pitch() > block_cells ? down.farthest_tap() + 1 : 1; }
    int64_t strip_cells() const {
        return round_up(block_cells + (strips() > 1 ? across.farthest_tap() : window_cells()), 16);
    }
    int64_t filter_cells() const { return groups * taps() * group_filters; }
    int64_t octet_cells() const { return phases() * strips() * strip_cells(); }
    int64_t items() const { return chunk_octets() / 2 * octet_cells(); }
    int64_t block_images() const {
        return ceil_div((strips() - 1) * across.pitch() + strip_cells(), image_cells()) + 1;
    }

    int64_t shared_bytes(int64_t stages) const {
        constexpr int64_t barrier_bytes = 8, item_bytes = 8, range_bytes = 12;
        const int64_t stage = chunk_octets() * (filter_cells() + octet_cells() + 4 * phases()) * cell_bytes;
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

Source filter_constants(const CellSizes& sizes) {
    Source source;
    source.set("TAPS", sizes.taps()).set("CHANNELS", sizes.channels).set("OCTETS", sizes.octets());
    source.set("FILTERS", sizes.filters).set("FILTER_GROUPS", sizes.filter_blocks() * sizes.groups);
    source.set("GROUP_FILTERS", group_filters);
    return source;
}

Launch arranging_launch(const CellSizes& sizes) {
    constexpr int threads = 64;
    Launch launch = filter_constants(sizes).set("THREADS", threads).launch("arrange_filters", threads);
    launch.blocks[0] = ceil_div(sizes.filter_octets(), threads);
    launch.parameters = {input(Convolution::weight), scratch(0)};
    return launch;
}

Launch product_launch(const CellSizes& sizes, const Target& target) {
    // Two blocks on a multiprocessor hide each other's writing. It has registers for four warpgroups.
    const bool pairs = sizes.groups == 1 && sizes.blocks() > target.multiprocessors &&
                       sizes.shared_bytes(2) <= target.half_shared_bytes();
    const int64_t stages = sizes.shared_bytes(3) <= (pairs ? target.half_shared_bytes() : target.shared_bytes) ? 3 : 2;
    const int64_t loaders = std::min((pairs ? 2 : 4) - sizes.groups, stages);
    constexpr int64_t most_items_at_once = 5;  // whose values fit the registers
    const int64_t thread_items = ceil_div(sizes.items(), group_threads);
    const int64_t rounds = ceil_div(thread_items, most_items_at_once);
    // One instruction for more would need over a thread's 128 registers.
    const int64_t product_cells = sizes.block_cells > 192 ? sizes.block_cells / 2 : sizes.block_cells;

    Source source = filter_constants(sizes);
    source.line(sizes.down.definition("Down")).line(sizes.across.definition("Across"));
    source.set("IMAGES", sizes.images).set("BLOCK_IMAGES", sizes.block_images()).set("BLOCK_CELLS", sizes.block_cells);
    source.set("STRIPS", sizes.strips()).set("STRIP_CELLS", sizes.strip_cells());
    source.set("CHUNK_OCTETS", sizes.chunk_octets()).set("HAS_LONG_ROWS", sizes.across.size >= 32);
    source.set("GROUPS", sizes.groups).set("STAGES", stages).set("LOADERS", loaders);
    source.set("ITEMS_AT_ONCE", ceil_div(thread_items, rounds));
    source.set("PRODUCT_CELLS", product_cells).line(print_wgmma_from_shared(static_cast<int>(product_cells), false));
    const auto threads = static_cast<int>((sizes.groups + loaders) * group_threads);
    Launch launch = source.launch("convolve", threads, sizes.shared_bytes(stages));
    launch.blocks[0] = sizes.blocks();
    launch.parameters = {input(Convolution::x), scratch(0), output(0)};
    return launch;
}

}  // namespace

std::optional<Kernel> select_convolution(const Node& node, const Target& target) {
    constexpr int64_t least_channels = 16, most_taps = 25, most_count = 1 << 29;
    const Convolution& op = *node.as<Convolution>();
    const TensorType& weight = node.inputs[Convolution::weight].type;
    if (weight.format != Format::f16 || weight.layout != Layout::plain || op.groups > 1 || op.axes.size() > 2)
        return std::nullopt;
    const CellSizes sizes = {{op.axes.size() == 2 ? op.axes[0] : Convolution::Axis{1, 1}},
                             {op.axes.back()},
                             node.inputs[Convolution::x].type.size(0),
                             op.channels,
                             weight.size(0)};
    if (op.channels < least_channels || sizes.filters < group_filters / 2 || sizes.taps() > most_taps)
        return std::nullopt;
    const std::optional<CellSizes> chosen = choose_blocks(sizes, target);
    if (!chosen) return std::nullopt;
    // The kernels count these in 32 bits.
    const int64_t block_elements = std::min(chosen->block_images(), sizes.images) * op.image_elements();
    if (block_elements > 4 * most_count || std::max({sizes.images * sizes.image_cells(), sizes.window_cells(),
                                                     chosen->filter_octets(), chosen->blocks()}) > most_count)
        return std::nullopt;
    return Kernel{"convolve", chosen->filter_octets() * sizes.taps() * cell_bytes,
                  std::vector{arranging_launch(*chosen), product_launch(*chosen, target)}};
}

}  // namespace skiff::cuda
