// Every pair of cache types at every head size, and with sparse lists. Each point of that grid draws a group ratio,
// options and bounds. Those fix its kernels, which then meet several batches.
#include <algorithm>
#include <cmath>

#include "check/attention_problem.h"
#include "check/sparse_problem.h"
#include "check/sweep_builder.h"

namespace skiff::checks {
namespace {

constexpr int batches_per_point = 7, most_ratio = 32, grid_sequences = 4, grid_page_entries = 64;

struct HeadSizes {
    int64_t keys, values;
};
constexpr HeadSizes grid_head_sizes[] = {{40, 40},   {64, 64},   {72, 72},   {80, 80},   {96, 64},   {112, 112},
                                         {128, 128}, {192, 128}, {256, 256}, {320, 256}, {512, 512}, {576, 512}};

struct Variant {
    std::string_view name;
    enum Bias { none, shared, by_head } bias = none;
    bool bidirectional = false, window = false, soft_cap = false, alibi = false, sinks = false;
};
constexpr Variant grid_variants[] = {
    {"causal"},
    {.name = "bidirectional", .bidirectional = true},
    {.name = "window", .window = true},
    {.name = "sinks", .sinks = true},
    {.name = "window_sinks", .window = true, .sinks = true},
    {.name = "alibi", .alibi = true},
    {.name = "soft_cap", .soft_cap = true},
    {.name = "mask", .bias = Variant::shared, .bidirectional = true},
    {.name = "head_bias", .bias = Variant::by_head},
    {"all_options", Variant::shared, true, true, true, true, true},
};

template <class Items>
auto draw_from(const Items& items, Random& random) {
    return items[random.below(std::ssize(items))];
}

struct Load {
    int64_t token_bound, ratio, cache_heads;
};

// Many queries get fewer heads, since the reference is slow.
Load draw_load(const HeadSizes& sizes, Random& random) {
    constexpr int64_t bounds[] = {1, 1, 1, 2, 4, 8, 16, 31, 33, 64, 129, 512}, most_products = 100'000'000;
    const int64_t bound = draw_from(bounds, random);
    const int64_t most_heads =
        std::clamp<int64_t>(2 * most_products / (bound * bound * (sizes.keys + sizes.values)), 1, most_ratio);
    const int64_t ratio = 1 + random.below(random.below(2) ? most_heads : std::min<int64_t>(most_heads, 8));
    return {bound, ratio, 2 * ratio <= most_heads ? 1 + random.below(2) : 1};
}

int32_t longest_for(int64_t token_bound) { return static_cast<int32_t>(std::max<int64_t>(token_bound, 600)); }

std::vector<Extent> draw_batch(int number, int64_t token_bound, Random& random) {
    const auto bound = static_cast<int32_t>(token_bound);
    const auto up_to = [&](int32_t most) { return 1 + random.below(most); };
    const auto after = [&](int32_t tokens, int32_t most_before) {
        return Extent{tokens, tokens + random.below(most_before + 1)};
    };
    switch (number) {
        case 0: return {{bound, bound}};
        case 1: return {after(1, 61)};
        case 2: {
            const auto page_edge = static_cast<int32_t>(page_tokens * up_to(2));
            return {{1, page_edge + random.below(3) - 1}};
        }
        case 3: return {{up_to(std::min(bound, 2)), longest_for(bound) - random.below(300)}};
        case 4: return {after(up_to(std::min(bound, 200)), 40)};
        case 5: return {after(up_to(std::min(bound, 9)), 150)};
        default: break;
    }
    std::vector<Extent> ragged;
    for (int32_t left = std::min(bound, 48); left > 0 && ragged.size() < grid_sequences; left -= ragged.back().tokens)
        ragged.push_back(after(up_to((left + 1) / 2), 90));
    return ragged;
}

// The same for every batch of a point, so that they get the same kernels.
Bounds grid_bounds(int64_t tokens) {
    return {.tokens = tokens,
            .sequences = std::min<int64_t>(tokens, grid_sequences),
            .page_entries = grid_page_entries,
            .sequence_tokens = tokens};
}

std::string batch_name(int number, const std::vector<Extent>& extents) {
    int32_t tokens = 0, longest = 0;
    for (const Extent& extent : extents) {
        tokens += extent.tokens;
        longest = std::max(longest, extent.length);
    }
    return fmt::format("b{}/s{}/t{}/n{}", number, extents.size(), tokens, longest);
}

enum class BiasPattern { holes, steep, past_f16, below_f16, hidden_runs };
constexpr std::array bias_pattern_names = {"holes", "steep", "past_f16", "below_f16", "hidden_runs"};

// random_sequence() has made a bias with holes.
void apply_pattern(BiasPattern pattern, Sequence& sequence, Random& random) {
    for (auto row = sequence.bias.begin(); row != sequence.bias.end(); row += sequence.length) {
        if (pattern == BiasPattern::steep) {
            // Its exponential overflows f16, unless the maximum is taken after adding it.
            for (int64_t j = 0; j < sequence.length; j++) row[j] += random.below(3) == 0 ? 30 : 0;
        } else if (pattern == BiasPattern::hidden_runs) {
            std::fill_n(row, random.below(4) == 0 ? sequence.length : random.below(sequence.length), -INFINITY);
        } else if (pattern != BiasPattern::holes) {
            // At this size f32 has too few bits left for a score, so the terms lie far enough apart to decide alone.
            const std::vector<int32_t> ranks = random.permutation(sequence.length);
            const float sign = pattern == BiasPattern::past_f16 ? 1 : -1;
            for (int64_t j = 0; j < sequence.length; j++) row[j] = sign * (66'000 + 1024 * ranks[j]);
        }
    }
}

// A head that is not whole blocks of its cache's type goes the way that models take, through a rotation that pads it.
AttentionSetup grid_setup(Format keys, Format values, const HeadSizes& sizes, const Load& load, const Variant& variant,
                          Random& random) {
    const int64_t cache_heads = load.cache_heads, heads = load.ratio * cache_heads;
    AttentionSetup setup = chain_setup(keys, values, heads, cache_heads, {sizes.keys, sizes.values});
    if (setup.key_size == sizes.keys && setup.value_size == sizes.values) setup.chain.reset();
    setup.attention.causal = !variant.bidirectional;
    if (variant.window) setup.attention.window = 2 + random.below(140);
    if (variant.soft_cap) setup.attention.soft_cap = 1.5f;
    if (variant.alibi) setup.slopes = alibi_slopes(heads, 8);
    if (variant.sinks) setup.sinks = random.uniform(heads, -1, 6);
    setup.bias_heads = variant.bias == Variant::by_head ? heads : variant.bias == Variant::shared;
    return setup;
}

void add_dense_point(SweepBuilder& sweep, Format keys, Format values, const HeadSizes& sizes) {
    const std::string point = fmt::format("{}-{}/d{}-{}", info(keys).name, info(values).name, sizes.keys, sizes.values);
    Random drawing(point);
    const Variant variant = draw_from(grid_variants, drawing);
    const Load load = draw_load(sizes, drawing);
    AttentionSetup setup = grid_setup(keys, values, sizes, load, variant, drawing);
    const int64_t bound = load.token_bound;
    setup.least_bias_width = longest_for(bound);
    const std::string group =
        fmt::format("attention/grid/{}/h{}-{}/{}", point, setup.heads, setup.cache_heads, variant.name);
    const int first_pattern = drawing.below(bias_pattern_names.size());
    for (int number = 0; number < batches_per_point; number++) {
        const std::vector<Extent> extents = draw_batch(number, bound, drawing);
        const size_t pattern = (first_pattern + number) % bias_pattern_names.size();
        std::string name = batch_name(number, extents);
        if (setup.bias_heads) name += fmt::format("/{}", bias_pattern_names[pattern]);
        sweep.add_to_group(group, name, [=](Random& random) {
            Batch batch;
            for (const auto [tokens, length] : extents) {
                mark_edges(setup, batch.emplace_back(random_sequence(setup, tokens, length, random)));
                apply_pattern(static_cast<BiasPattern>(pattern), batch.back(), random);
            }
            Problem problem = attention_problem(setup, {batch}, random);
            problem.bounds = grid_bounds(bound);
            return problem;
        });
    }
}

void add_sparse_point(SweepBuilder& sweep, Format keys, Format values) {
    constexpr HeadSizes sizes[] = {{64, 64}, {128, 128}, {192, 128}, {256, 256}, {576, 512}};
    const std::string point = fmt::format("{}-{}", info(keys).name, info(values).name);
    Random drawing(point);
    const auto [width, value_size] = draw_from(sizes, drawing);
    const Load load = draw_load({width, value_size}, drawing);
    const int64_t bound = load.token_bound, heads = load.ratio * load.cache_heads, run = 1 + drawing.below(4);
    const op::SparseAttention op = {1 / std::sqrt(static_cast<float>(width)), value_size, 1, run};
    SparseSetup setup = {keys, values, heads, load.cache_heads, width, op, 1 + drawing.below(100 / run)};
    const std::string group =
        fmt::format("attention/grid/{}/d{}-{}/h{}-{}/sparse", point, width, value_size, heads, load.cache_heads);
    for (int number = 0; number < batches_per_point; number++) {
        setup.extents = draw_batch(number, bound, drawing);
        setup.as_indexed = number % 2 == 0;
        sweep.add_to_group(group, batch_name(number, setup.extents), [=](Random& random) {
            Problem problem = sparse_problem(setup, random);
            problem.bounds = grid_bounds(bound);
            return problem;
        });
    }
}

}  // namespace

void add_attention_grid(SweepBuilder& sweep) {
    for (const FormatInfo& keys : all_formats()) {
        for (const FormatInfo& values : all_formats()) {
            if (!is_cache_format(keys.format) || !is_cache_format(values.format)) continue;
            for (const HeadSizes& sizes : grid_head_sizes) add_dense_point(sweep, keys.format, values.format, sizes);
            add_sparse_point(sweep, keys.format, values.format);
        }
    }
}

}  // namespace skiff::checks
