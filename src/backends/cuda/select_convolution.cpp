// Sizes stage_convolution.cu and convolve.cu.
#include <algorithm>

#include "backends/cuda/select.h"
#include "base/numeric.h"

namespace skiff::cuda {
namespace {

using op::Convolution;

constexpr int64_t block_filters = 64, cell_bytes = 16;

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
    int64_t block_cells;

    int64_t taps() const { return down.taps * across.taps; }
    int64_t phases() const { return down.phases() * across.phases(); }
    int64_t image_cells() const { return down.pitch() * across.pitch(); }
    // A chunk has at least a few products for its wait.
    int64_t chunk_octets() const { return taps() == 1 ? 8 : 2; }
    int64_t octets() const { return round_up(ceil_div(channels, 8), chunk_octets()); }

    int64_t filter_blocks() const { return ceil_div(filters, block_filters); }
    int64_t cell_blocks() const { return ceil_div(images * image_cells(), block_cells); }
    int64_t blocks() const { return filter_blocks() * cell_blocks(); }

    int64_t window_cells() const { return down.farthest_tap() * across.pitch() + across.farthest_tap(); }
    int64_t plane_cells() const { return round_up(cell_blocks() * block_cells + window_cells(), 8); }
    int64_t strips() const { return across.pitch() > block_cells ? down.farthest_tap() + 1 : 1; }
    int64_t strip_cells() const { return block_cells + (strips() > 1 ? across.farthest_tap() : window_cells()); }

    int64_t shared_bytes(int64_t stages) const {
        constexpr int64_t turned_bytes = 64 * 40 * sizeof(float), barrier_bytes = 16;
        const int64_t octet_cells = taps() * block_filters + phases() * strips() * strip_cells();
        return turned_bytes + stages * (chunk_octets() * octet_cells * cell_bytes + barrier_bytes);
    }
};

// The most places for a block that leave most multiprocessors one, since each block reads its filters anew.
bool choose_block_cells(CellSizes& sizes, const Target& target) {
    for (const int64_t cells : {256, 128, 64}) {
        sizes.block_cells = cells;
        const bool fills_gpu = 4 * sizes.blocks() >= 3 * target.multiprocessors;
        if (sizes.shared_bytes(2) <= target.shared_bytes && (fills_gpu || cells == 64)) return true;
    }
    return false;
}

// Two blocks on a multiprocessor hide each other's writing.
int64_t choose_stages(const CellSizes& sizes, const Target& target) {
    const bool pairs = sizes.blocks() > target.multiprocessors && sizes.shared_bytes(2) <= target.half_shared_bytes();
    int64_t stages = std::clamp<int64_t>(sizes.octets() / sizes.chunk_octets(), 2, 6);
    while (sizes.shared_bytes(stages) > (pairs ? target.half_shared_bytes() : target.shared_bytes)) stages--;
    return stages;
}

Kernel convolution_kernel(const CellSizes& sizes, const Target& target) {
    constexpr int staging_threads = 256;
    const int64_t filter_octets = sizes.filter_blocks() * block_filters * sizes.octets();
    const auto image_blocks = [&](int64_t for_each_multiprocessor) {
        const int64_t needed = ceil_div(sizes.octets() / 2 * sizes.phases() * sizes.image_cells(), staging_threads);
        return ceil_div(needed, ceil_div(needed * sizes.images, for_each_multiprocessor * target.multiprocessors));
    };
    const int64_t maxima_count = image_blocks(32);

    int64_t scratch_bytes = 0;
    const auto take = [&](int64_t bytes) { return take_scratch(scratch_bytes, bytes); };
    const Parameter images = take(sizes.octets() * sizes.phases() * sizes.plane_cells() * cell_bytes);
    const Parameter filters = take(filter_octets * sizes.taps() * cell_bytes);
    const Parameter maxima = take(sizes.images * maxima_count * 4), units = take(sizes.images * 4);

    Source source;
    source.line(sizes.down.definition("Down")).line(sizes.across.definition("Across"));
    source.set("IMAGES", sizes.images).set("CHANNELS", sizes.channels).set("FILTERS", sizes.filters);
    source.set("OCTETS", sizes.octets()).set("PLANE_CELLS", sizes.plane_cells());

    std::vector<Launch> launches;
    for (const bool rescales : {false, true}) {
        const int64_t each = rescales ? image_blocks(2) : maxima_count;
        Source staging = source;
        staging.set("THREADS", staging_threads).set("RESCALES", rescales);
        staging.set("IMAGE_BLOCKS", each).set("MAXIMA", maxima_count);
        Launch& launch = launches.emplace_back(staging.launch("stage_convolution", staging_threads));
        launch.blocks[0] = sizes.images * each + (rescales ? 0 : each + ceil_div(filter_octets, staging_threads));
        launch.parameters = {input(Convolution::x), input(Convolution::weight), images, filters, maxima, units};
    }

    const int64_t stages = choose_stages(sizes, target);
    source.set("BLOCK_CELLS", sizes.block_cells).set("CHUNK_OCTETS", sizes.chunk_octets()).set("STAGES", stages);
    source.set("STRIPS", sizes.strips()).set("STRIP_CELLS", sizes.strip_cells());
    source.line(print_wgmma_from_shared(static_cast<int>(sizes.block_cells), false));
    Launch& product = launches.emplace_back(source.launch("convolve", 128, sizes.shared_bytes(stages)));
    product.blocks[0] = sizes.blocks();
    product.parameters = {images, filters, units, output(0)};
    return {"convolve", scratch_bytes, launches};
}

}  // namespace

std::optional<Kernel> select_convolution(const Node& node, const Target& target) {
    constexpr int64_t least_channels = 16, most_taps = 25, most_count = 1 << 29;
    const Convolution& op = *node.as<Convolution>();
    const TensorType& weight = node.inputs[Convolution::weight].type;
    if (weight.format != Format::f16 || weight.layout != Layout::plain || op.groups > 1 || op.axes.size() > 2)
        return std::nullopt;
    CellSizes sizes = {{op.axes.size() == 2 ? op.axes[0] : Convolution::Axis{1, 1}},
                       {op.axes.back()},
                       node.inputs[Convolution::x].type.size(0),
                       op.channels,
                       weight.size(0)};
    if (op.channels < least_channels || sizes.filters < block_filters / 2 || sizes.taps() > most_taps)
        return std::nullopt;
    if (!choose_block_cells(sizes, target)) return std::nullopt;
    // The kernels count these in 32 bits.
    const int64_t image_items = sizes.octets() * sizes.phases() * sizes.image_cells();
    if (std::max({sizes.plane_cells(), image_items, sizes.filters * sizes.octets(), sizes.blocks()}) > most_count)
        return std::nullopt;
    return convolution_kernel(sizes, target);
}

}  // namespace skiff::cuda
