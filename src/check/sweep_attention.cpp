// Cases for Attention, CacheWrite and the chain that fuses around them.
#include <algorithm>

#include "check/attention_problem.h"
#include "check/sweep_builder.h"

namespace skiff::checks {
namespace {

using enum SweepSize;
using enum Format;

constexpr Format cache_formats[] = {f16, bf16, q8_0, q4_0};
constexpr Format rarer_cache_formats[] = {q4_1, q5_0, q5_1, iq4_nl};

struct SequenceSize {
    int64_t tokens;
    int64_t length;
};

using SequenceSizes = std::vector<SequenceSize>;
using Reshape = std::function<void(Sequence&)>;

// The same plan then gets nothing, and last a smaller batch.
void add_case(SweepBuilder& sweep, SweepSize size, std::string_view kind, const AttentionSetup& setup,
              const SequenceSizes& extents, const Reshape& reshape = {}) {
    int64_t tokens = 0, longest = 0;
    for (const SequenceSize& extent : extents) {
        tokens += extent.tokens;
        longest = std::max(longest, extent.length);
    }
    const std::string name =
        fmt::format("attention/{}/{}-{}/d{}-{}/h{}-{}/s{}/t{}/n{}", kind, info(setup.key_format).name,
                    info(setup.value_format).name, setup.chain ? setup.chain->key_size : setup.key_size,
                    setup.chain ? setup.chain->value_size : setup.value_size, setup.heads, setup.cache_heads,
                    extents.size(), tokens, longest);
    sweep.add(size, name, [=](Random& random) {
        const int64_t fewer = extents[0].tokens / 3 + 1;
        std::vector<Batch> batches;
        for (const SequenceSizes& launch :
             {extents, {}, {{fewer, fewer + random.below(std::min<int64_t>(longest, 70))}}}) {
            Batch& batch = batches.emplace_back();
            for (const SequenceSize& extent : launch) {
                Sequence& sequence = batch.emplace_back(random_sequence(setup, extent.tokens, extent.length, random));
                reshape ? reshape(sequence) : mark_edges(setup, sequence);
            }
        }
        return attention_problem(setup, batches, random);
    });
}

void add_format_pairs(SweepBuilder& sweep) {
    for (const Format keys : cache_formats) {
        for (const Format values : cache_formats) {
            const AttentionSetup setup = plain_setup(keys, values, 8, 2, 128, 128);
            add_case(sweep, small, "pair", plain_setup(keys, values, 2, 1, 64, 32), {{keys == values ? 1 : 2, 67}});
            add_case(sweep, quick, "pair", setup, {{1, 700}});
            add_case(sweep, keys == values ? quick : full, "pair", setup, {{70, 200}});
        }
    }
    add_case(sweep, small, "prompt", plain_setup(f16, f16, 2, 1, 32, 32), {{33, 33}});
    add_case(sweep, small, "prompt", plain_setup(q4_0, q8_0, 1, 1, 32, 32), {{34, 70}});
}

void add_head_shapes(SweepBuilder& sweep) {
    constexpr std::pair<int64_t, int64_t> sizes[] = {{40, 40},   {64, 64},   {72, 72},   {80, 80},   {96, 64},
                                                     {100, 100}, {112, 112}, {64, 160},  {192, 128}, {256, 256},
                                                     {320, 256}, {512, 512}, {576, 512}, {576, 576}};
    int turn = 0;
    for (const auto& [key_size, value_size] : sizes) {
        const bool whole_blocks = key_size % 32 == 0;
        const Format other = !whole_blocks ? bf16 : turn++ % 2 ? q8_0 : q4_0;
        const auto setup = [&](Format format) { return plain_setup(format, format, 4, 2, key_size, value_size); };
        add_case(sweep, quick, "size", setup(whole_blocks ? other : f16), {{1, 300}});
        add_case(sweep, full, "size", setup(whole_blocks ? f16 : other), {{3, 131}});
        add_case(sweep, quick, "size", setup(turn % 3 == 1 ? other : f16), {{40, 90}});
    }
    add_case(sweep, small, "size", plain_setup(f16, bf16, 3, 1, 40, 72), {{2, 9}});
    for (const int64_t ratio : {1, 2, 3, 5, 6, 7, 8, 12, 16, 17, 32}) {
        const Format format = cache_formats[(ratio + 3) % 4];
        add_case(sweep, quick, "group", plain_setup(q4_0, q4_0, 2 * ratio, 2, 128, 128), {{1, 200}});
        add_case(sweep, full, "group", plain_setup(format, format, 3 * ratio, 3, 64, 64), {{ratio % 2 ? 5 : 37, 140}});
    }
    add_case(sweep, full, "group", plain_setup(q8_0, q8_0, 32, 1, 576, 512), {{2, 150}});
}

void add_latents(SweepBuilder& sweep) {
    const auto add = [&](SweepSize size, Format format, int64_t heads, int64_t key_size, int64_t latent_size,
                         const SequenceSizes& extents) {
        AttentionSetup setup = plain_setup(format, format, heads, 1, key_size, latent_size);
        setup.attention.latent_size = latent_size;
        add_case(sweep, size, "latent", setup, extents);
    };
    add(small, f16, 3, 44, 20, {{2, 67}});
    add(small, q8_0, 2, 96, 64, {{1, 9}, {2, 2}});
    for (const Format format : cache_formats) {
        add(quick, format, 5, 96, 64, {{1, 600}, {20, 70}});
        add(format == q4_0 ? quick : full, format, 16, 576, 512, {{1, 150}});
        add(full, format, 40, 288, 256, {{3, 1100}, {1, 1}});
        add(full, format, 16, 576, 512, {{70, 300}});
    }
    add(full, f16, 128, 576, 512, {{1, 2100}});
}

void add_lengths(SweepBuilder& sweep) {
    int turn = 0;
    for (const int64_t tokens : {2, 3, 4, 8, 9, 16, 17, 31, 32, 33, 64, 65, 128, 129, 257, 512}) {
        const Format format = turn % 2 ? q4_0 : cache_formats[turn / 2 % 3];
        add_case(sweep, tokens <= 65 ? quick : full, "queries", plain_setup(format, format, 8, 2, 128, 128),
                 {{tokens, tokens + (turn % 3 ? 150 : 0)}});
        turn++;
    }
    for (const Format format : {f16, q8_0, q4_0}) {
        const AttentionSetup setup = plain_setup(format, format, 8, 2, 128, 128);
        add_case(sweep, quick, "length", setup, {{1, 1}});
        add_case(sweep, quick, "length", setup, {{1, 2}, {1, 63}, {1, 64}, {1, 65}, {1, 127}, {1, 128}, {1, 129}});
        add_case(sweep, format == q4_0 ? quick : full, "length", setup, {{1, 4097}});
        add_case(sweep, full, "length", setup, {{1, 20011}});
        add_case(sweep, full, "length", plain_setup(format, format, 4, 1, 64, 64), {{70, 17000}});
    }
    add_case(sweep, full, "length", plain_setup(q4_0, q4_0, 32, 8, 128, 128), {{1, 16385}});
    add_case(sweep, full, "length", plain_setup(q4_0, q4_0, 8, 2, 128, 128), {{16, 9000}});
    add_case(sweep, full, "length", plain_setup(q8_0, q4_0, 4, 1, 128, 128), {{512, 2500}});
}

void add_ragged_batches(SweepBuilder& sweep) {
    add_case(sweep, small, "ragged", plain_setup(q8_0, f16, 2, 2, 32, 32), {{1, 65}, {4, 4}, {1, 1}, {2, 20}});
    SequenceSizes decoding, mixed;
    for (int64_t i = 0; i < 40; i++) {
        decoding.push_back({1, 1 + i * i * 37 % 400});
        const int64_t tokens = i % 13 == 5 ? 30 + 2 * i : i % 4 == 3 ? 1 + i / 4 : 1;
        mixed.push_back({tokens, tokens + i * 53 % 300});
    }
    for (const Format format : cache_formats) {
        const AttentionSetup setup = plain_setup(format, format, 6, 2, 64, 64);
        add_case(sweep, format == q4_0 ? quick : full, "ragged", setup, decoding);
        add_case(sweep, format == q8_0 ? quick : full, "ragged", setup, mixed);
        add_case(sweep, quick, "ragged", setup, {{3, 500}, {1, 1}, {31, 31}, {7, 64}});
        add_case(sweep, format == f16 ? quick : full, "ragged", plain_setup(format, format, 4, 1, 128, 128),
                 {{1, 3000}, {130, 130}, {1, 5}, {65, 400}, {2, 64}});
    }
}

void add_options(SweepBuilder& sweep, SweepSize size, const AttentionSetup& plain, const SequenceSizes& extents) {
    const auto add = [&](std::string_view kind, const std::function<void(AttentionSetup&)>& change) {
        AttentionSetup setup = plain;
        change(setup);
        add_case(sweep, size, kind, setup, extents);
    };
    const std::vector<float> slopes = alibi_slopes(plain.heads, 8), sinks = Random("sinks").uniform(plain.heads, -1, 6);
    const int64_t window = size == small ? 5 : 100;
    add("window", [&](AttentionSetup& setup) { setup.attention.window = window; });
    add("alibi", [&](AttentionSetup& setup) { setup.slopes = slopes; });
    add("soft_cap", [](AttentionSetup& setup) { setup.attention.soft_cap = 1.5f; });
    add("sinks", [&](AttentionSetup& setup) { setup.sinks = sinks; });
    add("bias", [](AttentionSetup& setup) { setup.bias_heads = 1; });
    add("bidirectional_alibi", [&](AttentionSetup& setup) {
        setup.attention.causal = false;
        setup.slopes = slopes;
    });
    add("all_options", [&](AttentionSetup& setup) {
        setup.attention = {plain.attention.scale, false, window + 28, 4};
        setup.bias_heads = plain.heads;
        setup.slopes = slopes;
        setup.sinks = sinks;
    });
}

void add_magnitudes(SweepBuilder& sweep, int64_t tokens) {
    const auto scaled = [](std::vector<float> Sequence::* part, float factor) -> Reshape {
        return [=](Sequence& sequence) {
            for (float& value : sequence.*part) value *= factor;
        };
    };
    const auto setup = [](Format format) { return plain_setup(format, format, 4, 1, 128, 128); };
    const SequenceSizes extents = {{tokens, 1500}};
    for (const Format format : {f16, q4_0}) {
        add_case(sweep, quick, "large_values", setup(format), extents, scaled(&Sequence::values, 1.5e4f));
        add_case(sweep, full, "small_values", setup(format), extents, scaled(&Sequence::values, 2e-3f));
    }
    add_case(sweep, quick, "large_values", setup(bf16), extents, scaled(&Sequence::values, 1e6f));
    add_case(sweep, quick, "sharp_scores", setup(f16), extents, scaled(&Sequence::queries, 4));
    add_case(sweep, full, "key_outliers", setup(q8_0), extents, [](Sequence& sequence) {
        for (size_t at = 0; at < sequence.keys.size(); at++) sequence.keys[at] *= at % 61 == 0 ? 6 : 0.5f;
    });
}

void add_chains(SweepBuilder& sweep) {
    const auto halves = [](int64_t dims) { return RopeSettings{RopeSettings::Mode::halves, dims}; };
    const auto adjacent = [](int64_t dims) { return RopeSettings{.dims = dims}; };
    const auto add = [&](SweepSize size, const AttentionSetup& setup, const SequenceSizes& extents) {
        add_case(sweep, size, "chain", setup, extents);
    };
    add(small, chain_setup(q4_0, q4_0, 2, 1, {64, 64, true, halves(64)}), {{1, 66}});
    add(small, chain_setup(q8_0, f16, 2, 2, {40, 40, false, adjacent(20)}), {{3, 3}, {2, 9}});
    add(small, chain_setup(bf16, q8_0, 2, 1, {32, 48, true}), {{2, 5}});
    for (const SequenceSizes& extents : {SequenceSizes{{1, 200}}, {{4, 66}, {1, 1}, {1, 900}}, {{70, 100}, {1, 64}}}) {
        const SweepSize rare = extents.size() == 3 ? full : quick;
        add(quick, chain_setup(q4_0, q4_0, 8, 2, {128, 128, false, adjacent(128)}), extents);
        add(rare, chain_setup(q8_0, q4_0, 4, 2, {128, 128, true, halves(128)}), extents);
        add(rare, chain_setup(f16, f16, 9, 3, {64, 64, false, adjacent(64)}), extents);
        add(rare, chain_setup(q4_0, q8_0, 3, 3, {80, 80, false, halves(32)}), extents);
        add(full, chain_setup(q8_0, q8_0, 2, 2, {100, 72}), extents);
        add(full, chain_setup(bf16, q4_0, 7, 1, {256, 256, true, halves(64)}), extents);
        add(full, chain_setup(f16, bf16, 3, 3, {64, 64}), extents);
    }
    add(full, chain_setup(q4_0, q4_0, 32, 8, {128, 128, false, adjacent(128)}), {{1, 3000}});
    add(full, chain_setup(q4_0, q4_0, 8, 2, {64, 64, true, halves(64)}), {{512, 600}});
    add(full, chain_setup(q8_0, q4_0, 4, 1, {576, 512, false, RopeSettings{.dims = 64, .offset = 512}}), {{2, 70}});
}

// With a window of one key, attention gives back each value as it was stored, which shows how it was rounded.
void add_cache_writes(SweepBuilder& sweep, Format format) {
    for (const int64_t tokens : {5, 150}) {
        sweep.add(tokens == 5 ? small : quick, fmt::format("cache_write/{}/t{}", info(format).name, tokens),
                  [=](Random& random) {
                      AttentionSetup setup = chain_setup(format, format, 3, 3, {32, 96});
                      setup.attention.window = 1;
                      Problem problem =
                          attention_problem(setup, {{random_sequence(setup, tokens, tokens + 125, random)}}, random);
                      problem.tolerance = 1e-3;
                      return problem;
                  });
    }
}

// Every key is one that the step itself rounds, and they are so few that each code shows.
void add_guided_keys(SweepBuilder& sweep) {
    const RopeSettings rope = {RopeSettings::Mode::halves, 32};
    add_case(sweep, small, "guided", chain_setup(q4_0, f16, 6, 1, {80, 32, true, rope}), {{3, 3}});
    add_case(sweep, small, "guided_apart", chain_setup(q4_0, q4_0, 4, 2, {32, 32, false, rope, true}), {{3, 3}});
    for (const int64_t group : {1, 4, 9})
        add_case(sweep, quick, "guided", chain_setup(q4_0, q4_0, 2 * group, 2, {160, 32, group == 9, rope}), {{5, 5}});
    for (const Format format : rarer_cache_formats)
        add_case(sweep, quick, "guided", chain_setup(format, q4_0, 6, 2, {64, 64, false, rope}), {{5, 5}});
}

void add_rarer_formats(SweepBuilder& sweep) {
    for (const Format format : rarer_cache_formats) {
        add_cache_writes(sweep, format);
        add_case(sweep, small, "pair", plain_setup(format, format, 2, 1, 96, 96), {{2, 67}});
        add_case(sweep, quick, "pair", plain_setup(format, format, 4, 1, 128, 128), {{20, 150}, {1, 600}});
        for (const Format other : cache_formats) {
            add_case(sweep, other == q8_0 ? quick : full, "pair", plain_setup(format, other, 4, 2, 64, 64), {{1, 130}});
            add_case(sweep, other == f16 ? quick : full, "pair", plain_setup(other, format, 4, 2, 64, 64), {{1, 130}});
        }
        for (const Format other : rarer_cache_formats)
            add_case(sweep, full, "pair", plain_setup(format, other, 8, 2, 128, 128), {{70, 200}});
        AttentionSetup latent = plain_setup(format, format, 5, 1, 96, 64);
        latent.attention.latent_size = 64;
        add_case(sweep, quick, "latent", latent, {{3, 70}});
    }
}

}  // namespace

void add_attention_cases(SweepBuilder& sweep) {
    for (const Format format : cache_formats) add_cache_writes(sweep, format);
    add_format_pairs(sweep);
    add_head_shapes(sweep);
    add_latents(sweep);
    add_lengths(sweep);
    add_ragged_batches(sweep);
    add_options(sweep, small, plain_setup(f16, q8_0, 3, 1, 32, 32), {{2, 75}, {1, 3}});
    add_options(sweep, quick, plain_setup(q4_0, q4_0, 12, 3, 64, 64), {{1, 1000}});
    add_options(sweep, quick, plain_setup(f16, f16, 6, 2, 64, 64), {{70, 330}, {1, 150}, {5, 5}});
    add_options(sweep, full, plain_setup(q8_0, q8_0, 6, 2, 128, 128), {{9, 700}, {2, 40}});
    add_magnitudes(sweep, 1);
    add_magnitudes(sweep, 40);
    add_chains(sweep);
    add_guided_keys(sweep);
    add_rarer_formats(sweep);
}

}  // namespace skiff::checks
