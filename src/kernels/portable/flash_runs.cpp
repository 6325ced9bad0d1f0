#include "kernels/portable/flash_runs.h"

#include <algorithm>

namespace skiff::portable {
namespace {

constexpr int own_keys = 4, key_groups = flash_keys / own_keys, most_runs = 16;
constexpr int rounded_run_words = 8;
constexpr int kept_place = flash_keys * RunBand::rows;

int runs_for(const Job& job, const TensorType& keys) {
    const uint64_t runs = ceil_div(std::max(keys.width(), value_width(job)), run_length);
    return std::max<int>(std::bit_ceil(runs), 4);
}

// The padding spreads keys over memory banks.
int part_stride(int runs) { return runs * RunBand::rows + 4; }

}  // namespace

bool RunBand::suits(const Job& job, const TensorType& keys, const TensorType& values) {
    const int runs = runs_for(job, keys);
    // Without subgroups, the teams' reductions take a word for each invocation.
    const int64_t words =
        flash_keys * part_stride(runs) + kept_place + rows + runs * (rows * rounded_run_words + 2 * key_groups);
    return !job.gpu.reference_attention && is_quantized(keys.format) && is_quantized(values.format) &&
           runs <= most_runs && 4 * words <= job.gpu.workgroup_memory_bytes;
}

int RunBand::group_size(const Job& job, const TensorType& keys) { return runs_for(job, keys) * key_groups; }

RunBand::RunBand(Launch& launch, const Job& job, const FlashSizes& sizes, int query_slot, int sink_slot,
                 const Matrix& keys, const Matrix& values)
    : heads_(job.output().size(1)),
      runs_(workgroup_size() / key_groups),
      team_size_(workgroup_size() / rows),
      queries_(launch, job, query_slot),
      keys_(keys),
      values_(values),
      output_(launch, job, sizes.merges(job), sink_slot),
      parts_(flash_keys * part_stride(runs_)),
      weights_(kept_place + rows),
      run_(invocation() % runs_),
      own_row_(invocation() / team_size_),
      member_(invocation() % team_size_),
      maximum_(minus_infinity),
      sum_(0),
      columns_(rows * run_length, 0) {}

U32 RunBand::own_key(int i) const { return invocation() / runs_ + i * key_groups; }

// Past the width the last block repeats. Those of keys meet queries of zero, and those of values are not written.
std::vector<CodedRun> RunBand::load_runs(const Matrix& plane, const FlashPage& page) const {
    std::vector<CodedRun> loaded;
    for (int i = 0; i < own_keys; i++) {
        // Decoding both runs of a block, at known offsets, takes less than finding one.
        const HeldBlocks block = plane.fetch_block(page.row_of(own_key(i)), run_ / 2);
        CodedRun& run = loaded.emplace_back(block.coded(0));
        const CodedRun second = block.coded(1);
        for (int quad = 0; quad < 4; quad++)
            run.levels[quad] = choose(run_ % 2 == 1, second.levels[quad], run.levels[quad]);
    }
    return loaded;
}

std::vector<RoundedRun> RunBand::round_queries(const std::function<FlashRow(U32)>& row_at) const {
    // Each of four key groups rounds a row, so that the kernel holds that code once.
    constexpr int words = rounded_run_words;
    const Shared<U32> rounded(rows * runs_ * words);
    when(invocation() < rows * runs_, [&] {
        const FlashRow row = row_at(invocation() / runs_);
        const RoundedRun run =
            round_to_bytes(queries_.load_or_zeros(true, Index(row.token) * heads_ + row.head, run_ * run_length));
        rounded.store4(invocation() * words, run.bytes);
        rounded.store4(invocation() * words + 4, {bits_of(run.scale), bits_of(run.sum), 0, 0});
    });
    barrier();
    std::vector<RoundedRun> queries;
    for (int r = 0; r < rows; r++) {
        const U32 place = (run_ + r * runs_) * words;
        const Four<U32> terms = rounded.load4(place + 4);
        queries.push_back({rounded.load4(place), float_from_bits(terms[0]), float_from_bits(terms[1])});
    }
    return queries;
}

void RunBand::attend(const std::function<FlashRow(U32)>& row_at,
                     const std::function<void(const TiledBand::Meet&)>& walk) const {
    const FlashRow row = row_at(own_row_);
    const std::vector<RoundedRun> queries = round_queries(row_at);
    walk([&](const FlashPage& page) {
        const std::vector<CodedRun> keys = load_runs(keys_, page);
        const std::vector<CodedRun> values = load_runs(values_, page);
        for (int i = 0; i < own_keys; i++) {
            const CodedRun key = keys[i].with_signed_levels();
            for (int r = 0; r < rows; r++)
                parts_[own_key(i) * part_stride(runs_) + run_ + r * runs_] = add_product(0, key, queries[r]);
        }
        barrier();
        weigh(row, page);
        barrier();
        add_values(values);
    });
    write(row);
}

// One step of the online softmax.
void RunBand::weigh(const FlashRow& row, const FlashPage& page) const {
    Run scores;
    F32 maximum = maximum_;
    for (int first = 0; first < flash_keys; first += team_size_) {
        F32 product = 0;
        for (int run = 0; run < runs_; run += 4)
            for (const F32 part : parts_.load4((member_ + first) * part_stride(runs_) + own_row_ * runs_ + run))
                product = product + part;
        maximum = max(maximum, scores.emplace_back(page.score(row, member_ + first, product)));
    }
    maximum = team_reduce(Reduction::max, team_size_, maximum);
    const F32 shift = shift_for(maximum), kept = exp(maximum_ - shift);
    F32 sum = sum_ * kept;
    for (int i = 0; i < std::ssize(scores); i++) {
        const F32 weight = exp(scores[i] - shift);
        sum = sum + weight;
        weights_[(member_ + i * team_size_) * rows + own_row_] = weight;
    }
    maximum_ = maximum;
    sum_ = sum;
    when(member_ == 0, [&] { weights_[own_row_ + kept_place] = kept; });
}

void RunBand::add_values(const std::vector<CodedRun>& values) const {
    const Four<F32> kept = weights_.load4(kept_place);
    for (int i = 0; i < rows * run_length; i++) columns_[i] *= kept[i / run_length];
    for (int key = 0; key < own_keys; key++) {
        const Four<F32> weights = weights_.load4(own_key(key) * rows);
        const Run run = values[key].rough_values(1);
        for (int i = 0; i < rows * run_length; i++)
            columns_[i] = fma(weights[i / run_length], run[i % run_length], columns_[i]);
    }
}

// A row at a time, the key groups' sums meet. Each member of its team adds up four columns.
void RunBand::write(const FlashRow& row) const {
    const int stride = runs_ * run_length + 4;
    const Array<F32> totals(4, 0);
    for (int r = 0; r < rows; r++) {
        for (int i = 0; i < run_length; i += 4) {
            const int at = r * run_length + i;
            parts_.store4(own_key(0) * stride + run_ * run_length + i,
                          {columns_[at], columns_[at + 1], columns_[at + 2], columns_[at + 3]});
        }
        barrier();
        when(own_row_ == r, [&] {
            for (int group = 0; group < key_groups; group++) {
                const Four<F32> part = parts_.load4(member_ * 4 + group * stride);
                for (int i = 0; i < 4; i++) totals[i] += part[i];
            }
        });
        if (r + 1 < rows) barrier();
    }
    const FlashOutput::Write write_column =
        output_.begin_row(row, maximum_, team_reduce(Reduction::sum, team_size_, sum_), member_ == 0);
    for (int i = 0; i < 4; i++) write_column(member_ * 4 + i, totals[i]);
}

}  // namespace skiff::portable
