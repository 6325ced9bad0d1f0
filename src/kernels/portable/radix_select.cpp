// Values become unsigned ranks, and each pass counts the ranks by one more digit to learn that digit of the k-th
// largest. There are no atomics: every invocation has counters of its own. A workgroup takes a whole row, or with few
// long rows a chunk of one. Each pass is then a launch, and leaves its chunks' counts in the scratch.
#include "kernels/portable/radix_select.h"

#include <algorithm>
#include <cmath>

#include "kernels/portable/kernels.h"

namespace skiff::portable {
namespace {

constexpr int digit_bits = 4, digit_values = 1 << digit_bits, passes = 32 / digit_bits;

using Counts = std::vector<F32>;  // by digit; exact, since rows are no longer than 2^24

// Orders as TopK does. It uses no float arithmetic, in which a device may take subnormals for zero.
U32 rank_of(F32 value) {
    const U32 magnitude = bits_of(value) & 0x7fffffff;
    const U32 bits = choose(magnitude > 0x7f800000, U32(0xff800000u), choose(magnitude == 0, 0, bits_of(value)));
    return bits ^ choose((bits >> 31) == 0, U32(0x80000000u), U32(0xffffffffu));
}

class Selection {
public:
    Selection(const SelectedRow& row, int64_t k, U32 begin, U32 end)
        : row_(row), begin_(begin), end_(end), counters_(digit_values * workgroup_size()), ties_(F32(k)) {}

    // Of the chunk's ranks that begin with the known digits.
    Counts count(U32 pass) const {
        constexpr int unrolled = 4;
        const U32 shift = 32 - digit_bits - pass * digit_bits;
        for (int digit = 0; digit < digit_values; digit++) counter(digit) = 0;
        loop(begin_ + invocation(), end_, unrolled * workgroup_size(), [&](U32 first) {
            std::vector<U32> ranks;
            ranks.reserve(unrolled);
            for (int i = 0; i < unrolled; i++)
                ranks.push_back(rank_of(row_.value(min(first + i * workgroup_size(), end_ - 1))) >> shift);
            for (int i = 0; i < unrolled; i++)
                when(first + i * workgroup_size() < end_ && (ranks[i] >> digit_bits) == threshold_,
                     [&] { counter(ranks[i] % digit_values) += 1; });
        });
        Counts counts;
        for (int digit = 0; digit < digit_values; digit++) counts.emplace_back(counter(digit).get());
        team_reduce(Reduction::sum, workgroup_size(), counts);
        return counts;
    }

    // Takes the counts of the whole row, perhaps followed by those of the chunks before this one.
    void learn_digit(const Counts& counts) const {
        const F32 wanted = ties_;
        F32 higher = 0;
        U32 found = 0;
        for (int digit = digit_values - 1; digit >= 0; digit--) {
            const Bool reached = higher < wanted;
            higher = higher + counts[digit];
            const Bool taken = higher < wanted;
            found = choose(reached, U32(digit), found);
            ties_ += choose(taken, -counts[digit], 0);
            if (counts.size() == digit_values) continue;
            earlier_above_ += choose(taken, counts[digit_values + digit], 0);
            earlier_ties_ = choose(reached, counts[digit_values + digit], earlier_ties_);
        }
        threshold_ = threshold_.get() << digit_bits | found;
    }

    // Each invocation takes a run of places, and learns from a prefix sum where its results go.
    void write() const {
        const U32 run = ceil_div(end_ - begin_, workgroup_size()), ties = U32(ties_.get());
        const U32 first = begin_ + invocation() * run, last = min(first + run, end_);
        Var<U32> above(0), equal(0);
        loop(first, last, 1, [&](U32 place) {
            const U32 rank = rank_of(row_.value(place));
            above += choose(rank > threshold_, U32(1), U32(0));
            equal += choose(rank == threshold_, U32(1), U32(0));
        });
        above = sum_before(above, 0) + U32(earlier_above_.get());
        equal = sum_before(equal, 1) + U32(earlier_ties_.get());
        loop(first, last, 1, [&](U32 place) {
            const F32 value = row_.value(place);
            const U32 rank = rank_of(value);
            when(rank > threshold_ || (rank == threshold_ && equal < ties),
                 [&] { row_.write(above + min(equal, ties), place, value); });
            above += choose(rank > threshold_, U32(1), U32(0));
            equal += choose(rank == threshold_, U32(1), U32(0));
        });
    }

private:
    Ref<U32> counter(U32 digit) const { return counters_[digit * workgroup_size() + invocation()]; }

    // Over the invocations before this one. It borrows one digit's counters.
    U32 sum_before(U32 own, int digit) const {
        U32 sum = own;
        for (int distance = 1; distance < workgroup_size(); distance *= 2) {
            counter(digit) = sum;
            barrier();
            const U32 other = counters_[max(invocation(), distance) - distance + digit * workgroup_size()];
            sum = sum + choose(invocation() >= distance, other, 0);
            barrier();
        }
        return sum - own;
    }

    const SelectedRow& row_;
    U32 begin_, end_;
    Shared<U32> counters_;
    Var<U32> threshold_{0};                        // the known digits
    Var<F32> ties_;                                // how many ranks that begin with them are to be taken
    Var<F32> earlier_above_{0}, earlier_ties_{0};  // in the chunks before this one
};

}  // namespace

RadixSelect::RadixSelect(const Job& job, int64_t rows, int64_t longest, int64_t k) : job_(job), rows_(rows), k_(k) {
    constexpr int64_t longest_whole = 16384, shortest_chunk = 2048, most_chunks = 64;
    const int64_t wanted = std::min(longest / shortest_chunk, 2 * job.gpu.compute_units / std::max<int64_t>(rows, 1));
    chunks_ = longest <= longest_whole ? 1 : std::clamp<int64_t>(wanted, 1, most_chunks);
}

int64_t RadixSelect::scratch_words() const { return chunks_ == 1 ? 0 : rows_ * passes * chunks_ * digit_values; }

std::vector<PortableLaunch> RadixSelect::launches(int64_t first_word, const FindRow& find_row) const {
    Launches all;
    for (int known = chunks_ == 1 ? passes : 0; known <= passes; known++)
        all.push_back(record(known, first_word, find_row));
    return all;
}

PortableLaunch RadixSelect::record(int known_digits, int64_t first_word, const FindRow& find_row) const {
    const bool is_last = known_digits == passes;
    Launch launch(job_, is_last ? "select" : "select_count", std::min(256, 8 * job_.gpu.subgroup_size));
    std::optional<Output<F32>> scratch;
    if (first_word + scratch_words() > 0) scratch = launch.bind<Output<F32>>({Argument::scratch});
    const SelectedRow row = find_row(launch, scratch ? &*scratch : nullptr, workgroup_index());
    const U32 chunk = workgroup_id(2), chunks = workgroup_count(2), size = ceil_div(row.length, chunks);
    const auto counts_at = [&](U32 pass, U32 of_chunk) {
        return Index(((workgroup_index() * passes + pass) * chunks + of_chunk) * digit_values) + first_word;
    };
    const auto stored_counts = [&](U32 pass) {
        const int kinds = is_last ? 2 * digit_values : digit_values;
        const Array<F32> sums(kinds, 0);
        loop(invocation(), chunks, workgroup_size(), [&](U32 other) {
            for (int digit = 0; digit < digit_values; digit++) {
                const F32 count = (*scratch)[counts_at(pass, other) + digit];
                sums[digit] += count;
                if (is_last) sums[digit_values + digit] += choose(other < chunk, count, 0);
            }
        });
        Counts counts;
        for (int i = 0; i < kinds; i++) counts.push_back(sums[i]);
        team_reduce(Reduction::sum, workgroup_size(), counts);
        return counts;
    };

    when(row.exists && row.length > k_, [&] {
        const Selection selection(row, k_, min(chunk * size, row.length), min((chunk + 1) * size, row.length));
        loop(0, known_digits, 1,
             [&](U32 pass) { selection.learn_digit(chunks_ == 1 ? selection.count(pass) : stored_counts(pass)); });
        if (is_last) return selection.write();
        const Counts counts = selection.count(known_digits);
        when(invocation() == 0, [&] {
            for (int digit = 0; digit < digit_values; digit++)
                (*scratch)[counts_at(known_digits, chunk) + digit] = counts[digit];
        });
    });
    if (is_last) {
        when(row.exists && row.length <= k_, [&] {
            loop(chunk * workgroup_size() + invocation(), k_, chunks * workgroup_size(), [&](U32 place) {
                when(
                    place < row.length, [&] { row.write(place, place, row.value(place)); },
                    [&] { row.write_absent(place); });
            });
        });
    }
    return launch.finish(rows_, static_cast<int>(chunks_));
}

int64_t scratch_bytes(const op::TopK& op, const Job& job) {
    return 4 * RadixSelect(job, job.output().shape[0].bound(job.bounds), job.input(op.x).width(), op.k).scratch_words();
}

Launches build(const op::TopK& op, const Job& job) {
    const int64_t width = job.input(op.x).width();
    const RadixSelect select(job, job.output().shape[0].bound(job.bounds), width, op.k);
    return select.launches(0, [&](Launch& launch, const Output<F32>*, U32 row) {
        const auto x = launch.input<F32>(op.x);
        const auto places = launch.bind<Output<U32>>({Argument::output});
        return SelectedRow{row < launch.real_size(job.output().shape[0]), width,
                           [=](U32 place) { return x[Index(row) * width + place]; },
                           [=](U32 result, U32 place, F32) { places[Index(row) * op.k + result] = place; }, [](U32) {}};
    });
}

}  // namespace skiff::portable
