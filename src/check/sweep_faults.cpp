// Faults that attention kernels of other engines have had, each as an input and its right result.
#include <algorithm>
#include <cmath>

#include "check/attention_problem.h"
#include "check/run.h"
#include "check/sweep_builder.h"

namespace skiff::checks {
namespace {

using enum SweepSize;
using enum Format;

constexpr int64_t heads = 2, head_size = 64;

// A run of keys that are alike.
struct Keys {
    int64_t count;
    float score;
    float value;
    bool masked = false;
};

struct Literal {
    std::vector<Keys> keys;
    float result;  // every element of it
    bool sink = false;
    Format format = f16;
};

// Every query sees every key that is not masked, so all give one result.
Problem literal_problem(const Literal& literal, int64_t tokens, Random& random) {
    AttentionSetup setup = {literal.format, literal.format, heads, 1, head_size, head_size, {1, false}};
    if (literal.sink) setup.sinks.assign(heads, 0);
    if (std::ranges::any_of(literal.keys, &Keys::masked)) setup.bias_heads = 1;
    Sequence sequence = {tokens, 0, std::vector<float>(tokens * heads * head_size, 1)};
    std::vector<float> mask;
    for (const Keys& keys : literal.keys) {
        sequence.length += keys.count;
        sequence.keys.insert(sequence.keys.end(), keys.count * head_size, keys.score / head_size);
        sequence.values.insert(sequence.values.end(), keys.count * head_size, keys.value);
        mask.insert(mask.end(), keys.count, keys.masked ? -INFINITY : 0);
    }
    for (int64_t t = 0; t < tokens * setup.bias_heads; t++)
        sequence.bias.insert(sequence.bias.end(), mask.begin(), mask.end());
    Problem problem = attention_problem(setup, {{sequence}}, random);
    problem.launches[0].expected = {std::vector<float>(tokens * heads * head_size, literal.result)};
    return problem;
}

// Once for each of the two kinds of kernel: one query, and a prompt.
void add_literal(SweepBuilder& sweep, const std::string& name, const Literal& literal) {
    int64_t length = 0;
    for (const Keys& keys : literal.keys) length += keys.count;
    for (const int64_t tokens : {1, 40})
        if (tokens <= length)
            sweep.add(tokens == 1 && length <= 200 ? small : quick, fmt::format("fault/{}/t{}", name, tokens),
                      [=](Random& random) { return literal_problem(literal, tokens, random); });
}

Keys gap(int64_t count) { return {count, 0, 100, true}; }

void add_literals(SweepBuilder& sweep) {
    for (const Format format : {f16, q8_0, q4_0})
        add_literal(sweep, fmt::format("fp16-overflow/{}", info(format).name),
                    {{{4096, 0, 1000}}, 1000, false, format});
    add_literal(sweep, "masked-rows/very_low_scores", {{{1, -60000, 1}, {1, -60000, 3}}, 2});
    add_literal(sweep, "masked-rows/many_very_low_scores", {{{32, -60000, 1}, {32, -60000, 3}}, 2});
    add_literal(sweep, "masked-rows/all_masked", {{gap(70)}, 0});
    add_literal(sweep, "masked-rows/all_splits_masked", {{gap(2048)}, 0});
    add_literal(sweep, "masked-rows/empty_split", {{{512, 0, 1}, {512, 0, 3}, gap(1024)}, 2});
    for (const int64_t tile : {64, 1024}) {
        add_literal(sweep, fmt::format("masked-rows/first_{}_masked", tile), {{gap(tile), {tile, -200, 1}}, 1});
        add_literal(sweep, fmt::format("masked-rows/last_{}_masked", tile), {{{tile, -200, 1}, gap(tile)}, 1});
    }
    // Devices split by length, so these gaps give from one split to many.
    for (const int64_t count : {63, 511, 4095})
        add_literal(sweep, fmt::format("sinks/gap_of_{}", count), {{{1, 0, 1}, gap(count)}, 0.5f, true});
    add_literal(sweep, "sinks/gap_first", {{gap(4095), {1, 0, 1}}, 0.5f, true});
}

Outcome stale_cache(Device& device, Format format) {
    Random random("stale");
    const AttentionSetup setup = plain_setup(format, format, heads, 1, head_size, head_size);
    const Problem problem = attention_problem(setup, {{random_sequence(setup, 1, 33, random)}}, random);
    Outcome outcome = judge(device, problem);
    if (outcome.verdict != Outcome::passed) return outcome;
    const Result<Run> poisoned = run_problem(device, problem), zeroed = run_problem(device, problem, std::byte{0});
    if (!poisoned || !zeroed) return Outcome::of_error((poisoned ? zeroed : poisoned).error());
    if (poisoned->outputs != zeroed->outputs) return Outcome::of_error(fail("unused slots change the result"));
    return outcome;
}

void add_random(SweepBuilder& sweep, SweepSize size, const std::string& name, const AttentionSetup& setup,
                int64_t tokens, int64_t length) {
    sweep.add(size, fmt::format("fault/{}/t{}", name, tokens), [=](Random& random) {
        return attention_problem(setup, {{random_sequence(setup, tokens, length, random)}}, random);
    });
}

void add_vast_offsets(SweepBuilder& sweep) {
    // Pages that lie past 2^32 bytes, and so past 2^31 elements.
    for (const auto& [format, tokens] : {std::pair(f16, 1), {f16, 40}, {q4_0, 1}}) {
        AttentionSetup setup = plain_setup(format, format, 16, 8, 128, 32);
        setup.first_page = (int64_t{1} << 32) / stored_bytes(format, 8 * page_tokens * 128) + 1;
        add_random(sweep, full, fmt::format("int32-index/pages/{}", info(format).name), setup, tokens, 200);
    }
    // The last row of the bias starts past 2^31 elements.
    AttentionSetup setup = plain_setup(f16, f16, heads, 1, head_size, head_size);
    setup.bias_heads = 1;
    setup.bias_pitch = (int64_t{1} << 26) + 64;
    add_random(sweep, full, "int32-index/bias", setup, 33, 200);
}

}  // namespace

void add_fault_cases(SweepBuilder& sweep) {
    add_literals(sweep);
    for (const Format format : {f16, bf16, q8_0, q4_0})
        sweep.add(small, {fmt::format("fault/stale-cache/{}", info(format).name),
                          [format](Device& device) { return stale_cache(device, format); }});
    for (const Format format : {f16, q4_0}) {
        AttentionSetup setup = plain_setup(format, format, 8, 2, head_size, head_size);
        setup.attention.window = 128;
        setup.sinks = {0, 1, 2, 3, 4, 5, 6, 7};
        for (const int64_t tokens : {1, 16, 48})
            add_random(sweep, quick, fmt::format("sliding-window/{}", info(format).name), setup, tokens, 1024);
    }
    for (const int64_t ratio : {1, 2, 3, 5, 7, 16})
        add_random(sweep, quick, fmt::format("gqa/d192-128/ratio{}", ratio), plain_setup(f16, f16, ratio, 1, 192, 128),
                   ratio % 2 ? 1 : 34, 100);
    add_random(sweep, quick, "gqa/d512-512/ratio5", plain_setup(f16, f16, 5, 1, 512, 512), 1, 100);
    add_vast_offsets(sweep);
}

}  // namespace skiff::checks
