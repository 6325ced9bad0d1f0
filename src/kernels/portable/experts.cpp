// Products with experts. A slot is one of a token's experts.
#include "kernels/portable/kernels.h"
#include "kernels/portable/product.h"

namespace skiff::portable {
namespace {

using op::ExpertMatMul;
static_assert(int{ExpertMatMul::x} == op::MatMul::x && int{ExpertMatMul::weight} == op::MatMul::weight);

constexpr int expert_group_size = 128, band = SquareProduct::size;

struct ExpertSizes {
    int64_t experts, rows, used, slots_per_row, most_slots;

    explicit ExpertSizes(const Job& job)
        : experts(job.input(ExpertMatMul::weight).size(0)),
          rows(job.output().width()),
          used(job.output().size(1)),
          slots_per_row(job.input(ExpertMatMul::x).rank() == 2 ? used : 1),
          most_slots(job.input(ExpertMatMul::ids).elements(job.bounds)) {}

    // Grouping costs about three passes over all experts, and a slot alone costs a pass over one.
    bool are_worth_grouping(const GpuTraits& gpu) const {
        return most_slots > 3 * experts && SquareProduct::suits(gpu);
    }
    int64_t most_bands() const { return most_slots / band + experts; }
};

U32 real_slots(Launch& launch, const Job& job) {
    return launch.real_size(job.output().shape[0]) * job.output().size(1);
}

// Adds the bias and stores.
class Results {
public:
    Results(Launch& launch, const Job& job)
        : rows_(job.output().width()),
          bias_(launch.optional_input<F32>(ExpertMatMul::bias)),
          output_(launch.output()) {}

    void store(U32 slot, U32 expert, U32 row, F32 product) const {
        output_[Index(slot) * rows_ + row] = bias_ ? product + (*bias_)[Index(expert) * rows_ + row] : product;
    }

private:
    int64_t rows_;
    std::optional<Input<F32>> bias_;
    Output<F32> output_;
};

PortableLaunch slot_product(const Job& job) {
    constexpr int team_rows = 4;
    const ExpertSizes sizes(job);
    Launch launch(job, "expert_matvec", expert_group_size);
    const Matrix x(launch, job, ExpertMatMul::x), weight(launch, job, ExpertMatMul::weight);
    const Input<U32> ids = launch.input<U32>(ExpertMatMul::ids);
    const Results results(launch, job);
    const int team_size = team_size_for(x.width()), group_rows = expert_group_size / team_size * team_rows;
    const int64_t row_groups = ceil_div(sizes.rows, group_rows);
    const U32 slots = real_slots(launch, job);

    // Workgroups with the same rows are neighbours, so that slots of one expert share them in the cache.
    when(workgroup_index() < slots * row_groups, [&] {
        const U32 slot = workgroup_index() % slots, expert = ids[slot];
        const U32 first_row = workgroup_index() / slots * group_rows + invocation() / team_size * team_rows;
        std::vector<Index> rows;
        rows.reserve(team_rows);
        for (int r = 0; r < team_rows; r++)
            rows.push_back(Index(expert) * sizes.rows + min(first_row + r, sizes.rows - 1));
        const std::vector<F32> products = team_products(job, team_size, x, {slot / sizes.slots_per_row}, weight, rows);
        for (int r = 0; r < team_rows; r++)
            when(invocation() % team_size == 0 && first_row + r < sizes.rows,
                 [&] { results.store(slot, expert, first_row + r, products[r]); });
    });
    return launch.finish(sizes.most_slots * row_groups);
}

// After the units, the scratch holds four words for each band and then the slots, sorted by expert. A band is up to
// a square's height of one expert's slots: its expert, its first place among the sorted slots, and their count.
Argument bands_of(const Job& job) { return {Argument::scratch, 0, unit_bytes(job)}; }
U32 band_count(U32 slots, int64_t experts) { return slots / band + experts; }

// A workgroup for each expert. It counts the slots of lower experts too, and so needs neither atomics nor a second
// launch to know where its own go.
PortableLaunch group_slots(const Job& job) {
    const ExpertSizes sizes(job);
    Launch launch(job, "group_by_expert", expert_group_size);
    const Input<U32> ids = launch.input<U32>(ExpertMatMul::ids);
    const auto words = launch.bind<Output<U32>>(bands_of(job));
    const Shared<U32> lower_counts(expert_group_size), own_counts(expert_group_size);
    const U32 slots = real_slots(launch, job), expert = workgroup_index();

    when(slots > 0, [&] {
        Var<U32> lower(0), own(0);
        loop(invocation(), slots, expert_group_size, [&](U32 slot) {
            const U32 id = ids[slot];
            lower += choose(id < expert, U32(1), 0);
            own += choose(id == expert, U32(1), 0);
        });
        lower_counts[invocation()] = lower;
        own_counts[invocation()] = own;
        barrier();
        Var<U32> start(0), count(0), place(0);
        loop(0, min(slots, expert_group_size), 1, [&](U32 other) {
            start += lower_counts[other];
            count += own_counts[other];
            place += choose(other < invocation(), own_counts[other].get(), 0);
        });
        const Index sorted = Index(band_count(slots, sizes.experts)) * 4 + start.get();
        when(own.get() > 0, [&] {
            loop(invocation(), slots, expert_group_size, [&](U32 slot) {
                when(ids[slot] == expert, [&] {
                    words[sorted + place.get()] = slot;
                    place += 1;
                });
            });
        });
        // These numbers ascend with the expert and leave it room enough. A band that it does not need is empty.
        const U32 first = band_count(start, 0) + expert, end = band_count(start.get() + count, 1) + expert;
        loop(first + invocation(), end, expert_group_size, [&](U32 index) {
            const U32 done = min((index - first) * band, count);
            words.store4(Index(index) * 4, {expert, start.get() + done, min(count.get() - done, band), 0});
        });
    });
    return launch.finish(sizes.experts);
}

PortableLaunch band_product(const Job& job) {
    const ExpertSizes sizes(job);
    Launch launch(job, "expert_matmul", SquareProduct::subgroups * job.gpu.subgroup_size);
    const SquareProduct square(launch, job);
    const auto words = launch.bind<Input<U32>>(bands_of(job));
    const Results results(launch, job);
    const int64_t row_squares = ceil_div(sizes.rows, SquareProduct::size);
    const U32 slots = real_slots(launch, job), bands = band_count(slots, sizes.experts);

    when(slots > 0 && workgroup_index() < bands * row_squares, [&] {
        const Four<U32> fields = words.load4(Index(workgroup_index() / row_squares) * 4);
        const U32 expert = fields[0], count = fields[2],
                  first_row = workgroup_index() % row_squares * SquareProduct::size;
        when(count > 0, [&] {
            const auto slot_at = [&](U32 i) { return words[Index(bands) * 4 + fields[1] + min(i, count - 1)]; };
            square.compute([&](U32 i) { return Index(slot_at(i) / sizes.slots_per_row); },
                           [&](U32 r) { return Index(expert) * sizes.rows + min(first_row + r, sizes.rows - 1); },
                           [&](U32 i, U32 r, F32 product) {
                               when(i < count && first_row + r < sizes.rows,
                                    [&] { results.store(slot_at(i), expert, first_row + r, product); });
                           });
        });
    });
    return launch.finish(sizes.most_bands() * row_squares);
}

}  // namespace

int64_t scratch_bytes(const ExpertMatMul& /*op*/, const Job& job) {
    const ExpertSizes sizes(job);
    return sizes.are_worth_grouping(job.gpu) ? unit_bytes(job) + 4 * (4 * sizes.most_bands() + sizes.most_slots) : 0;
}

Launches build(const ExpertMatMul& /*op*/, const Job& job) {
    if (!ExpertSizes(job).are_worth_grouping(job.gpu)) return {slot_product(job)};
    return {find_units(job, ExpertMatMul::weight), find_units(job, ExpertMatMul::x), group_slots(job),
            band_product(job)};
}

Launches build(const op::WeightedSum& /*op*/, const Job& job) {
    Launch launch(job, "weighted_sum", expert_group_size);
    const Input<F32> x = launch.input<F32>(op::WeightedSum::x), mix = launch.input<F32>(op::WeightedSum::mix);
    const auto residual = launch.optional_input<F32>(op::WeightedSum::residual);
    const Output<F32> output = launch.output();
    const int64_t width = job.output().width(), used = job.input(op::WeightedSum::mix).width();
    return {launch.for_each(job.output().shape[0], width, [&](Index element) {
        const Index first_slot = element / width * used, column = element % width;
        Var<F32> sum(residual ? (*residual)[element] : F32(0));
        loop(0, used, 1, [&](U32 u) { sum = fma(mix[first_slot + u], x[(first_slot + u) * width + column], sum); });
        output[element] = sum;
    })};
}

}  // namespace skiff::portable
