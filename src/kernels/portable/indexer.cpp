// The lightning indexer. The step's tokens are taken a slab at a time: one launch leaves a slab's scores in the
// scratch, and RadixSelect chooses among them. Every slab runs the same programs, which pass its first token along in
// two words of the scratch.
#include <algorithm>
#include <cmath>

#include "kernels/portable/kernels.h"
#include "kernels/portable/matrix.h"
#include "kernels/portable/planes.h"
#include "kernels/portable/radix_select.h"
#include "kernels/tile.h"

namespace skiff::portable {
namespace {

using op::Indexer;

constexpr int band_rows = 4 * tile_size;  // the heads of a few tokens, a tile for each subgroup
constexpr int step_keys = 2 * tile_size;
constexpr int product_stride = step_keys + 8;  // the padding spreads rows over memory banks
static_assert(Indexer::max_heads <= band_rows);

constexpr int slab_to_score = 0, slab_to_select = 1, first_score = 4;

struct Slabs {
    int64_t stride;  // of a token's scores
    int64_t tokens;
    int64_t count;

    int64_t end_word() const { return first_score + tokens * stride; }
};

Slabs slabs_for(const Indexer& op, const Job& job) {
    constexpr int64_t scores_per_unit = 1 << 19;
    const auto longest =
        static_cast<uint64_t>(std::min(op.most_entries(job.node.inputs, job.bounds), op::TopK::max_width));
    const auto stride = static_cast<int64_t>(std::bit_ceil(longest));
    const int64_t all = std::max<int64_t>(job.output().shape[0].bound(job.bounds), 1);
    const int64_t count = ceil_div(all, std::max<int64_t>(job.gpu.compute_units * scores_per_unit / stride, 1));
    return {stride, ceil_div(all, count), count};
}

// Reads the slab's first token from one word, and leaves that plus `advance` in the other.
U32 pass_slab_along(const Slabs& slabs, const Output<F32>& scratch, int from, int to, int64_t advance) {
    if (slabs.count == 1) return 0;
    const U32 first = bits_of(scratch[from]);
    when(workgroup_index() == 0 && workgroup_id(2) == 0 && invocation() == 0,
         [&] { scratch[to] = float_from_bits(first + advance); });
    return first;
}

// A workgroup scores a band of tokens against every few steps of their keys.
class ScoreKernel {
public:
    ScoreKernel(const Indexer& op, const Job& job, const Slabs& slabs)
        : op_(op),
          job_(job),
          slabs_(slabs),
          heads_(static_cast<int>(job.input(Indexer::queries).size(1))),
          band_tokens_(band_rows / heads_),
          runs_(static_cast<int>(ceil_div(job.input(Indexer::queries).width(), run_length))),
          stride_(runs_ * run_length / 2 + 4),
          launch_(job, "indexer_scores", 4 * job.gpu.subgroup_size),
          queries_(launch_, job, Indexer::queries),
          keys_(launch_, job, Indexer::keys),
          given_weights_(launch_.optional_input<F32>(Indexer::weights)),
          sequences_(launch_, job, Indexer::sequences),
          page_table_(launch_.input<U32>(Indexer::page_table)),
          scratch_(launch_.bind<Output<F32>>({Argument::scratch})),
          query_words_(is_exact() ? 4 : band_rows * stride_),
          key_words_(is_exact() ? 4 : step_keys * stride_),
          products_(band_rows * product_stride),
          weights_(band_rows) {}

    PortableLaunch record() {
        const U32 slab = pass_slab_along(slabs_, scratch_, slab_to_score, slab_to_select, 0);
        const U32 slab_end = min(slab + slabs_.tokens, launch_.real_size(job_.output().shape[0]));
        const U32 begin = slab + workgroup_index() * band_tokens_, end = min(begin + band_tokens_, slab_end);
        when(begin < end, [&] {
            stage_queries(begin, end);
            barrier();
            std::vector<FactorTile> query_tiles;
            for (int run = 0; run < runs_ && !is_exact(); run++)
                query_tiles.emplace_back(FactorTile::left, query_words_, own_row() * stride_ + run * run_length / 2,
                                         stride_);
            loop(sequences_.sequence_of(begin), sequences_.sequence_of(end - 1) + 1, 1,
                 [&](U32 sequence) { score_sequence(query_tiles, slab, begin, end, sequence); });
        });
        const int64_t bands = ceil_div(slabs_.tokens, band_tokens_);
        const int64_t splits = std::min(8 * job_.gpu.compute_units / bands, slabs_.stride / (2 * step_keys));
        return launch_.finish(bands, static_cast<int>(std::max<int64_t>(splits, 1)));
    }

private:
    // Without tiles, for keys that f16 would round and where workgroup memory is short.
    bool is_exact() const {
        const int64_t words = (band_rows + step_keys) * stride_ + band_rows * (product_stride + 2);
        return job_.input(Indexer::keys).format == Format::f32 || 4 * words > job_.gpu.workgroup_memory_bytes;
    }
    static U32 own_row() { return invocation() / subgroup_size() * tile_size; }

    void store_halves(const Shared<U32>& words, U32 row, U32 run, const Halves& halves) const {
        for (int i = 0; i < run_length / 2; i += 4)
            words.store4(row * stride_ + run * (run_length / 2) + i, four_of(halves, i));
    }

    // A head is divided by a power of two so that f16 cannot overflow, and its weight makes up for that.
    void stage_queries(U32 begin, U32 end) const {
        loop(invocation(), band_rows, workgroup_size(), [&](U32 row) {
            const Index head = Index(begin) * heads_ + min(row, (end - begin) * heads_ - 1);
            const F32 weight = given_weights_ ? (*given_weights_)[head] : 1;
            if (is_exact()) return weights_[row] = weight;
            F32 largest = 0;
            for (int run = 0; run < runs_; run++)
                for (const F32 value : queries_.load(head, run * run_length)) largest = max(largest, abs(value));
            const U32 unit = (max(bits_of(largest) >> 23, 15) - 14) << 23;
            weights_[row] = weight * float_from_bits(unit);
            loop(0, runs_, 1, [&](U32 run) {
                Run values = queries_.load(head, run * run_length);
                for (F32& value : values) value = value * float_from_bits((254 << 23) - unit);
                store_halves(query_words_, row, run, to_halves(values));
            });
        });
    }

    using KeyRow = std::function<Index(U32 key)>;

    void multiply_tiles(const std::vector<FactorTile>& query_tiles, const KeyRow& key_row) const {
        loop(invocation(), step_keys * runs_, workgroup_size(), [&](U32 item) {
            store_halves(key_words_, item / runs_, item % runs_,
                         keys_.load_halves(key_row(item / runs_), item % runs_ * run_length));
        });
        barrier();
        for (int key = 0; key < step_keys; key += tile_size) {
            const SumTile sum;
            for (int run = 0; run < runs_; run++)
                sum.multiply_add(query_tiles[run], FactorTile(FactorTile::right, key_words_,
                                                              key * stride_ + run * run_length / 2, stride_));
            sum.store(products_, own_row() * product_stride + key, product_stride);
        }
    }

    void multiply_exactly(U32 begin, U32 end, const KeyRow& key_row) const {
        barrier();
        loop(invocation(), band_tokens_ * heads_ * step_keys, workgroup_size(), [&](U32 item) {
            const U32 row = item / step_keys, key = item % step_keys;
            const Index head = Index(begin) * heads_ + min(row, (end - begin) * heads_ - 1);
            Var<F32> sum(0);
            loop(0, keys_.width(), run_length, [&](U32 column) {
                const Run query = queries_.load(head, column), stored = keys_.load(key_row(key), column);
                for (int i = 0; i < run_length; i++) sum = fma(query[i], stored[i], sum);
            });
            products_[row * product_stride + key] = sum;
        });
    }

    void score_sequence(const std::vector<FactorTile>& query_tiles, U32 slab, U32 begin, U32 end, U32 sequence) const {
        const Four<U32> span = sequences_.span(sequence);
        const U32 first = max(begin, span[0]), last = min(end, span[0] + span[1]);
        const U32 last_position = span[2] - (span[0] + span[1] - last) - 1;
        const U32 visible = choose(first < last, min((last_position + 1) / op_.tokens_per_entry, slabs_.stride), 0);
        loop(workgroup_id(2) * step_keys, visible, workgroup_count(2) * step_keys, [&](U32 first_key) {
            const KeyRow key_row = [&](U32 key) {
                return slot_of(page_table_, span[3], min(first_key + key, visible - 1));
            };
            if (is_exact())
                multiply_exactly(begin, end, key_row);
            else
                multiply_tiles(query_tiles, key_row);
            barrier();
            sum_heads([&](U32 token, U32 key, F32 score) {
                when(begin + token >= first && begin + token < last && first_key + key < visible, [&] {
                    scratch_[Index(begin + token - slab) * slabs_.stride + (first_key + key + first_score)] = score;
                });
            });
        });
    }

    // Where there are few tokens, a team shares each sum.
    void sum_heads(const std::function<void(U32 token, U32 key, F32 score)>& write) const {
        const int sums = band_tokens_ * step_keys;
        const auto team_size = static_cast<int>(std::bit_floor<unsigned>(std::max(workgroup_size() / sums, 1)));
        const U32 member = invocation() % team_size;
        loop(0, sums, workgroup_size() / team_size, [&](U32 first) {
            const U32 item = first + invocation() / team_size, key = item % step_keys;
            const U32 token = min(item / step_keys, band_tokens_ - 1);
            Var<F32> sum(0);
            loop(token * heads_ + member, (token + 1) * heads_, team_size,
                 [&](U32 row) { sum = fma(max(products_[row * product_stride + key], F32(0)), weights_[row], sum); });
            const F32 score = team_size > 1 ? team_reduce(Reduction::sum, team_size, sum) : sum.get();
            when(member == 0 && item < sums, [&] { write(token, key, score); });
        });
    }

    const Indexer& op_;
    const Job& job_;
    const Slabs& slabs_;
    int heads_, band_tokens_, runs_, stride_;
    Launch launch_;
    Matrix queries_, keys_;
    std::optional<Input<F32>> given_weights_;
    SequenceTable sequences_;
    Input<U32> page_table_;
    Output<F32> scratch_;
    Shared<U32> query_words_, key_words_;
    Shared<F32> products_, weights_;
};

SelectedRow scored_row(const Indexer& op, const Job& job, const Slabs& slabs, Launch& launch,
                       const Output<F32>& scratch, U32 row) {
    const SequenceTable sequences(launch, job, Indexer::sequences);
    const auto entries = launch.bind<Output<I32>>({Argument::output, Indexer::entries});
    const auto scores = launch.bind<Output<F32>>({Argument::output, Indexer::scores});
    const U32 token = pass_slab_along(slabs, scratch, slab_to_select, slab_to_score, slabs.tokens) + row;
    const Bool exists = row < slabs.tokens && token < launch.real_size(job.output().shape[0]);
    Var<U32> length(0);
    when(exists, [&] { length = min((sequences.locate(token).position + 1) / op.tokens_per_entry, slabs.stride); });
    const Index first = Index(row) * slabs.stride + first_score, first_result = Index(token) * op.k;
    const auto write = [=](U32 result, U32 place, F32 score) {
        entries[first_result + result] = I32(place);
        scores[first_result + result] = score;
    };
    return {exists, length, [=](U32 place) { return scratch[first + place].get(); }, write,
            [=](U32 result) { write(result, U32(I32(-1)), -INFINITY); }};
}

}  // namespace

int64_t scratch_bytes(const Indexer& op, const Job& job) {
    const Slabs slabs = slabs_for(op, job);
    return 4 * (slabs.end_word() + RadixSelect(job, slabs.tokens, slabs.stride, op.k).scratch_words());
}

Launches build(const Indexer& op, const Job& job) {
    const Slabs slabs = slabs_for(op, job);
    Launches all;
    if (slabs.count > 1) {
        Launch launch(job, "indexer_start", job.gpu.subgroup_size);
        const auto scratch = launch.bind<Output<U32>>({Argument::scratch});
        all.push_back(launch.for_each(1, 1, [&](Index) { scratch[slab_to_score] = 0; }));
    }
    const PortableLaunch score = ScoreKernel(op, job, slabs).record();
    const Launches select = RadixSelect(job, slabs.tokens, slabs.stride, op.k)
                                .launches(slabs.end_word(), [&](Launch& launch, const Output<F32>* scratch, U32 row) {
                                    return scored_row(op, job, slabs, launch, *scratch, row);
                                });
    for (int64_t slab = 0; slab < slabs.count; slab++) {
        all.push_back(score);
        all.insert(all.end(), select.begin(), select.end());
    }
    return all;
}

}  // namespace skiff::portable
