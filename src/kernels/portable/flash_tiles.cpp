#include "kernels/portable/flash_tiles.h"

#include <algorithm>
#include <cmath>

namespace skiff::portable {
namespace {

constexpr int block_columns = Matrix::block_columns, chunk_blocks = 4;
// The padding spreads rows over memory banks.
constexpr int key_stride = chunk_blocks * block_columns / 2 + 4;
constexpr int score_stride = flash_keys + 4;
constexpr int chunk_words = std::max(flash_keys * key_stride, chunk_blocks* block_columns* pair_stride);

int slices_for(const FlashSizes& sizes) {
    return sizes.head_parts ? sizes.head_parts : sizes.band_rows() > 2 * tile_size ? 2 : 4;
}

// Values are staged with a row for each column, in an order that lets the blocks of a key reach different banks.
U32 staged_column(int blocks, U32 block, U32 column) { return column / 2 * (2 * blocks) + block * 2 + column % 2; }

// Calls visit(key, block) for each of an invocation's items in turn: a block of a key, or of a pair of values.
// Past the last item it repeats, and `exists` is false.
void for_own_items(bool is_of_values, int blocks, const std::function<void(Bool exists, U32, U32)>& visit) {
    const int items = (is_of_values ? key_pairs : flash_keys) * blocks;
    for (int first = 0; first < items; first += workgroup_size()) {
        const bool all_exist = first + workgroup_size() <= items;
        const U32 wanted = invocation() + first, item = all_exist ? wanted : min(wanted, items - 1);
        const Bool exists = all_exist ? Bool(true) : wanted < items;
        if (is_of_values)
            visit(exists, item / blocks * 2, item % blocks);
        else
            visit(exists, item / (8 * blocks) * 8 + item % 8, item / 8 % blocks);
    }
}

Run values_of(const HeldBlocks& block, int run) { return block.coded(run).rough_values(1 / cache_unit(block.format)); }

// Word i has column i of two keys.
Halves pair_up(const HeldBlocks& even, const HeldBlocks& odd) {
    Halves words;
    if (even.format == Format::f16) {
        for (size_t i = 0; i < even.words.size(); i++) {
            words.push_back((even.words[i] & 0xffff) | odd.words[i] << 16);
            words.push_back(even.words[i] >> 16 | (odd.words[i] & 0xffff0000u));
        }
        return words;
    }
    for (int run = 0; run < block_columns / run_length; run++) {
        const Run low = values_of(even, run), high = values_of(odd, run);
        for (int i = 0; i < run_length; i++) words.push_back(pack_f16(low[i], high[i]));
    }
    return words;
}

Halves halves_of(const HeldBlocks& block) {
    if (block.format == Format::f16) return block.words;
    Halves words;
    for (int run = 0; run < block_columns / run_length; run++)
        for (const U32 word : to_halves(values_of(block, run))) words.push_back(word);
    return words;
}

}  // namespace

// A block's levels times its scale may pass the largest f16. In this unit they cannot, and lose no more than the scale.
float cache_unit(Format format) {
    const std::optional<BlockTraits> traits = block_traits(format);
    return !traits ? 1 : static_cast<float>(traits->has_minimum ? 1 << traits->code_bits : traits->code_zero);
}

std::optional<int> TiledBand::choose_rows(const Job& job, const TensorType& keys, const TensorType& values,
                                          int64_t wanted_rows) {
    const auto suits = [](const TensorType& plane) {
        return is_quantized(plane.format) || (plane.format == Format::f16 && plane.width() % 8 == 0);
    };
    const GpuTraits& gpu = job.gpu;
    if (!gpu.matrix_tiles || gpu.reference_attention || gpu.subgroup_size < 8 || !suits(keys) || !suits(values))
        return std::nullopt;
    // Queries and results stay in registers.
    const int64_t most = keys.width() + value_width(job) <= 512 ? 4 * tile_size : 2 * tile_size;
    const uint64_t tallest = std::bit_ceil<uint64_t>(std::clamp<int64_t>(wanted_rows, tile_size, most));
    for (int rows = static_cast<int>(tallest); rows >= tile_size; rows /= 2)
        if (4 * (chunk_words + rows * (pair_stride + score_stride + 1)) <= gpu.workgroup_memory_bytes) return rows;
    return std::nullopt;
}

int TiledBand::group_size(const FlashSizes& sizes, int subgroup_size) {
    return sizes.band_rows() / tile_size * slices_for(sizes) * subgroup_size;
}

TiledBand::TiledBand(Launch& launch, const Job& job, const FlashSizes& sizes, int query_slot, int sink_slot,
                     const Matrix& keys, const Matrix& values)
    : heads_(job.output().size(1)),
      slices_(slices_for(sizes)),
      team_size_(workgroup_size() / sizes.band_rows()),
      queries_(launch, job, query_slot),
      keys_(keys),
      values_(values),
      output_(launch, job, sizes.merges(job), sink_slot),
      chunk_(chunk_words),
      weights_(sizes.band_rows() * pair_stride),
      scores_(sizes.band_rows() * score_stride),
      kept_(sizes.band_rows()),
      own_row_(invocation() / team_size_),
      member_(invocation() % team_size_),
      slice_(invocation() / subgroup_size() % slices_),
      tile_row_(invocation() / subgroup_size() / slices_ * tile_size),
      maximum_(-INFINITY),
      sum_(0) {
    // Past the width, columns repeat. Those of keys meet zeros of the queries, and those of values are not written.
    const int key_blocks = static_cast<int>(ceil_div(keys.width(), block_columns));
    const int value_blocks = static_cast<int>(2 * ceil_div(value_width(job), 2 * block_columns));
    for (int first = 0; first < key_blocks; first += chunk_blocks)
        key_chunks_.push_back({false, first, std::min(chunk_blocks, key_blocks - first)});
    for (int first = 0; first < value_blocks; first += chunk_blocks)
        value_chunks_.push_back({true, first, std::min(chunk_blocks, value_blocks - first)});
}

void TiledBand::attend(const std::function<FlashRow(U32)>& row_at, const std::function<void(const Meet&)>& walk) const {
    const FlashRow row = row_at(own_row_);
    std::vector<FactorTile> queries;
    const F32 unit = load_queries(row, queries) * cache_unit(keys_.format());
    const Chunk& last = value_chunks_.back();
    const std::vector<SumTile> results((last.first_block + last.blocks) * block_columns / tile_size / slices_);
    std::vector<Chunk> chunks = key_chunks_;
    chunks.insert(chunks.end(), value_chunks_.begin(), value_chunks_.end());

    walk([&](const FlashPage& page) {
        const std::vector<SumTile> scores(slice_tiles());
        Fetched next = fetch(chunks[0], page);
        for (size_t i = 0; i < chunks.size(); i++) {
            // A chunk arrives while the one before it is in use.
            stage(chunks[i], std::exchange(next, i + 1 < chunks.size() ? fetch(chunks[i + 1], page) : Fetched()));
            if (i == key_chunks_.size()) weigh(row, page, unit);
            barrier();
            if (chunks[i].is_of_values)
                add_values(chunks[i], results);
            else
                add_scores(chunks[i], queries, scores);
            if (i + 1 == key_chunks_.size()) store_tiles(scores);
            barrier();
        }
    });
    write(row, results);
}

// Gives the unit that the row is in.
F32 TiledBand::load_queries(const FlashRow& row, std::vector<FactorTile>& tiles) const {
    const Index source = Index(row.token) * heads_ + row.head;
    Var<F32> largest(0);
    loop(member_ * run_length, queries_.width(), team_size_ * run_length, [&](U32 column) {
        for (const F32 value : queries_.load(source, column)) largest = max(largest, abs(value));
    });
    const F32 unit = unit_for(team_reduce(Reduction::max, team_size_, largest));
    for (const Chunk& chunk : key_chunks_) {
        const int runs = chunk.blocks * block_columns / run_length;
        loop(member_, runs, team_size_, [&](U32 run) {
            Run values = queries_.load_or_zeros(true, source, run * run_length + chunk.first_block * block_columns);
            for (F32& value : values) value = value * inverse_of_unit(unit);
            const Halves words = to_halves(values);
            for (int i = 0; i < run_words; i += 4)
                chunk_.store4(own_row_ * key_stride + run * run_words + i, four_of(words, i));
        });
        barrier();
        for (int run = 0; run < runs; run++)
            tiles.emplace_back(FactorTile::left, chunk_, tile_row_ * key_stride + run * run_words, key_stride);
        barrier();
    }
    return unit;
}

TiledBand::Fetched TiledBand::fetch(const Chunk& chunk, const FlashPage& page) const {
    const Matrix& plane = chunk.is_of_values ? values_ : keys_;
    Fetched fetched;
    for_own_items(chunk.is_of_values, chunk.blocks, [&](Bool /*exists*/, U32 key, U32 block) {
        fetched.push_back(plane.fetch_block(page.row_of(key), block + chunk.first_block));
        if (chunk.is_of_values) fetched.push_back(plane.fetch_block(page.row_of(key + 1), block + chunk.first_block));
    });
    return fetched;
}

void TiledBand::stage(const Chunk& chunk, const Fetched& fetched) const {
    auto next = fetched.begin();
    for_own_items(chunk.is_of_values, chunk.blocks, [&](Bool exists, U32 key, U32 block) {
        when(exists, [&] {
            if (chunk.is_of_values) {
                const Halves words = pair_up(next[0], next[1]);
                const U32 start = staged_column(chunk.blocks, block, 0) * pair_stride + key / 2;
                for (int i = 0; i < block_columns; i++)
                    chunk_[start + staged_column(chunk.blocks, 0, i) * pair_stride] = words[i];
            } else {
                const Halves words = halves_of(*next);
                const U32 start = key * key_stride + block * (block_columns / 2);
                for (int i = 0; i < block_columns / 2; i += 4) chunk_.store4(start + i, four_of(words, i));
            }
        });
        next += chunk.is_of_values ? 2 : 1;
    });
}

void TiledBand::add_scores(const Chunk& chunk, const std::vector<FactorTile>& queries,
                           const std::vector<SumTile>& sums) const {
    const int first_run = chunk.first_block * block_columns / run_length;
    for (int run = 0; run < chunk.blocks * block_columns / run_length; run++) {
        for (int i = 0; i < slice_tiles(); i++) {
            const U32 place = own_tile(i) * (tile_size * key_stride) + run * run_words;
            sums[i].multiply_add(queries[first_run + run], {FactorTile::right, chunk_, place, key_stride});
        }
    }
}

// Leaves 64 columns of every row in the scores' memory.
void TiledBand::store_tiles(std::span<const SumTile> tiles) const {
    for (int i = 0; i < slice_tiles(); i++)
        tiles[i].store(scores_, tile_row_ * score_stride + own_tile(i) * tile_size, score_stride);
}

// One step of the online softmax.
void TiledBand::weigh(const FlashRow& row, const FlashPage& page, F32 unit) const {
    const int own_keys = flash_keys / team_size_;
    const auto key_of = [&](int i) { return member_ * 4 + (i / 4 * 4 * team_size_ + i % 4); };
    Run scores;
    F32 maximum = maximum_;
    for (int first = 0; first < own_keys; first += 4) {
        const Four<F32> products = scores_.load4(own_row_ * score_stride + key_of(first));
        for (int i = 0; i < 4; i++)
            maximum = max(maximum, scores.emplace_back(page.score(row, key_of(first + i), products[i] * unit)));
    }
    maximum = team_reduce(Reduction::max, team_size_, maximum);
    const F32 shift = shift_for(maximum), kept = exp(maximum_ - shift);
    F32 sum = sum_ * kept;
    for (int i = 0; i < own_keys; i += 2) {
        const F32 low = exp(scores[i] - shift), high = exp(scores[i + 1] - shift);
        sum = sum + (low + high);
        weights_[own_row_ * pair_stride + key_of(i) / 2] = pack_f16(low, high);
    }
    maximum_ = maximum;
    sum_ = sum;
    when(member_ == 0, [&] { kept_[own_row_] = kept; });
}

void TiledBand::add_values(const Chunk& chunk, const std::vector<SumTile>& results) const {
    const int count = chunk.blocks / 2 * slice_tiles();
    const auto own = std::span(results).subspan(chunk.first_block / 2 * slice_tiles(), count);
    for (const SumTile& result : own) result.scale_rows(kept_, tile_row_);
    for (int word = 0; word < key_pairs; word += run_words) {
        const FactorTile weights(FactorTile::left, weights_, tile_row_ * pair_stride + word, pair_stride);
        for (int i = 0; i < count; i++) {
            const U32 column = own_tile(i % slice_tiles()) * tile_size + i / slice_tiles() * flash_keys;
            own[i].multiply_add(weights, {FactorTile::right, chunk_, column * pair_stride + word, pair_stride});
        }
    }
}

void TiledBand::write(const FlashRow& row, const std::vector<SumTile>& results) const {
    const FlashOutput::Write write_column =
        output_.begin_row(row, maximum_, team_reduce(Reduction::sum, team_size_, sum_), member_ == 0);
    for (const Chunk& chunk : value_chunks_) {
        // Each 64 staged columns hold a run of this length from every block.
        const int length = flash_keys / chunk.blocks;
        for (int part = 0; part < chunk.blocks / 2; part++) {
            store_tiles(std::span(results).subspan((chunk.first_block / 2 + part) * slice_tiles()));
            barrier();
            loop(member_, flash_keys, team_size_, [&](U32 i) {
                const F32 sum = scores_[own_row_ * score_stride + staged_column(chunk.blocks, i / length, i % length)];
                write_column((i / length + chunk.first_block) * block_columns + i % length + part * length,
                             sum * cache_unit(values_.format()));
            });
            barrier();
        }
    }
}

}  // namespace skiff::portable
