// Choosing keys, and attending to those alone.
#include <bit>
#include <cmath>

#include "backends/cpu/planes.h"
#include "backends/cpu/tuned.h"

namespace skiff::cpu {
namespace {

using op::Indexer;
using op::SparseAttention;

constexpr int64_t tile_keys = 32, tile_heads = 64;
static_assert(Indexer::max_heads <= tile_heads);

// No hardware prefetcher could foresee a chosen row.
void prefetch(const std::byte* bytes, int64_t count) {
    constexpr int64_t line = 64;
    for (int64_t at = 0; at < count; at += line) __builtin_prefetch(bytes + at, 0, 2);
}

// Orders as TopK does.
uint32_t rank_of(float value) {
    const auto bits = std::bit_cast<uint32_t>(std::isnan(value) ? -INFINITY : value + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Radix selection: each pass learns a digit of the k-th largest rank. There are at least k values.
void select_largest(std::span<const float> values, int64_t k, int32_t* places) {
    constexpr int digit_bits = 11, digits = 1 << digit_bits;
    uint64_t threshold = 0;
    int64_t ties = k;  // to take among the values that begin with the digits known so far
    for (int shift = 2 * digit_bits; shift >= 0 && k < std::ssize(values); shift -= digit_bits) {
        int32_t counts[digits] = {};
        for (const float value : values)
            if (const uint32_t high = rank_of(value) >> shift; high >> digit_bits == threshold) counts[high % digits]++;
        int digit = digits - 1;
        while (counts[digit] < ties) ties -= counts[digit--];
        threshold = threshold << digit_bits | digit;
    }
    for (int32_t place = 0; place < std::ssize(values); place++) {
        const uint32_t rank = rank_of(values[place]);
        if (rank > threshold || (rank == threshold && ties-- > 0)) *places++ = place;
    }
}

void top_k(const Call& call) {
    const int64_t width = call.input_type(op::TopK::x).width(), k = call.output_type().width();
    call.for_rows(call.rows(call.output_type()), 4 * width, [&](int64_t row, int) {
        select_largest(std::span(call.input(op::TopK::x) + row * width, width), k, call.output<int32_t>() + row * k);
    });
}

// One thread's buffers.
struct Workspace {
    float *queries, *keys, *values, *products;

    static int64_t floats(int64_t stride) { return (tile_heads + 2 * tile_keys) * stride + tile_keys * tile_heads; }
    Workspace(const Call& call, int thread, int64_t stride)
        : queries(call.scratch<float>() + thread * floats(stride)),
          keys(queries + tile_heads * stride),
          values(keys + tile_keys * stride),
          products(values + tile_keys * stride) {}

    // Gives an empty tile for `count` heads, which it transposes.
    KeyTile meet(const float* heads, int64_t count, int64_t width, float scale, int64_t stride) const {
        const int64_t padded = round_up(count, head_multiple);
        for (int64_t i = 0; i < width; i++)
            for (int64_t head = 0; head < padded; head++)
                queries[i * padded + head] = head < count ? heads[head * width + i] * scale : 0;
        return {keys, 0, width, stride, queries, padded, products};
    }
};

// An odd number of cache lines, which keeps rows out of each other's cache sets.
int64_t stride_for(int64_t width) { return round_up(width, 16) | 16; }

// Scores a slab of one sequence's tokens at a time, so that the scratch stays small at any length.
class IndexerTask {
public:
    IndexerTask(const Machine& machine, const Node& node, const Bounds& bounds)
        : routines_(machine.routines.sparse),
          op_(*node.as<Indexer>()),
          heads_(node.inputs[Indexer::queries].type.size(1)),
          width_(node.inputs[Indexer::queries].type.width()),
          scores_at_(machine.threads * Workspace::floats(stride_for(width_))) {
        constexpr int64_t scores_per_thread = 1 << 19;
        const int64_t longest = std::max<int64_t>(op_.most_entries(node.inputs, bounds), 1);
        capacity_ = std::min(longest * node.outputs[0].type.shape[0].bound(bounds),
                             std::max(longest, machine.threads * scores_per_thread));
    }

    int64_t scratch_bytes() const { return (scores_at_ + capacity_) * int64_t{sizeof(float)}; }

    void operator()(const Call& call) const {
        for (const op::SequenceSpan& sequence : sequences_in(call, Indexer::sequences)) {
            const int64_t stride = std::max<int64_t>(sequence.length / op_.tokens_per_entry, 1);
            const int64_t rows = capacity_ / stride, start = sequence.length - sequence.token_count;
            SKIFF_ASSERT(rows > 0);
            for (int64_t done = 0; done < sequence.token_count; done += rows)
                run(call, {sequence.first_token + done, std::min(rows, sequence.token_count - done), start + done,
                           sequence.first_entry, call.scratch<float>() + scores_at_, stride});
        }
    }

private:
    struct Slab {
        int64_t first_token, tokens, first_position, first_entry;
        float* scores;
        int64_t stride;
    };
    static constexpr int64_t segment_keys = 1024;

    int64_t visible(const Slab& slab, int64_t row) const {
        return (slab.first_position + row + 1) / op_.tokens_per_entry;
    }

    void run(const Call& call, const Slab& slab) const {
        const int64_t group = tile_heads / heads_, groups = ceil_div(slab.tokens, group);
        call.pool().for_each(
            groups * ceil_div(visible(slab, slab.tokens - 1), segment_keys), [&](int64_t item, int thread) {
                const int64_t row = item % groups * group;
                score(call, slab, row, std::min(group, slab.tokens - row), item / groups * segment_keys, thread);
            });
        call.for_rows(slab.tokens, 4 * slab.stride, [&](int64_t row, int) {
            const std::span<const float> scores(slab.scores + row * slab.stride, visible(slab, row));
            const int64_t count = std::min<int64_t>(op_.k, std::ssize(scores));
            int32_t* entries = call.output<int32_t>(Indexer::entries) + (slab.first_token + row) * op_.k;
            float* chosen_scores = call.output(Indexer::scores) + (slab.first_token + row) * op_.k;
            select_largest(scores, count, entries);
            std::fill(entries + count, entries + op_.k, -1);
            for (int64_t i = 0; i < op_.k; i++) chosen_scores[i] = i < count ? scores[entries[i]] : -INFINITY;
        });
    }

    void score(const Call& call, const Slab& slab, int64_t row, int64_t tokens, int64_t begin, int thread) const {
        const int64_t end = std::min(begin + segment_keys, visible(slab, row + tokens - 1));
        if (begin >= end) return;
        const int64_t first_head = (slab.first_token + row) * heads_, stride = stride_for(width_);
        const Workspace space(call, thread, stride);
        KeyTile tile =
            space.meet(call.input(Indexer::queries) + first_head * width_, tokens * heads_, width_, 1, stride);
        float weights[tile_heads];
        std::ranges::fill(weights, 1.0f);
        if (const float* given = call.input(Indexer::weights))
            std::copy_n(given + first_head, tokens * heads_, weights);

        const PlaneRows keys(call, Indexer::keys, Indexer::page_table, slab.first_entry);
        const WidenRow widen = routines_.row_widener(keys.type().format);
        for (int64_t first = begin; first < end; first += tile_keys) {
            tile.count = std::min(tile_keys, end - first);
            for (int64_t i = 0; i < tile.count; i++) {
                prefetch(keys[std::min(first + i + tile_keys, end - 1)], keys.row_bytes());
                widen(keys[first + i], width_, space.keys + i * stride);
            }
            routines_.index_keys(tile, {tokens, heads_, weights, slab.scores + row * slab.stride + first, slab.stride});
        }
    }

    const SparseRoutines& routines_;
    Indexer op_;
    int64_t heads_, width_;
    int64_t scores_at_, capacity_;  // in floats
};

// A block is up to tile_heads heads of one token that share a cache head. Its keys are split by their number alone, so
// that the result does not depend on the batch. With few blocks, different threads take the splits.
class SparseAttentionTask {
public:
    SparseAttentionTask(const Machine& machine, const Node& node, const Bounds& bounds)
        : routines_(machine.routines.sparse), op_(*node.as<SparseAttention>()) {
        constexpr int64_t wanted_items = 64, most_splits = 8;
        const TensorType& queries = node.inputs[op_.queries].type;
        heads_ = queries.size(1);
        width_ = queries.width();
        sharing_ = heads_ / node.inputs[node.inputs[op_.keys] ? op_.keys : op_.recent].type.size(1);
        blocks_per_token_ = heads_ / sharing_ * ceil_div(sharing_, tile_heads);
        stride_ = stride_for(std::max(width_, op_.value_size));
        const int64_t blocks = queries.shape[0].bound(bounds) * blocks_per_token_;
        splits_ = std::clamp<int64_t>(wanted_items / blocks_per_token_, 1, most_splits);
        shares_splits_ = 2 * blocks <= wanted_items;
        states_at_ = machine.threads * Workspace::floats(stride_);
        states_ = (shares_splits_ ? blocks : machine.threads) * splits_;
    }

    int64_t scratch_bytes() const { return (states_at_ + states_ * state_floats()) * int64_t{sizeof(float)}; }

    void operator()(const Call& call) const {
        const int64_t blocks = call.size(call.output_type().shape[0]) * blocks_per_token_;
        if (!shares_splits_) {
            return call.pool().for_each(blocks, [&](int64_t i, int thread) {
                const Block block = block_at(call, i);
                for (int64_t split = 0; split < block.splits; split++)
                    attend(call, block, split, thread, state(call, thread * splits_ + split));
                write(call, block, thread * splits_);
            });
        }
        call.pool().for_each(blocks * splits_, [&](int64_t item, int thread) {
            const Block block = block_at(call, item / splits_);
            if (item % splits_ < block.splits) attend(call, block, item % splits_, thread, state(call, item));
        });
        call.pool().for_each(blocks, [&](int64_t i, int) { write(call, block_at(call, i), i * splits_); });
    }

private:
    struct Block {
        int64_t token, cache_head, first_head, heads, splits;
        TokenPlace place;
    };

    Block block_at(const Call& call, int64_t index) const {
        constexpr int64_t least_split_keys = 4 * tile_keys;
        const int64_t parts = ceil_div(sharing_, tile_heads), own = index % blocks_per_token_;
        const int64_t skipped = own % parts * tile_heads, token = index / blocks_per_token_;
        const TokenPlace place = locate_token(call, op_.sequences, token);
        int64_t keys = call.input(op_.keys) ? (place.position + 1) / op_.tokens_per_entry : 0;
        if (call.input(op_.chosen)) keys = std::min(keys, call.input_type(op_.chosen).width() * op_.run);
        if (call.input(op_.recent)) keys += std::min(op_.window, place.position + 1);
        return {token,
                own / parts,
                own / parts * sharing_ + skipped,
                std::min(tile_heads, sharing_ - skipped),
                std::clamp<int64_t>(keys / least_split_keys, 1, splits_),
                place};
    }

    int64_t state_floats() const { return (2 + stride_) * tile_heads; }
    RunningSoftmax state(const Call& call, int64_t index) const {
        float* first = call.scratch<float>() + states_at_ + index * state_floats();
        return {first, first + tile_heads, first + 2 * tile_heads};
    }

    // Calls visit(entry) for one split's share of the first set of keys.
    template <class Visit>
    void for_entries(const Call& call, const Block& block, int64_t visible, int64_t split, const Visit& visit) const {
        const int32_t* chosen = call.input<int32_t>(op_.chosen);
        const int64_t whole_runs = visible / op_.run, count = chosen ? call.input_type(op_.chosen).width() : whole_runs;
        for (int64_t i = split * count / block.splits; i < (split + 1) * count / block.splits; i++) {
            const int64_t number = chosen ? chosen[block.token * count + i] : i;
            if (number < 0 || number >= whole_runs) continue;
            for (int64_t entry = number * op_.run; entry < (number + 1) * op_.run; entry++) visit(entry);
        }
        for (int64_t entry = whole_runs * op_.run; split == 0 && entry < visible; entry++) visit(entry);
    }

    void attend(const Call& call, const Block& block, int64_t split, int thread, const RunningSoftmax& softmax) const {
        const TokenPlace& place = block.place;
        const Workspace space(call, thread, stride_);
        const float* queries = call.input(op_.queries) + (block.token * heads_ + block.first_head) * width_;
        KeyTile tile = space.meet(queries, block.heads, width_, op_.scale, stride_);
        std::fill_n(softmax.maxima, tile.heads, -INFINITY);
        std::fill_n(softmax.totals, tile.heads, 0.0f);
        std::fill_n(softmax.sums, stride_ * tile.heads, 0.0f);

        // Rows are asked for as they are listed, and decoded once a tile is full.
        const bool has_values = call.input(op_.values) != nullptr, has_keys = call.input(op_.keys) != nullptr;
        const WidenRow widen_key = routines_.row_widener(call.input_type(has_keys ? op_.keys : op_.recent).format);
        const WidenRow widen_value = has_values ? routines_.row_widener(call.input_type(op_.values).format) : nullptr;
        const std::byte *key_rows[tile_keys], *value_rows[tile_keys];
        const auto flush = [&] {
            for (int64_t i = 0; i < tile.count; i++) {
                widen_key(key_rows[i], width_, space.keys + i * stride_);
                if (has_values) widen_value(value_rows[i], op_.value_size, space.values + i * stride_);
            }
            routines_.attend_keys(tile, has_values ? space.values : space.keys, op_.value_size, softmax);
            tile.count = 0;
        };
        const auto add = [&](const PlaneRows& keys, const PlaneRows& values, int64_t entry) {
            prefetch(key_rows[tile.count] = keys[entry], keys.row_bytes());
            if (has_values) prefetch(value_rows[tile.count] = values[entry], values.row_bytes());
            if (++tile.count == tile_keys) flush();
        };

        if (has_keys) {
            const PlaneRows keys(call, op_.keys, op_.page_table, place.first_entry, block.cache_head);
            const PlaneRows values(call, has_values ? op_.values : op_.keys, op_.page_table, place.first_entry,
                                   block.cache_head);
            for_entries(call, block, (place.position + 1) / op_.tokens_per_entry, split,
                        [&](int64_t entry) { add(keys, values, entry); });
        }
        if (call.input(op_.recent)) {
            const PlaneRows recent(call, op_.recent, op_.recent_table, place.first_entry, block.cache_head);
            const int64_t count = std::min(op_.window, place.position + 1), first = place.position + 1 - count;
            for (int64_t i = split * count / block.splits; i < (split + 1) * count / block.splits; i++)
                add(recent, recent, first + i);
        }
        if (tile.count > 0) flush();
    }

    // Merges the splits. A sink enters here, and so exactly once.
    void write(const Call& call, const Block& block, int64_t first_state) const {
        const int64_t padded = round_up(block.heads, head_multiple);
        const float* sinks = call.input(op_.sinks);
        for (int64_t head = 0; head < block.heads; head++) {
            const float sink = sinks ? sinks[block.first_head + head] : -INFINITY;
            float highest = sink;
            for (int64_t split = 0; split < block.splits; split++)
                highest = std::max(highest, state(call, first_state + split).maxima[head]);
            const std::span y(call.output() + (block.token * heads_ + block.first_head + head) * op_.value_size,
                              op_.value_size);
            std::ranges::fill(y, 0.0f);
            // Maxima pass over NaN, so only the total tells a row of NaN from an empty one.
            if (highest == -INFINITY) highest = 0;
            float total = std::exp(sink - highest);
            for (int64_t split = 0; split < block.splits; split++) {
                const RunningSoftmax part = state(call, first_state + split);
                const float kept = std::exp(part.maxima[head] - highest);
                total += kept * part.totals[head];
                for (int64_t i = 0; i < op_.value_size; i++) y[i] += kept * part.sums[i * padded + head];
            }
            if (total == 0) continue;
            for (float& value : y) value /= total;
        }
    }

    const SparseRoutines& routines_;
    SparseAttention op_;
    int64_t heads_, width_, sharing_, blocks_per_token_, stride_, splits_;
    int64_t states_at_, states_;  // after the threads' workspaces
    bool shares_splits_;
};

}  // namespace

std::optional<Kernel> sparse_kernel(const Machine& machine, const Node& node, const Bounds& bounds) {
    const auto kernel = [&](const auto& task) {
        return make_kernel(std::string(op_name(node.op)), task, task.scratch_bytes());
    };
    if (node.as<op::TopK>()) return make_kernel("top_k", top_k);
    if (node.as<Indexer>()) return kernel(IndexerTask(machine, node, bounds));
    if (node.as<SparseAttention>()) return kernel(SparseAttentionTask(machine, node, bounds));
    return token_mixing_kernel(machine, node);
}

}  // namespace skiff::cpu
