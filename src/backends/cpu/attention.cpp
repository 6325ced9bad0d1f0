// FlashAttention on the paged cache.
//
// The queries that share a cache head, over all of a sequence's tokens, are cut into blocks, and the keys into segments
// at fixed positions. A block meets each segment by itself, and the segments' results merge in order. One thread may
// do all that, or with few blocks the segments go to different threads; the result is the same to the bit.
#include <array>
#include <cmath>
#include <utility>

#include "backends/cpu/call.h"
#include "backends/cpu/layouts.h"
#include "backends/cpu/tuned.h"

namespace skiff::cpu {
namespace {

using op::Attention;

constexpr int64_t block_rows = 64;
constexpr int64_t segment_keys = 8 * page_tokens;
constexpr int64_t score_stride = segment_keys + 16;  // keeps rows out of each other's cache sets
constexpr int64_t pages_ahead = 2;                   // of the one being read, for prefetching
constexpr int64_t max_split_bytes = 16 << 20;
constexpr int64_t min_blocks_per_thread = 16;  // with fewer, segments are split among threads

// Rows count a sequence's queries for one cache head: token by token, and within each the group's heads.
struct Block {
    op::SequenceSpan sequence;
    int64_t cache_head;
    int64_t first_row;
    int64_t rows;
    int64_t key_begin, key_end;  // of the keys that any row sees

    int64_t first_segment() const { return key_begin / segment_keys; }
    int64_t segments() const { return ceil_div(key_end, segment_keys) - first_segment(); }
};

// The softmax of some rows over some keys, not yet divided by its totals.
struct Partial {
    float* sums;
    SoftmaxState* states;
};

class AttentionTask {
public:
    AttentionTask(const Machine& machine, const Node& node, const Bounds& bounds)
        : routines_(machine.routines), options_(*node.as<Attention>()) {
        const TensorType &keys = node.inputs[Attention::keys].type, &values = node.inputs[options_.value_slot()].type;
        scores_ = routines_.key_product(keys.format);
        add_values_ = (options_.latent_size ? routines_.latent_sum : routines_.value_sum)(values.format);
        heads_ = node.outputs[0].type.size(1);
        cache_heads_ = keys.size(1);
        group_ = heads_ / cache_heads_;
        key_width_ = keys.width();
        key_blocks_ = scores_.input.blocks(key_width_);
        value_width_ = options_.value_size(node.inputs);
        sum_stride_ = round_up(value_width_, value_columns);
        key_page_bytes_ = Panels(keys, page_tokens).panel_bytes;
        value_page_bytes_ = stored_bytes(values.format, page_tokens * value_width_);

        const int64_t tokens = node.outputs[0].type.shape[0].bound(bounds);
        const int64_t sequences = node.inputs[Attention::sequences].type.shape[0].bound(bounds);
        const int64_t pages = node.inputs[Attention::page_table].type.shape[0].bound(bounds);
        const int64_t rows = std::min(block_rows, round_up(tokens * group_, query_tile));
        const int64_t blocks = cache_heads_ * (tokens * group_ / block_rows + sequences);
        query_bytes_ = round_up(scores_.input.bytes(rows, key_width_), tensor_alignment);
        score_bytes_ = round_up(rows * score_stride * sizeof(float), tensor_alignment);
        thread_bytes_ = tensor_alignment + query_bytes_ + score_bytes_ + 2 * partial_bytes(rows);
        blocks_at_ = machine.threads * thread_bytes_;
        splits_at_ = blocks_at_ + round_up(blocks * sizeof(Block), tensor_alignment);
        split_bytes_ = std::min(max_split_bytes, std::min(blocks, min_blocks_per_thread * machine.threads) *
                                                     ceil_div(pages * page_tokens, segment_keys) * partial_bytes(rows));
    }

    int64_t scratch_bytes() const { return splits_at_ + split_bytes_; }

    void operator()(const Call& call) const {
        const std::span<const Block> blocks = list_blocks(call);
        int64_t segments = 0, rows = 0;
        for (const Block& block : blocks) {
            segments = std::max(segments, block.segments());
            rows = std::max(rows, block.rows);
        }
        const int64_t count = std::ssize(blocks), threads = call.pool().size();
        if (threads > 1 && segments > 1 && count < min_blocks_per_thread * threads &&
            count * segments * partial_bytes(rows) <= split_bytes_)
            run_split(call, blocks, segments, rows);
        else
            call.pool().for_each(count, [&](int64_t index, int thread) { run_whole(call, blocks[index], thread); });
    }

private:
    struct Workspace {
        const Block** prepared;  // whose queries these are
        std::byte* queries;
        float* scores;
        Partial segment, merged;
    };

    int64_t partial_bytes(int64_t rows) const {
        return round_up(round_up(rows, query_tile) * (sum_stride_ * sizeof(float) + sizeof(SoftmaxState)), 64);
    }
    Partial partial_at(std::byte* place, int64_t rows) const {
        auto* sums = reinterpret_cast<float*>(place);
        return {sums, reinterpret_cast<SoftmaxState*>(sums + round_up(rows, query_tile) * sum_stride_)};
    }
    Workspace workspace(const Call& call, const Block& block, int thread) const {
        std::byte* own = call.scratch() + thread * thread_bytes_;
        std::byte *queries = own + tensor_alignment, *partials = queries + query_bytes_ + score_bytes_;
        return {reinterpret_cast<const Block**>(own), queries, reinterpret_cast<float*>(queries + query_bytes_),
                partial_at(partials, block.rows), partial_at(partials + partial_bytes(block.rows), block.rows)};
    }

    struct Query {
        int64_t token, head, position;
        int64_t key_begin, key_end;
    };

    Query query(const Block& block, int64_t row) const {
        const op::SequenceSpan& sequence = block.sequence;
        const int64_t index = (block.first_row + row) / group_,
                      position = sequence.length - sequence.token_count + index;
        return {sequence.first_token + index, block.cache_head * group_ + (block.first_row + row) % group_, position,
                options_.window > 0 ? std::max<int64_t>(0, position - options_.window + 1) : 0,
                options_.causal ? std::max<int64_t>(0, position + 1) : sequence.length};
    }

    std::span<const Block> list_blocks(const Call& call) const {
        Block *first = reinterpret_cast<Block*>(call.scratch() + blocks_at_), *next = first;
        const auto* sequences = call.input<op::SequenceSpan>(Attention::sequences);
        for (const op::SequenceSpan& sequence :
             std::span(sequences, call.rows(call.input_type(Attention::sequences)))) {
            const int64_t rows = sequence.token_count * group_;
            for (int64_t head = 0; head < cache_heads_; head++) {
                for (int64_t row = 0; row < rows; row += block_rows, next++) {
                    *next = {sequence, head, row, std::min(block_rows, rows - row)};
                    next->key_begin = query(*next, 0).key_begin;
                    next->key_end = query(*next, next->rows - 1).key_end;
                }
            }
        }
        return {first, next};
    }

    void run_whole(const Call& call, const Block& block, int thread) const {
        const Workspace space = workspace(call, block, thread);
        prepare_queries(call, block, space.queries);
        start(call, block, space.merged);
        for (int64_t segment = 0; segment < block.segments(); segment++) {
            attend(call, block, segment, space, space.segment);
            merge(block, space.segment, space.merged);
        }
        write(call, block, space.merged);
    }

    void run_split(const Call& call, std::span<const Block> blocks, int64_t segments, int64_t rows) const {
        const auto partial = [&](int64_t item) {
            return partial_at(call.scratch() + splits_at_ + item * partial_bytes(rows), rows);
        };
        for (int thread = 0; thread < call.pool().size(); thread++)
            *workspace(call, blocks[0], thread).prepared = nullptr;
        call.pool().for_each(std::ssize(blocks) * segments, [&](int64_t item, int thread) {
            const Block& block = blocks[item / segments];
            if (item % segments >= block.segments()) return;
            const Workspace space = workspace(call, block, thread);
            if (std::exchange(*space.prepared, &block) != &block) prepare_queries(call, block, space.queries);
            attend(call, block, item % segments, space, partial(item));
        });
        call.pool().for_each(std::ssize(blocks), [&](int64_t index, int thread) {
            const Block& block = blocks[index];
            const Partial merged = workspace(call, block, thread).merged;
            start(call, block, merged);
            for (int64_t segment = 0; segment < block.segments(); segment++)
                merge(block, partial(index * segments + segment), merged);
            write(call, block, merged);
        });
    }

    void prepare_queries(const Call& call, const Block& block, std::byte* prepared) const {
        float scaled[max_head_size];
        for (int64_t row = 0; row < round_up(block.rows, query_tile); row++) {
            const Query own = query(block, std::min(row, block.rows - 1));
            const float* values = call.input(Attention::queries) + (own.token * heads_ + own.head) * key_width_;
            const float scale = row < block.rows ? options_.scale : 0;
            for (int64_t i = 0; i < key_width_; i++) scaled[i] = values[i] * scale;
            scores_.input.prepare(scaled, key_width_, prepared + scores_.input.offset(row, key_width_));
        }
    }

    void attend(const Call& call, const Block& block, int64_t segment, const Workspace& space, Partial result) const {
        const int64_t start = (block.first_segment() + segment) * segment_keys;
        const int64_t begin = std::max(start, block.key_begin / page_tokens * page_tokens);
        const int64_t end = std::min(start + segment_keys, block.key_end);
        const int32_t* pages = call.input<int32_t>(Attention::page_table) + block.sequence.first_entry;
        const auto page = [&](int slot, int64_t key) {
            const int64_t bytes = slot == Attention::keys ? key_page_bytes_ : value_page_bytes_;
            return call.input<std::byte>(slot) + (pages[key / page_tokens] * cache_heads_ + block.cache_head) * bytes;
        };
        // The pages in the order of their reading, and then those that the same thread will most likely read next.
        std::array<const std::byte*, 2 * segment_keys / page_tokens + pages_ahead> route;
        auto step = route.begin();
        for (const int slot : {Attention::keys, options_.value_slot()})
            for (int64_t key = begin; key < end; key += page_tokens) *step++ = page(slot, key);
        for (int64_t key = end; key < end + pages_ahead * page_tokens; key += page_tokens)
            *step++ = page(Attention::keys, std::min(key, block.key_end - 1));
        const auto lookahead = [&] {
            return reinterpret_cast<intptr_t>(step[pages_ahead]) - reinterpret_cast<intptr_t>(*step);
        };

        step = route.begin();
        for (int64_t key = begin; key < end; key += page_tokens, step++) {
            score_page(block, {.panels = *step,
                               .panel_count = ceil_div(std::min(page_tokens, end - key), routines_.panel_rows),
                               .blocks = key_blocks_,
                               .input = space.queries,
                               .output = space.scores + (key - begin),
                               .output_stride = score_stride,
                               .lookahead = lookahead()});
        }
        for (int64_t row = 0; row < block.rows; row++)
            result.states[row] = exponentiate(call, query(block, row), begin, end, space.scores + row * score_stride);
        for (int64_t row = block.rows; row % query_tile != 0; row++)
            std::fill_n(space.scores + row * score_stride, round_up(end - begin, page_tokens), 0.0f);

        std::fill_n(result.sums, round_up(block.rows, query_tile) * sum_stride_, 0.0f);
        for (int64_t key = begin; key < end; key += page_tokens, step++) {
            add_values_({.page = *step,
                         .tokens = std::min(page_tokens, end - key),
                         .width = value_width_,
                         .weights = space.scores + (key - begin),
                         .weight_stride = score_stride,
                         .rows = block.rows,
                         .sums = result.sums,
                         .lookahead = lookahead(),
                         .panel_bytes = key_page_bytes_ / page_tokens * routines_.panel_rows});
        }
    }

    void score_page(const Block& block, Product product) const {
        for (int64_t row = 0; row < block.rows; row += query_tile) {
            (block.rows - row == 1 ? scores_.multiply_token : scores_.multiply_tile)(product);
            product.input += query_tile * key_blocks_ * scores_.input.block_bytes;
            product.output += query_tile * score_stride;
        }
    }

    SoftmaxState exponentiate(const Call& call, const Query& own, int64_t begin, int64_t end, float* scores) const {
        const float *bias = call.input(Attention::bias), *slopes = call.input(Attention::slopes);
        if (bias) {
            const TensorType& type = call.input_type(Attention::bias);
            bias += (own.token * type.size(1) + own.head % type.size(1)) * type.width() + begin;
        }
        return routines_.exponentiate({.scores = scores,
                                       .count = static_cast<int>(round_up(end - begin, page_tokens)),
                                       .visible_begin = static_cast<int>(std::clamp(own.key_begin, begin, end) - begin),
                                       .visible_end = static_cast<int>(std::clamp(own.key_end, begin, end) - begin),
                                       .soft_cap = options_.soft_cap,
                                       .bias = bias,
                                       .slope = slopes ? slopes[own.head] : static_cast<float>(bias != nullptr),
                                       .position = static_cast<int>(own.position - begin)});
    }

    // A sink enters here, and so exactly once.
    void start(const Call& call, const Block& block, Partial merged) const {
        const float* sinks = call.input(Attention::sinks);
        for (int64_t row = 0; row < block.rows; row++) {
            const float sink = sinks ? sinks[query(block, row).head] : -INFINITY;
            merged.states[row] = {sink, sink == -INFINITY ? 0.0f : 1.0f};
        }
        std::fill_n(merged.sums, block.rows * sum_stride_, 0.0f);
    }

    void merge(const Block& block, Partial part, Partial merged) const {
        for (int64_t row = 0; row < block.rows; row++) {
            const SoftmaxState before = merged.states[row], added = part.states[row];
            if (added.total == 0) continue;
            const bool rises = added.maximum > before.maximum;
            const float lesser = std::exp(-std::abs(added.maximum - before.maximum));
            const float kept = rises ? lesser : 1, weight = rises ? 1 : lesser;
            merged.states[row] = {rises ? added.maximum : before.maximum, before.total * kept + added.total * weight};
            float *sums = merged.sums + row * sum_stride_, *more = part.sums + row * sum_stride_;
            for (int64_t i = 0; i < value_width_; i++) sums[i] = sums[i] * kept + more[i] * weight;
        }
    }

    void write(const Call& call, const Block& block, Partial merged) const {
        const int64_t width = call.output_type().width();
        for (int64_t row = 0; row < block.rows; row++) {
            const Query own = query(block, row);
            float *sums = merged.sums + row * sum_stride_, *y = call.output() + (own.token * heads_ + own.head) * width;
            const float inverse = merged.states[row].total == 0 ? 0 : 1 / merged.states[row].total;
            for (int64_t i = 0; i < value_width_; i++) sums[i] *= inverse;
            if (options_.output_rotation)
                routines_.rotate(*options_.output_rotation, sums, value_width_, y);
            else
                std::copy_n(sums, width, y);
        }
    }

    const Routines& routines_;
    Attention options_;
    ProductKernels scores_;
    AddValues add_values_;
    int64_t heads_, cache_heads_, group_;
    int64_t key_width_, key_blocks_, value_width_, sum_stride_;
    int64_t key_page_bytes_, value_page_bytes_;  // of one head
    // The scratch holds a Workspace for each thread, the list of blocks, and the results of split segments.
    int64_t query_bytes_, score_bytes_, thread_bytes_;
    int64_t blocks_at_, splits_at_, split_bytes_;
};

}  // namespace

std::optional<Kernel> attention_kernel(const Machine& machine, const Node& node, const Bounds& bounds) {
    const TensorType &keys = node.inputs[Attention::keys].type, &values = node.inputs[Attention::values].type;
    const Layout wanted = is_quantized(values.format) ? value_layout : Layout::plain;
    if (keys.layout != panel_layout || (node.inputs[Attention::values] && values.layout != wanted)) return std::nullopt;
    const AttentionTask task(machine, node, bounds);
    return make_kernel("flash_attention", task, task.scratch_bytes());
}

}  // namespace skiff::cpu
