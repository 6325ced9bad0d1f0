#include "check/attention_problem.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/numeric.h"
#include "check/evaluate.h"
#include "check/judge.h"
#include "formats/cache_rounding.h"

namespace skiff::checks {
namespace {

template <class T>
void append(std::vector<T>& to, const std::vector<T>& from, int64_t first, int64_t count) {
    to.insert(to.end(), from.begin() + first, from.begin() + first + count);
}

struct BatchTables {
    std::vector<op::SequenceSpan> spans;
    std::vector<int32_t> page_table;
    std::vector<int32_t> slots;  // of the batch's own tokens
    std::vector<int32_t> positions;

    Counts counts() const {
        return {static_cast<int32_t>(slots.size()), static_cast<int32_t>(spans.size()), 0,
                static_cast<int32_t>(page_table.size())};
    }
};

struct Paging {
    int64_t pages = 1;  // one is spare
    int64_t longest = 1;
    Bounds bounds;
    std::vector<BatchTables> batches;
    // What the caches hold at the start.
    std::vector<int32_t> slots;
    std::vector<float> keys, values;
};

// Pages wholly behind the window have been given back. Their entries name the spare page, which is poison.
int64_t released_pages(const AttentionSetup& setup, const Sequence& sequence) {
    if (!setup.attention.window) return 0;
    return std::max<int64_t>(0, sequence.length - sequence.tokens - setup.attention.window + 1) / page_tokens;
}

Paging lay_out(const AttentionSetup& setup, const std::vector<Batch>& batches, Random& random) {
    Paging paging = {.longest = setup.least_bias_width};
    for (const Batch& batch : batches)
        for (const Sequence& sequence : batch)
            paging.pages += ceil_div(sequence.length, page_tokens) - released_pages(setup, sequence);
    std::vector<int32_t> free_pages = random.permutation(paging.pages);
    for (int32_t& page : free_pages) page += setup.first_page;
    auto next_page = free_pages.begin() + 1;

    const int64_t key_row = setup.cache_heads * setup.key_size, value_row = setup.cache_heads * setup.value_size;
    Bounds& bounds = paging.bounds;
    for (const Batch& batch : batches) {
        BatchTables& tables = paging.batches.emplace_back();
        for (const Sequence& sequence : batch) {
            const Counts before = tables.counts();
            tables.spans.push_back(
                {before[0], static_cast<int32_t>(sequence.tokens), static_cast<int32_t>(sequence.length), before[3]});
            const int64_t released = released_pages(setup, sequence);
            tables.page_table.insert(tables.page_table.end(), released, free_pages[0]);
            for (int64_t j = released * page_tokens; j < sequence.length; j++) {
                if (j % page_tokens == 0) tables.page_table.push_back(*next_page++);
                const int32_t slot = tables.page_table.back() * page_tokens + j % page_tokens;
                if (j >= sequence.length - sequence.tokens) {
                    tables.slots.push_back(slot);
                    tables.positions.push_back(j);
                    if (setup.chain) continue;
                }
                paging.slots.push_back(slot);
                append(paging.keys, sequence.keys, j * key_row, key_row);
                append(paging.values, sequence.values, j * value_row, value_row);
            }
            bounds.sequence_tokens = std::max(bounds.sequence_tokens, sequence.tokens);
            paging.longest = std::max(paging.longest, sequence.length);
        }
        bounds.tokens = std::max(bounds.tokens, std::ssize(tables.slots));
        bounds.sequences = std::max(bounds.sequences, std::ssize(tables.spans));
        bounds.page_entries = std::max<int64_t>(bounds.page_entries, std::bit_ceil(tables.page_table.size() + 1));
    }
    paging.pages += setup.first_page;
    return paging;
}

op::Hadamard rotation(int64_t padded_size, int64_t width) {
    return {std::min<int64_t>(512, padded_size & -padded_size), width};
}

// The steps that one kind of head goes through.
struct HeadSteps {
    int64_t heads;
    int64_t size;
    std::vector<float> norm_weight;
    std::optional<RopeTable> rope;
    std::optional<op::Hadamard> rotation;

    Value input(Problem& problem) const { return problem.step_input(Format::f32, {Symbol::tokens, heads, size}); }

    Value apply(Problem& problem, Value x, const Value& positions, const Value& frequencies) const {
        if (!norm_weight.empty()) x = problem.graph.apply(op::Norm{1e-6f}, {x, problem.constant({size}, norm_weight)});
        if (rope) x = problem.graph.apply(rope->rope, {x, positions, frequencies});
        return rotation ? problem.graph.apply(*rotation, {x}) : x;
    }

    Value frequencies(Problem& problem) const {
        return rope ? problem.constant(rope->type.shape, rope->frequencies) : Value{};
    }
};

// What comes out of the steps.
std::vector<float> prepared(const HeadSteps& steps, const std::vector<int32_t>& positions,
                            const std::vector<float>& heads) {
    Problem problem;
    const Value x = steps.input(problem), position_list = problem.step_input(Format::i32, {Symbol::tokens, 1});
    const Value result = steps.apply(problem, x, position_list, steps.frequencies(problem));
    problem.graph.add_output(result);
    problem.add_launch({static_cast<int32_t>(positions.size())});
    problem.feed(position_list, positions);
    problem.feed(x, heads);
    return (*evaluate(problem))[0][0];
}

// Whether an error of f32 size could change a head's codes. Each nudge is tried in both directions, so that one of
// them crosses any tie that is much nearer than its size.
bool is_near_tie(Format format, std::span<const float> head, std::span<const float> queries, Random& random) {
    const auto codes = [&](std::span<const float> all) {
        const BlockTraits traits = *block_traits(format);
        std::vector<std::byte> stored(stored_bytes(format, std::ssize(head)));
        encode_head(format, all.first(head.size()), all.subspan(head.size()), stored.data());
        for (size_t at = 0; at < stored.size(); at += traits.block_bytes)
            std::fill_n(&stored[at], CacheBlock::header_bytes(traits), std::byte{});
        return stored;
    };
    std::vector<float> exact(head.begin(), head.end());
    exact.insert(exact.end(), queries.begin(), queries.end());
    const std::vector<std::byte> wanted = codes(exact);
    for (const float size : {1e-5f, 3e-5f, 1e-4f}) {
        const std::vector<float> nudges = random.uniform(std::ssize(exact), -size, size);
        for (const float sign : {-1.0f, 1.0f}) {
            std::vector<float> nudged = exact;
            for (size_t i = 0; i < nudged.size(); i++) nudged[i] += sign * nudges[i];
            if (codes(nudged) != wanted) return true;
        }
    }
    return false;
}

// Random heads for the cache, which prepared `queries` may guide. One flipped code of four or five bits would exceed
// the tolerance, so heads that come out of their steps near a tie are drawn again.
std::vector<float> draw_heads(const HeadSteps& steps, Format format, const std::vector<int32_t>& positions,
                              std::span<const float> queries, Random& random) {
    const int64_t count = std::ssize(positions) * steps.heads;
    std::vector<float> heads = random.bell(count * steps.size);
    std::vector<int64_t> unsettled(takes_guides(format) ? count : 0);
    std::iota(unsettled.begin(), unsettled.end(), 0);
    while (!unsettled.empty()) {
        const std::vector<float> stored = prepared(steps, positions, heads);
        const size_t width = stored.size() / count, guiding = queries.size() / count;
        std::erase_if(unsettled, [&](int64_t head) {
            return !is_near_tie(format, std::span(stored).subspan(head * width, width),
                                queries.subspan(head * guiding, guiding), random);
        });
        for (const int64_t head : unsettled) std::ranges::copy(random.bell(steps.size), &heads[head * steps.size]);
    }
    return heads;
}

// The part of the graph that prepares queries and writes the caches.
class Chain {
public:
    Chain(const AttentionSetup& setup, Random& random) : setup_(setup) {
        const AttentionChain& chain = *setup.chain;
        keys_ = {setup.cache_heads, chain.key_size};
        values_ = {setup.cache_heads, chain.value_size};
        if (chain.rope) keys_.rope = *make_rope_table(*chain.rope);
        if (is_quantized(setup.key_format)) keys_.rotation = rotation(setup.key_size, setup.key_size);
        if (is_quantized(setup.value_format)) values_.rotation = rotation(setup.value_size, setup.value_size);
        queries_ = keys_;
        queries_.heads = setup.heads;
        if (chain.norm)
            for (HeadSteps* steps : {&queries_, &keys_})
                steps->norm_weight = random.uniform(chain.key_size, 0.6f, 1.3f);
    }

    // Puts its results in place of attention's first three inputs.
    void build(Problem& problem, std::vector<Value>& inputs) {
        key_input_ = keys_.input(problem);
        value_input_ = values_.input(problem);
        slots_ = problem.step_input(Format::i32, {Symbol::tokens});
        positions_ = problem.step_input(Format::i32, {Symbol::tokens, 1});
        const Value frequencies = keys_.frequencies(problem);
        const auto write = [&](Value& cache, const HeadSteps& steps, const Value& x, const Value& guides) {
            cache = problem.graph.apply(op::CacheWrite{},
                                        {cache, steps.apply(problem, x, positions_, frequencies), slots_, guides});
        };
        Value& queries = inputs[op::Attention::queries];
        queries = queries_.apply(problem, queries, positions_, frequencies);
        write(inputs[op::Attention::keys], keys_, key_input_, is_guided() ? queries : Value{});
        write(inputs[op::Attention::values], values_, value_input_, {});
    }

    Value rotate_back(Graph& graph, const Value& result) const {
        return values_.rotation ? graph.apply(rotation(setup_.value_size, values_.size), {result}) : result;
    }

    void feed(Problem& problem, const BatchTables& tables, const std::vector<float>& queries, Random& random) const {
        const std::vector<float> guides =
            is_guided() ? prepared(queries_, tables.positions, queries) : std::vector<float>();
        problem.feed(slots_, tables.slots);
        problem.feed(positions_, tables.positions);
        problem.feed(key_input_, draw_heads(keys_, setup_.key_format, tables.positions, guides, random));
        problem.feed(value_input_, draw_heads(values_, setup_.value_format, tables.positions, {}, random));
    }

private:
    bool is_guided() const { return takes_guides(setup_.key_format); }

    const AttentionSetup& setup_;
    HeadSteps queries_, keys_, values_;
    Value key_input_, value_input_, slots_, positions_;
};

int64_t query_size(const AttentionSetup& setup) { return setup.chain ? setup.chain->key_size : setup.key_size; }

std::vector<float> padded_bias(const Batch& batch, int64_t width) {
    std::vector<float> bias;
    for (const Sequence& sequence : batch) {
        for (int64_t at = 0; at < std::ssize(sequence.bias); at += sequence.length) {
            append(bias, sequence.bias, at, sequence.length);
            bias.insert(bias.end(), width - sequence.length, NAN);
        }
    }
    return bias;
}

}  // namespace

Problem attention_problem(const AttentionSetup& setup, const std::vector<Batch>& batches, Random& random) {
    using Slot = op::Attention;
    Paging paging = lay_out(setup, batches, random);
    Problem problem = {.bounds = paging.bounds,
                       .tolerance = std::max(tolerance_for(setup.key_format), tolerance_for(setup.value_format))};
    std::vector<Value> inputs(Slot::input_count);
    const Value queries = problem.step_input(Format::f32, {Symbol::tokens, setup.heads, query_size(setup)});
    inputs[Slot::queries] = queries;
    inputs[Slot::keys] = problem.cache(setup.key_format, {paging.pages, setup.cache_heads, page_tokens, setup.key_size},
                                       Use::keys, paging.slots, std::move(paging.keys));
    if (!setup.attention.latent_size)
        inputs[Slot::values] =
            problem.cache(setup.value_format, {paging.pages, setup.cache_heads, page_tokens, setup.value_size},
                          Use::values, paging.slots, std::move(paging.values));
    inputs[Slot::sequences] = problem.step_input(Format::i32, {Symbol::sequences, 4});
    inputs[Slot::page_table] = problem.step_input(Format::i32, {Symbol::page_entries});
    if (setup.bias_heads)
        inputs[Slot::bias] = problem.step_input(
            Format::f32, {Symbol::tokens, setup.bias_heads, std::max(setup.bias_pitch, paging.longest)},
            setup.bias_pitch ? paging.longest : 0);
    if (!setup.slopes.empty()) inputs[Slot::slopes] = problem.constant({setup.heads}, setup.slopes);
    if (!setup.sinks.empty()) inputs[Slot::sinks] = problem.constant({setup.heads}, setup.sinks);

    std::optional<Chain> chain;
    if (setup.chain) chain.emplace(setup, random).build(problem, inputs);
    const Value result = problem.graph.apply(setup.attention, inputs);
    problem.graph.add_output(chain ? chain->rotate_back(problem.graph, result) : result);
    if (chain && setup.chain->shows_queries) problem.graph.add_output(inputs[Slot::queries]);

    for (size_t i = 0; i < batches.size(); i++) {
        const BatchTables& tables = paging.batches[i];
        std::vector<float> all_queries;
        for (const Sequence& sequence : batches[i])
            append(all_queries, sequence.queries, 0, std::ssize(sequence.queries));
        problem.add_launch(tables.counts());
        problem.feed(queries, all_queries);
        problem.feed(inputs[Slot::sequences], tables.spans);
        problem.feed(inputs[Slot::page_table], tables.page_table);
        if (setup.bias_heads) problem.feed(inputs[Slot::bias], padded_bias(batches[i], paging.longest));
        if (chain) chain->feed(problem, tables, all_queries, random);
    }
    return problem;
}

Sequence random_sequence(const AttentionSetup& setup, int64_t tokens, int64_t length, Random& random) {
    Sequence sequence = {tokens,
                         length,
                         random.uniform(tokens * setup.heads * query_size(setup), -1.7f, 1.7f),
                         random.bell(length * setup.cache_heads * setup.key_size),
                         random.bell(length * setup.cache_heads * setup.value_size),
                         random.bell(tokens * setup.bias_heads * length)};
    for (float& term : sequence.bias)
        if (random.below(4) == 0) term = -INFINITY;
    return sequence;
}

AttentionSetup plain_setup(Format keys, Format values, int64_t heads, int64_t cache_heads, int64_t key_size,
                           int64_t value_size) {
    return {keys, values, heads, cache_heads, key_size, value_size, {1 / std::sqrt(static_cast<float>(key_size))}};
}

AttentionSetup chain_setup(Format keys, Format values, int64_t heads, int64_t cache_heads,
                           const AttentionChain& chain) {
    const auto stored = [](Format format, int64_t size) { return round_up(size, info(format).block_elements); };
    AttentionSetup setup =
        plain_setup(keys, values, heads, cache_heads, stored(keys, chain.key_size), stored(values, chain.value_size));
    setup.chain = chain;
    return setup;
}

void mark_edges(const AttentionSetup& setup, Sequence& sequence) {
    const int64_t window = setup.attention.window, row = setup.cache_heads * setup.value_size;
    const float gain = std::sqrt(static_cast<float>(window ? std::min(window, sequence.length) : sequence.length)) / 4;
    const int64_t first = window ? sequence.length - window : 0;
    for (const int64_t j : {first - 1, first, sequence.length - 1})
        if (j >= 0 && gain > 1)
            for (float& value : std::span(sequence.values).subspan(j * row, row)) value *= gain;
}

std::vector<float> alibi_slopes(int64_t heads, float max_bias) {
    const auto whole = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(heads)));
    std::vector<float> slopes(heads);
    for (int64_t h = 0; h < heads; h++)
        slopes[h] = std::exp2(-max_bias * (h < whole ? h + 1 : h - whole + 0.5) / whole);
    return slopes;
}

}  // namespace skiff::checks
