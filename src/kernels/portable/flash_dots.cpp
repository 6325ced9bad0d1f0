#include "kernels/portable/flash_dots.h"

#include <cmath>

#include "kernels/portable/rounded_run.h"
#include "kernels/row_dots.h"

namespace skiff::portable {
namespace {

static_assert(row_dot_rows == flash_teams);
constexpr int block_words = row_dot_rows * row_dot_words, block_terms = 2 * row_dot_rows;

}  // namespace

bool DottedBand::suits(const Job& job, const TensorType& keys, const TensorType& values) {
    constexpr int reduction_words = row_dot_rows * group_size / 8;
    const int64_t words = keys.width() / Matrix::block_columns * (block_words + block_terms) +
                          (row_dot_rows + group_size) * pair_stride + 2 * reduction_words;
    return job.gpu.row_dot_lanes > 0 && !job.gpu.reference_attention && is_quantized(keys.format) &&
           values.format != Format::bf16 && 4 * words <= job.gpu.workgroup_memory_bytes;
}

DottedBand::DottedBand(Launch& launch, const Job& job, const FlashSizes& sizes, int query_slot, int sink_slot,
                       const Matrix& keys, const Matrix& values)
    : heads_(job.output().size(1)),
      blocks_(static_cast<int>(keys.width() / Matrix::block_columns)),
      queries_(launch, job, query_slot),
      keys_(keys),
      values_(values),
      output_(launch, job, sizes.merges(job), sink_slot),
      query_bytes_(blocks_ * block_words),
      query_terms_(blocks_ * block_terms),
      weights_(row_dot_rows * pair_stride),
      columns_(group_size * pair_stride),
      maxima_(row_dot_rows, -INFINITY),
      sums_(row_dot_rows, 0) {
    for (int64_t column = 0; column < value_width(job); column += group_size) results_.emplace_back(row_dot_rows, 0);
}

void DottedBand::attend(const std::function<FlashRow(U32)>& row_at,
                        const std::function<void(const TiledBand::Meet&)>& walk) const {
    std::vector<FlashRow> rows;
    rows.reserve(row_dot_rows);
    for (int r = 0; r < row_dot_rows; r++) rows.push_back(row_at(r));
    round_queries(row_at);
    barrier();
    walk([&](const FlashPage& page) {
        weigh(rows, page, products(page.row_of(invocation())));
        for (int chunk = 0; chunk < std::ssize(results_); chunk++) {
            stage_values(chunk * group_size, page);
            barrier();
            for (int word = 0; word < key_pairs; word += row_dot_words) {
                std::vector<U32> own;
                for (int i = 0; i < row_dot_words; i += 4)
                    for (const U32 pair : columns_.load4(invocation() * pair_stride + (word + i))) own.push_back(pair);
                add_row_dots(results_[chunk], weights_, word, pair_stride, own);
            }
            barrier();
        }
    });
    write(rows);
}

void DottedBand::round_queries(const std::function<FlashRow(U32)>& row_at) const {
    loop(invocation(), blocks_ * row_dot_rows, group_size, [&](U32 item) {
        const U32 block = item / row_dot_rows, place = item % row_dot_rows;
        const FlashRow row = row_at(place);
        const Index source = Index(row.token) * heads_ + row.head;
        const Run first = queries_.load(source, block * Matrix::block_columns);
        const Run second = queries_.load(source, block * Matrix::block_columns + run_length);
        const RoundedRun low = round_to_bytes(first, second), high = round_to_bytes(second, first);
        query_bytes_.store4(item * row_dot_words, low.bytes);
        query_bytes_.store4(item * row_dot_words + 4, high.bytes);
        query_terms_[block * block_terms + place] = low.scale;
        query_terms_[block * block_terms + row_dot_rows + place] = low.sum + high.sum;
    });
}

// Of one key with each row. Both runs of a cache's block have the same scale and offset.
std::vector<F32> DottedBand::products(Index key_row) const {
    const Array<F32> totals(row_dot_rows, 0);
    loop(0, blocks_, 1, [&](U32 block) {
        const CodedRun low = keys_.load_coded(key_row, block * Matrix::block_columns).with_signed_levels();
        const CodedRun high =
            keys_.load_coded(key_row, block * Matrix::block_columns + run_length).with_signed_levels();
        std::vector<U32> levels(low.levels.begin(), low.levels.end());
        levels.insert(levels.end(), high.levels.begin(), high.levels.end());
        const Array<I32> dots(row_dot_rows, 0);
        add_row_dots(dots, query_bytes_, block * block_words, row_dot_words, levels);
        const F32 offset = low.offset();
        for (int r = 0; r < row_dot_rows; r++) {
            const F32 scale = query_terms_[block * block_terms + r];
            totals[r] = fma(low.scale, F32(dots[r].get()) * scale, totals[r]);
            if (low.zero != 0 || low.shift)
                totals[r] = fma(offset, query_terms_[block * block_terms + (row_dot_rows + r)], totals[r]);
        }
    });
    std::vector<F32> all;
    all.reserve(row_dot_rows);
    for (int r = 0; r < row_dot_rows; r++) all.push_back(totals[r]);
    return all;
}

// One step of the online softmax.
void DottedBand::weigh(const std::vector<FlashRow>& rows, const FlashPage& page,
                       const std::vector<F32>& products) const {
    std::vector<F32> scores, maxima;
    for (int r = 0; r < row_dot_rows; r++) {
        scores.push_back(page.score(rows[r], invocation(), products[r]));
        maxima.push_back(max(maxima_[r], scores[r]));
    }
    team_reduce(Reduction::max, group_size, maxima);
    for (int r = 0; r < row_dot_rows; r++) {
        const F32 shift = shift_for(maxima[r]), kept = exp(maxima_[r] - shift), weight = exp(scores[r] - shift);
        maxima_[r] = maxima[r];
        sums_[r] = fma(sums_[r], kept, weight);
        for (const Array<F32>& result : results_) result[r] *= kept;
        const U32 pair = pack_f16(weight, shuffle(weight, invocation() % subgroup_size() ^ 1));
        when(invocation() % 2 == 0, [&] { weights_[invocation() / 2 + r * pair_stride] = pair; });
    }
}

void DottedBand::stage_values(int first_column, const FlashPage& page) const {
    const float inverse_unit = 1 / cache_unit(values_.format());
    loop(invocation(), key_pairs * group_size / run_length, group_size, [&](U32 item) {
        const U32 pair = item % key_pairs, column = item / key_pairs * run_length;
        const Run even = values_.load_or_zeros(true, page.row_of(pair * 2), column + first_column);
        const Run odd = values_.load_or_zeros(true, page.row_of(pair * 2 + 1), column + first_column);
        for (int i = 0; i < run_length; i++)
            columns_[(column + i) * pair_stride + pair] = pack_f16(even[i] * inverse_unit, odd[i] * inverse_unit);
    });
}

void DottedBand::write(const std::vector<FlashRow>& rows) const {
    std::vector<F32> sums;
    sums.reserve(row_dot_rows);
    for (int r = 0; r < row_dot_rows; r++) sums.push_back(sums_[r]);
    team_reduce(Reduction::sum, group_size, sums);
    for (int r = 0; r < row_dot_rows; r++) {
        const FlashOutput::Write write_column = output_.begin_row(rows[r], maxima_[r], sums[r], invocation() == 0);
        for (int chunk = 0; chunk < std::ssize(results_); chunk++)
            write_column(invocation() + chunk * group_size, results_[chunk][r].get() * cache_unit(values_.format()));
    }
}

}  // namespace skiff::portable
