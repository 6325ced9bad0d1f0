// FlashAttention in f32, on stored blocks.
//
// A row is one head of one query. A workgroup takes a band of the rows of one sequence that share a cache head, and
// walks their pages with an online softmax. Within it, a team owns a few rows; each member scores four of a page's
// keys, and accumulates four of every 64 output columns. With few bands the pages are split among several workgroups,
// and a second launch merges their results.
#include <algorithm>
#include <limits>

#include "kernels/portable/kernels.h"
#include "kernels/portable/matrix.h"

namespace skiff::portable {
namespace {

using op::Attention;

constexpr int team_size = 16, teams = 8, group_size = teams * team_size;
constexpr int chunk = 4 * team_size;  // columns in workgroup memory at a time
constexpr int stride = chunk + 4;     // the padding spreads rows over memory banks
static_assert(chunk == page_tokens, "a page's weights take the place of a chunk of the queries");
constexpr int most_team_rows = 8, most_accumulators = 72;
constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

// The scratch of a split: the number of splits, then for each row and split a partial result.
constexpr int first_partial = 1;
constexpr int partial_maximum = 0, partial_sum = 1, partial_columns = 2;

struct Sizes {
    int64_t heads, cache_heads, sharing;  // `sharing` heads read each cache head
    int64_t value_width, value_chunks;
    int team_rows = 1;
    int64_t bands;  // an upper bound
    int splits = 1;

    int band_rows() const { return teams * team_rows; }
    int64_t partial_words() const { return partial_columns + value_width; }
};

Sizes sizes_for(const Job& job) {
    const int64_t cache_heads = job.input(Attention::keys).size(1), value_width = job.output().width();
    const int64_t heads = job.output().size(1), tokens = job.output().shape[0].bound(job.bounds);
    Sizes sizes = {heads, cache_heads, heads / cache_heads, value_width, ceil_div(value_width, chunk)};

    // Prompts get the tallest band whose accumulators stay in registers.
    const int64_t queries = job.output().shape[0].is_symbol() ? std::min(tokens, job.bounds.sequence_tokens) : tokens;
    if (queries * sizes.sharing >= 64) {
        const int64_t reduction_bytes = 2 * 4 * most_team_rows * group_size / job.gpu.subgroup_size;
        const int64_t spare_rows = (job.gpu.workgroup_memory_bytes - reduction_bytes) / (4 * stride) - page_tokens;
        const int64_t most =
            std::min<int64_t>({most_team_rows, most_accumulators / (4 * sizes.value_chunks), spare_rows / teams});
        sizes.team_rows = static_cast<int>(std::bit_floor<uint64_t>(std::max<int64_t>(most, 1)));
    }
    const int64_t sequences = job.input(Attention::sequences).shape[0].bound(job.bounds);
    sizes.bands = tokens * sizes.sharing / sizes.band_rows() + sequences;

    if (!job.gpu.reference_attention) {
        const int64_t busy = std::max<int64_t>((sizes.bands - sequences) * sizes.cache_heads, sizes.cache_heads);
        const int64_t pages = job.input(Attention::page_table).shape[0].bound(job.bounds);
        sizes.splits = static_cast<int>(std::clamp<int64_t>(std::min(4 * job.gpu.compute_units / busy, pages), 1, 64));
    }
    return sizes;
}

// What to subtract from scores before exp(). While nothing is visible, the maximum itself would give NaN.
F32 shift_for(F32 maximum) { return choose(maximum == minus_infinity, 0, maximum); }

// The factor that turns a row's accumulators into its result, given their maximum score and sum of weights.
F32 final_factor(F32 maximum, F32 sum, const std::optional<Input<F32>>& sinks, U32 head) {
    F32 kept = 1;
    if (sinks) {
        const F32 sink = (*sinks)[head], shift = shift_for(max(maximum, sink));
        kept = exp(maximum - shift);
        sum = fma(sum, kept, exp(sink - shift));
    }
    return choose(sum == 0, 0, kept / sum);
}

// A workgroup's rows. Rows count from the sequence's start, the heads of one query after another.
struct Band {
    U32 first_token, first_position, length, first_entry;  // of the sequence
    U32 cache_head;
    U32 first_row, end_row;
};

struct Row {
    Bool exists;  // past the band's end, the other fields repeat its last row
    U32 token, head, position;
};

class BandKernel {
public:
    BandKernel(const Attention& op, const Job& job, const Sizes& sizes)
        : op_(op),
          job_(job),
          sizes_(sizes),
          launch_(job, "attention", group_size),
          queries_(launch_, job, Attention::queries),
          keys_(launch_, job, Attention::keys),
          values_(op.latent_size ? keys_ : Matrix(launch_, job, Attention::values)),
          sequences_(launch_.input<U32>(Attention::sequences)),
          page_table_(launch_.input<U32>(Attention::page_table)),
          bias_(launch_.optional_input<F32>(Attention::bias)),
          slopes_(launch_.optional_input<F32>(Attention::slopes)),
          sinks_(is_split() ? std::nullopt : launch_.optional_input<F32>(Attention::sinks)),
          output_(launch_.bind<Output<F32>>({is_split() ? Argument::scratch : Argument::output})),
          by_row_(sizes.band_rows() * stride),
          by_key_(page_tokens * stride),
          team_(invocation() / team_size),
          member_(invocation() % team_size),
          maxima_(sizes.team_rows, minus_infinity),
          sums_(sizes.team_rows, 0),
          columns_(static_cast<int>(sizes.team_rows * sizes.value_chunks * 4), 0) {}

    PortableLaunch record() {
        if (is_split()) {
            const Bool is_first = workgroup_index() == 0 && workgroup_id(2) == 0 && invocation() == 0;
            when(is_first, [&] { output_[0] = F32(workgroup_count(2)); });
        }
        const U32 sequence_count = launch_.real_size(job_.input(Attention::sequences).shape[0]);
        when(sequence_count > 0, [&] {
            const Band band = find_band(sequence_count);
            when(band.first_row < band.end_row, [&] { attend(band); });
        });
        return launch_.finish(sizes_.bands * sizes_.cache_heads, sizes_.splits);
    }

private:
    bool is_split() const { return sizes_.splits > 1; }

    // Numbering each sequence's bands from here leaves room for all of them, with no prefix sum.
    U32 first_band_of(U32 sequence) const {
        return sequences_[sequence * 4] * sizes_.sharing / sizes_.band_rows() + sequence;
    }

    Band find_band(U32 sequence_count) const {
        const U32 number = workgroup_index() / sizes_.cache_heads;
        Var<U32> sequence(0);
        loop(1, sequence_count, 1, [&](U32 next) { sequence = choose(first_band_of(next) <= number, next, sequence); });
        const auto [first_token, token_count, length, first_entry] = sequences_.load4(sequence * 4);
        const U32 first_row = (number - first_band_of(sequence)) * sizes_.band_rows();
        return {.first_token = first_token,
                .first_position = length - token_count,
                .length = length,
                .first_entry = first_entry,
                .cache_head = workgroup_index() % sizes_.cache_heads,
                .first_row = first_row,
                .end_row = min(first_row + sizes_.band_rows(), token_count * sizes_.sharing)};
    }

    Row row_at(const Band& band, U32 place) const {
        const U32 row = min(band.first_row + place, band.end_row - 1), query = row / sizes_.sharing;
        return {band.first_row + place < band.end_row, band.first_token + query,
                band.cache_head * sizes_.sharing + row % sizes_.sharing, band.first_position + query};
    }

    Index tensor_row(const Row& row) const { return Index(row.token) * sizes_.heads + row.head; }
    U32 own_place(int r) const { return team_ + r * teams; }
    U32 own_key(int k) const { return member_ + k * team_size; }
    Ref<F32> column(int r, int value_chunk, int i) const {
        return columns_[(value_chunk * sizes_.team_rows + r) * 4 + i];
    }

    // Positions are signed: without a causal mask there may be more queries than keys.
    I32 first_visible(const Row& row) const { return op_.window ? max(I32(row.position) - (op_.window - 1), 0) : 0; }
    I32 end_visible(const Band& band, const Row& row) const {
        return op_.causal ? I32(row.position) + 1 : I32(band.length);
    }

    void attend(const Band& band) const {
        std::vector<Row> rows;
        rows.reserve(sizes_.team_rows);
        for (int r = 0; r < sizes_.team_rows; r++) rows.push_back(row_at(band, own_place(r)));
        const U32 first_key = U32(first_visible(row_at(band, 0)));
        const U32 end_key = U32(max(end_visible(band, row_at(band, sizes_.band_rows())), 0));

        // Splits take the pages in turn.
        loop(first_key / page_tokens + workgroup_id(2), ceil_div(end_key, page_tokens), workgroup_count(2),
             [&](U32 entry) {
                 const Index page = page_table_[band.first_entry + entry];
                 const Index page_row = (page * sizes_.cache_heads + band.cache_head) * page_tokens;
                 const U32 page_key = entry * page_tokens;
                 // Slots that no row sees may hold NaN, which a weight of zero would not cancel.
                 const auto stage_page = [&](const Matrix& cache, U32 first_column) {
                     stage(by_key_, page_tokens, [&](U32 key, U32 offset) {
                         const Bool seen = page_key + key >= first_key && page_key + key < end_key;
                         return cache.load_or_zeros(seen, page_row + key, first_column + offset);
                     });
                 };

                 const Array<F32> scores(sizes_.team_rows * 4, 0);
                 loop(0, keys_.width(), chunk, [&](U32 first_column) {
                     stage(by_row_, sizes_.band_rows(), [&](U32 place, U32 offset) {
                         return queries_.load_or_zeros(true, tensor_row(row_at(band, place)), first_column + offset);
                     });
                     stage_page(keys_, first_column);
                     barrier();
                     add_products(scores, min(keys_.width() - first_column, chunk));
                     barrier();
                 });
                 weigh(band, rows, page_key, scores);
                 for (int value_chunk = 0; value_chunk < sizes_.value_chunks; value_chunk++) {
                     stage_page(values_, value_chunk * chunk);
                     barrier();
                     add_values(value_chunk, min(end_key - page_key, page_tokens));
                     barrier();
                 }
             });
        write_rows(rows);
    }

    // Fills `rows` rows of a chunk with load(row, column within the chunk).
    static void stage(const Shared<F32>& destination, int rows, const std::function<Run(U32, U32)>& load) {
        constexpr int runs = chunk / run_length;
        loop(invocation(), rows * runs, group_size, [&](U32 item) {
            const U32 row = item / runs, offset = item % runs * run_length;
            const Run values = load(row, offset);
            for (int i = 0; i < run_length; i += 4) destination.store4(row * stride + offset + i, four_of(values, i));
        });
    }

    void add_products(const Array<F32>& scores, U32 width) const {
        loop(0, width, 4, [&](U32 offset) {
            const auto load_key = [&](int k) { return by_key_.load4(own_key(k) * stride + offset); };
            const Four<Four<F32>> keys = {load_key(0), load_key(1), load_key(2), load_key(3)};
            for (int r = 0; r < sizes_.team_rows; r++) {
                const Four<F32> query = by_row_.load4(own_place(r) * stride + offset);
                for (int k = 0; k < 4; k++) {
                    F32 score = scores[r * 4 + k];
                    for (int i = 0; i < 4; i++) score = fma(query[i], keys[k][i], score);
                    scores[r * 4 + k] = score;
                }
            }
        });
    }

    F32 score_for(const Band& band, const Row& row, U32 key, F32 product) const {
        F32 score = product * op_.scale;
        if (op_.soft_cap != 0) score = tanh(score / op_.soft_cap) * op_.soft_cap;
        Bool visible = I32(key) < end_visible(band, row);
        if (op_.window) visible = visible && I32(key) >= first_visible(row);
        if (bias_) {
            const TensorType& type = job_.input(Attention::bias);
            const Index bias_row = type.size(1) == 1 ? Index(row.token) : tensor_row(row);
            const F32 bias = (*bias_)[bias_row * type.width() + min(key, band.length - 1)];
            score = slopes_ ? fma((*slopes_)[row.head], bias, score) : score + bias;
            visible = visible && bias != minus_infinity;
        } else if (slopes_) {
            score = fma(-(*slopes_)[row.head], abs(F32(I32(row.position - key))), score);
        }
        return choose(visible, score, minus_infinity);
    }

    // One step of the online softmax. It leaves the page's weights in by_row_.
    void weigh(const Band& band, const std::vector<Row>& rows, U32 page_key, const Array<F32>& scores) const {
        std::vector<F32> maxima;
        for (int r = 0; r < sizes_.team_rows; r++) {
            maxima.push_back(maxima_[r]);
            for (int k = 0; k < 4; k++) {
                scores[r * 4 + k] = score_for(band, rows[r], page_key + own_key(k), scores[r * 4 + k]);
                maxima[r] = max(maxima[r], scores[r * 4 + k]);
            }
        }
        team_reduce(Reduction::max, team_size, maxima);
        for (int r = 0; r < sizes_.team_rows; r++) {
            const F32 shift = shift_for(maxima[r]), kept = exp(maxima_[r] - shift);
            maxima_[r] = maxima[r];
            sums_[r] *= kept;
            for (int value_chunk = 0; value_chunk < sizes_.value_chunks; value_chunk++)
                for (int i = 0; i < 4; i++) column(r, value_chunk, i) *= kept;
            for (int k = 0; k < 4; k++) {
                const F32 weight = exp(scores[r * 4 + k] - shift);
                sums_[r] += weight;
                by_row_[own_place(r) * stride + own_key(k)] = weight;
            }
        }
    }

    void add_values(int value_chunk, U32 key_count) const {
        loop(0, key_count, 4, [&](U32 key) {
            const auto load_value = [&](int k) { return by_key_.load4((key + k) * stride + member_ * 4); };
            const Four<Four<F32>> values = {load_value(0), load_value(1), load_value(2), load_value(3)};
            for (int r = 0; r < sizes_.team_rows; r++) {
                const Four<F32> weights = by_row_.load4(own_place(r) * stride + key);
                for (int i = 0; i < 4; i++) {
                    F32 sum = column(r, value_chunk, i);
                    for (int k = 0; k < 4; k++) sum = fma(weights[k], values[k][i], sum);
                    column(r, value_chunk, i) = sum;
                }
            }
        });
    }

    void write_rows(const std::vector<Row>& rows) const {
        std::vector<F32> sums;
        sums.reserve(sizes_.team_rows);
        for (int r = 0; r < sizes_.team_rows; r++) sums.push_back(sums_[r]);
        team_reduce(Reduction::sum, team_size, sums);
        for (int r = 0; r < sizes_.team_rows; r++) {
            when(rows[r].exists, [&] {
                const Index row = tensor_row(rows[r]);
                if (!is_split())
                    return write_columns(r, row * sizes_.value_width,
                                         final_factor(maxima_[r], sums[r], sinks_, rows[r].head));
                const Index partial =
                    (row * workgroup_count(2) + workgroup_id(2)) * sizes_.partial_words() + first_partial;
                when(member_ == 0, [&] {
                    output_[partial + partial_maximum] = maxima_[r];
                    output_[partial + partial_sum] = sums[r];
                });
                write_columns(r, partial + partial_columns, 1);
            });
        }
    }

    void write_columns(int r, Index start, F32 factor) const {
        for (int value_chunk = 0; value_chunk < sizes_.value_chunks; value_chunk++) {
            for (int i = 0; i < 4; i++) {
                const U32 at = member_ * 4 + (value_chunk * chunk + i);
                when(at < sizes_.value_width, [&] { output_[start + at] = column(r, value_chunk, i) * factor; });
            }
        }
    }

    const Attention& op_;
    const Job& job_;
    const Sizes& sizes_;
    Launch launch_;
    Matrix queries_, keys_, values_;
    Input<U32> sequences_, page_table_;
    std::optional<Input<F32>> bias_, slopes_, sinks_;
    Output<F32> output_;
    Shared<F32> by_row_;  // a chunk of the queries, then the weights
    Shared<F32> by_key_;  // a chunk of the keys, then of the values
    U32 team_, member_;
    Array<F32> maxima_, sums_, columns_;  // a sum covers only this member's keys
};

// One invocation for each element of the result. The sink enters here, once.
PortableLaunch merge_splits(const Job& job, const Sizes& sizes) {
    Launch launch(job, "attention_merge", 64);
    const auto partials = launch.bind<Input<F32>>({Argument::scratch});
    const auto sinks = launch.optional_input<F32>(Attention::sinks);
    const Output<F32> output = launch.output();
    return launch.for_each(job.output().shape[0], sizes.heads * sizes.value_width, [&](Index element) {
        const U32 splits = U32(partials[0]), column = U32(element % sizes.value_width);
        const Index row = element / sizes.value_width, first = row * splits * sizes.partial_words() + first_partial;
        const auto field = [&](U32 split, U32 offset) {
            return partials[first + (split * sizes.partial_words() + offset)];
        };
        Var<F32> maximum(minus_infinity), sum(0), value(0);
        loop(0, splits, 1, [&](U32 split) { maximum = max(maximum, field(split, partial_maximum)); });
        loop(0, splits, 1, [&](U32 split) {
            const F32 kept = exp(field(split, partial_maximum) - shift_for(maximum));
            sum = fma(kept, field(split, partial_sum), sum);
            value = fma(kept, field(split, column + partial_columns), value);
        });
        output[element] = value * final_factor(maximum, sum, sinks, U32(row % sizes.heads));
    });
}

}  // namespace

int64_t scratch_bytes(const Attention& /*op*/, const Job& job) {
    const Sizes sizes = sizes_for(job);
    const int64_t rows = job.output().shape[0].bound(job.bounds) * sizes.heads;
    return sizes.splits == 1 ? 0 : 4 * (first_partial + rows * sizes.splits * sizes.partial_words());
}

Launches build(const Attention& op, const Job& job) {
    const Sizes sizes = sizes_for(job);
    Launches launches = {BandKernel(op, job, sizes).record()};
    if (sizes.splits > 1) launches.push_back(merge_splits(job, sizes));
    return launches;
}

}  // namespace skiff::portable
