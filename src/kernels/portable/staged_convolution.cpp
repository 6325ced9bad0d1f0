// Convolution with f16 filters, as an implicit product on matrix tiles.
//
// Images and filters are first copied to the scratch with each 16 channels together, as a run of f16. A window's
// element for a run of channels is then two wide loads, and a step of the product is one tap of a few such runs.
#include <algorithm>

#include "kernels/portable/convolution.h"
#include "kernels/portable/matrix.h"
#include "kernels/tile.h"

namespace skiff::portable {
namespace {

using op::Convolution;

// A workgroup's block of the result. Each subgroup has all of its filters, and two tiles of its places.
constexpr int block_filters = 4 * tile_size, block_subgroups = 4, own_places = 2 * tile_size;
constexpr int block_places = block_subgroups * own_places;
constexpr int staging_group_size = 128, measured_elements = 32 * staging_group_size;  // by one workgroup
constexpr int64_t most_staged_taps = 9;  // an invocation holds them all, for a run of channels

constexpr int step_stride(int runs) { return runs * run_words + 4; }  // the padding spreads rows over memory banks
constexpr int block_words(int runs) { return (block_filters + block_places) * step_stride(runs); }

// The scratch has the largest finite magnitude in each piece of each image, each image's unit, and then:
//   images    [image][run][pixel][run_words], with one more pixel of zeros that stands for the padding
//   filters   [run][tap][filter][run_words]
struct StagedSizes {
    int64_t images, pixels, taps, filters, pieces;
    int step_runs;
    int64_t runs;

    StagedSizes(const Convolution& op, const Job& job)
        : images(job.output().size(0)),
          pixels(job.input(Convolution::x).width() / op.channels),
          taps(job.input(Convolution::weight).width() / op.channels),
          filters(filter_count(job)),
          pieces(ceil_div(job.input(Convolution::x).width(), measured_elements)),
          step_runs(op.channels % (4 * run_length) == 0 && 4 * block_words(4) <= job.gpu.workgroup_memory_bytes ? 4
                                                                                                                : 2),
          runs(round_up(ceil_div(op.channels, run_length), step_runs)) {}

    int64_t run_pitch() const { return (pixels + 1) * run_words; }
    static Argument after(const Argument& part, int64_t words) {
        return {Argument::scratch, 0, part.offset + round_up(4 * words, tensor_alignment)};
    }
    static Argument maxima_place() { return {Argument::scratch}; }
    Argument units_place() const { return after(maxima_place(), images * pieces); }
    Argument images_place() const { return after(units_place(), images); }
    Argument filters_place() const { return after(images_place(), images * runs * run_pitch()); }
    int64_t bytes() const { return after(filters_place(), runs * taps * filters * run_words).offset; }
};

PortableLaunch measure_images(const StagedSizes& sizes, const Job& job) {
    Launch launch(job, "measure_images", staging_group_size);
    const Input<F32> x = launch.input<F32>(Convolution::x);
    const auto maxima = launch.bind<Output<F32>>(StagedSizes::maxima_place());
    const int64_t width = job.input(Convolution::x).width();
    const U32 piece = workgroup_index();
    when(piece < sizes.images * sizes.pieces, [&] {
        const Index image = Index(piece / sizes.pieces) * width;
        const U32 first = piece % sizes.pieces * measured_elements + invocation();
        F32 largest = 0;
        for (int i = 0; i < measured_elements; i += staging_group_size)
            largest = max(largest, finite_magnitude(x[image + min(first + i, width - 1)]));
        largest = team_reduce(Reduction::max, staging_group_size, largest);
        when(invocation() == 0, [&] { maxima[piece] = largest; });
    });
    return launch.finish(sizes.images * sizes.pieces);
}

void store_run(const Output<U32>& words, Index position, const Run& values) {
    const Halves halves = to_halves(values);
    for (int i = 0; i < run_words; i += 4) words.store4(position + i, four_of(halves, i));
}

// An invocation for each run of each pixel.
PortableLaunch stage_images(const Convolution& op, const StagedSizes& sizes, const Job& job) {
    Launch launch(job, "stage_images", staging_group_size);
    const Input<F32> x = launch.input<F32>(Convolution::x);
    const auto maxima = launch.bind<Input<F32>>(StagedSizes::maxima_place());
    const auto units = launch.bind<Output<F32>>(sizes.units_place());
    const auto staged = launch.bind<Output<U32>>(sizes.images_place());
    const int64_t items = sizes.runs * (sizes.pixels + 1), groups = ceil_div(items, staging_group_size);
    when(workgroup_index() < sizes.images * groups, [&] {
        const U32 image = workgroup_index() / groups;
        const U32 item = workgroup_index() % groups * staging_group_size + invocation();
        const U32 run = item / (sizes.pixels + 1), pixel = item % (sizes.pixels + 1);
        Run values;
        for (int i = 0; i < run_length; i++) {
            const U32 channel = run * run_length + i;
            const Bool is_real = channel < op.channels && pixel < sizes.pixels;
            const U32 position = choose(is_real, channel * sizes.pixels + pixel, U32(0));
            values.push_back(choose(is_real, x[Index(image) * (op.channels * sizes.pixels) + position], F32(0)));
        }
        Var<F32> largest(0);
        loop(invocation(), sizes.pieces, staging_group_size,
             [&](U32 piece) { largest = max(largest, maxima[Index(image) * sizes.pieces + piece]); });
        const F32 unit = unit_for(team_reduce(Reduction::max, staging_group_size, largest));
        for (F32& value : values) value = value * inverse_of_unit(unit);
        when(item == 0, [&] { units[image] = unit; });
        when(item < items, [&] { store_run(staged, (Index(image) * items + item) * run_words, values); });
    });
    return launch.finish(sizes.images * groups);
}

// An invocation for each run of each filter, with all its taps.
PortableLaunch stage_filters(const StagedSizes& sizes, const Job& job) {
    Launch launch(job, "stage_filters", staging_group_size);
    const Matrix weight(launch, job, Convolution::weight);
    const auto staged = launch.bind<Output<U32>>(sizes.filters_place());
    return launch.for_each(sizes.runs, sizes.filters, [&](Index item) {
        const U32 run = U32(item / sizes.filters), filter = U32(item % sizes.filters);
        Run columns;
        for (int64_t i = 0; i < sizes.taps; i++)
            for (const F32 value : weight.load_or_zeros(true, filter, (run * sizes.taps + i) * run_length))
                columns.push_back(value);
        for (int64_t tap = 0; tap < sizes.taps; tap++) {
            Run channels;
            for (int i = 0; i < run_length; i++) channels.push_back(columns[i * sizes.taps + tap]);
            store_run(staged, ((Index(run) * sizes.taps + tap) * sizes.filters + filter) * run_words, channels);
        }
    });
}

class StagedProduct {
public:
    StagedProduct(const Convolution& op, const StagedSizes& sizes, const Job& job)
        : op_(op),
          sizes_(sizes),
          places_(place_count(job)),
          stride_(step_stride(sizes.step_runs)),
          launch_(job, "staged_convolution", block_subgroups * job.gpu.subgroup_size),
          units_(launch_.bind<Input<F32>>(sizes.units_place())),
          images_(launch_.bind<Input<U32>>(sizes.images_place())),
          filters_(launch_.bind<Input<U32>>(sizes.filters_place())),
          output_(launch_.output()),
          block_(block_words(sizes.step_runs)) {}

    // Places are counted through all images. Neighbouring workgroups share theirs.
    PortableLaunch record() {
        const int64_t filter_blocks = ceil_div(sizes_.filters, block_filters);
        const int64_t blocks = filter_blocks * ceil_div(all_places(), block_places);
        when(workgroup_index() < blocks, [&] {
            const U32 first_filter = workgroup_index() % filter_blocks * block_filters;
            const U32 first_place = workgroup_index() / filter_blocks * block_places;
            const std::vector<SumTile> sums(2 * block_filters / tile_size);
            accumulate(first_filter, first_place, sums);
            write(first_filter, first_place, sums);
        });
        return launch_.finish(blocks);
    }

private:
    int64_t all_places() const { return sizes_.images * places_; }
    static U32 own_subgroup() { return invocation() / subgroup_size(); }

    // A pass of the workgroup moves a run of so many rows, four words for each invocation. Eight neighbours take
    // different rows, and so different banks.
    static int pass_rows() { return workgroup_size() / 2; }
    static U32 own_row(int first) { return invocation() / 16 * 8 + invocation() % 8 + first; }
    static U32 own_word() { return invocation() / 8 % 2 * 4; }

    // This invocation's part of a step: the filters' rows and then the places', each run by run.
    void fetch(U32 first_filter, U32 first_place, U32 step, const Array<U32>& held) const {
        const U32 first_run = step / sizes_.taps * sizes_.step_runs, tap = step % sizes_.taps;
        int at = 0;
        const auto hold_runs = [&](const Input<U32>& source, Index start, int64_t pitch) {
            for (int run = 0; run < sizes_.step_runs; run++)
                for (const U32 word : source.load4(start + Index(first_run + run) * pitch + own_word()))
                    held[at++] = word;
        };
        for (int row = 0; row < block_filters; row += pass_rows()) {
            const U32 filter = min(first_filter + own_row(row), sizes_.filters - 1);
            hold_runs(filters_, Index(tap * sizes_.filters + filter) * run_words,
                      sizes_.taps * sizes_.filters * run_words);
        }
        for (int row = 0; row < block_places; row += pass_rows()) {
            const U32 place = min(first_place + own_row(row), all_places() - 1);
            const auto [pixel, is_inside] = Window(op_, place % places_).at(tap);
            const Index image = Index(place / places_) * (sizes_.runs * sizes_.run_pitch());
            hold_runs(images_, image + Index(choose(is_inside, pixel, U32(sizes_.pixels))) * run_words,
                      sizes_.run_pitch());
        }
    }

    // Loads run a step ahead of their use. The taps of a run follow each other, since they mostly read the same pixels.
    void accumulate(U32 first_filter, U32 first_place, const std::vector<SumTile>& sums) const {
        constexpr int rows = block_filters + block_places;
        const int64_t steps = sizes_.runs / sizes_.step_runs * sizes_.taps;
        const Array<U32> held(rows / pass_rows() * sizes_.step_runs * 4, 0);
        fetch(first_filter, first_place, 0, held);
        loop(0, steps, 1, [&](U32 step) {
            int at = 0;
            for (int row = 0; row < rows; row += pass_rows())
                for (int run = 0; run < sizes_.step_runs; run++, at += 4)
                    block_.store4(own_row(row) * stride_ + own_word() + run * run_words,
                                  {held[at], held[at + 1], held[at + 2], held[at + 3]});
            barrier();
            fetch(first_filter, first_place, min(step + 1, steps - 1), held);
            multiply(sums);
            barrier();
        });
    }

    void multiply(const std::vector<SumTile>& sums) const {
        const U32 places = (own_subgroup() * own_places + block_filters) * stride_;
        for (int start = 0; start < sizes_.step_runs * run_words; start += run_words) {
            const std::array right = {
                FactorTile(FactorTile::right, block_, places + start, stride_),
                FactorTile(FactorTile::right, block_, places + (start + tile_size * stride_), stride_)};
            for (int t = 0; t < block_filters / tile_size; t++) {
                const FactorTile left(FactorTile::left, block_, start + t * tile_size * stride_, stride_);
                for (int h = 0; h < 2; h++) sums[2 * t + h].multiply_add(left, right[h]);
            }
        }
    }

    // Through workgroup memory, so that neighbouring lanes write neighbouring places.
    void write(U32 first_filter, U32 first_place, const std::vector<SumTile>& sums) const {
        constexpr int stride = own_places + 8;
        static_assert(block_subgroups * tile_size * stride <= block_words(2));
        const U32 lane = invocation() % subgroup_size(), own = own_subgroup() * (tile_size * stride);
        for (int t = 0; t < block_filters / tile_size; t++) {
            for (int h = 0; h < 2; h++) sums[2 * t + h].store(block_, own + h * tile_size, stride);
            barrier();
            for (int column = 0; column < own_places; column += subgroup_size()) {
                const U32 place = first_place + own_subgroup() * own_places + lane + column;
                when(place < all_places(), [&] {
                    const F32 unit = units_[place / places_];
                    const Index start = Index(place / places_) * (sizes_.filters * places_) + place % places_;
                    for (int row = 0; row < tile_size; row++) {
                        const U32 filter = first_filter + (t * tile_size + row);
                        const F32 sum = float_from_bits(block_[own + lane + (row * stride + column)]);
                        when(filter < sizes_.filters, [&] { output_[start + Index(filter) * places_] = sum * unit; });
                    }
                });
            }
            barrier();
        }
    }

    const Convolution& op_;
    const StagedSizes& sizes_;
    int64_t places_;
    int stride_;
    Launch launch_;
    Input<F32> units_;
    Input<U32> images_, filters_;
    Output<F32> output_;
    Shared<U32> block_;  // a step's filters and then its places; at the end, sums
};

}  // namespace

bool convolves_staged(const Convolution& op, const Job& job) {
    const TensorType& weight = job.input(Convolution::weight);
    const bool suits_gpu = job.gpu.matrix_tiles && !job.gpu.plain_weights && job.gpu.subgroup_size >= 16 &&
                           job.gpu.subgroup_size <= own_places;
    return suits_gpu && weight.format == Format::f16 && op.groups == 1 && op.channels >= run_length &&
           filter_count(job) >= block_filters / 2 && weight.width() / op.channels <= most_staged_taps;
}

int64_t staged_convolution_bytes(const Convolution& op, const Job& job) { return StagedSizes(op, job).bytes(); }

Launches convolve_staged(const Convolution& op, const Job& job) {
    const StagedSizes sizes(op, job);
    return {measure_images(sizes, job), stage_images(op, sizes, job), stage_filters(sizes, job),
            StagedProduct(op, sizes, job).record()};
}

}  // namespace skiff::portable
