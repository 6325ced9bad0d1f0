#include "check/sparse_problem.h"

#include <algorithm>

#include "check/judge.h"

namespace skiff::checks {
namespace {

using enum Format;

// Distinct numbers in any order, among which some choose nothing. One token in four chooses nothing at all.
std::vector<int32_t> random_choice(Random& random, const SparseSetup& setup) {
    std::vector<int32_t> all;
    for (const auto [tokens, length] : setup.extents) {
        for (int32_t t = 0; t < tokens; t++) {
            std::vector<int32_t> numbers = random.permutation(length / setup.op.tokens_per_entry / setup.op.run + 2);
            if (t % 4 == 1) numbers.clear();
            numbers.resize(setup.chosen, -1);
            numbers[random.below(setup.chosen)] = t % 2 ? INT32_MIN : INT32_MAX;
            all.insert(all.end(), numbers.begin(), numbers.end());
        }
    }
    return all;
}

std::vector<int32_t> indexed_choice(Random& random, const SparseSetup& setup) {
    std::vector<int32_t> all;
    for (const auto [tokens, length] : setup.extents) {
        for (int64_t seen = length - tokens + 1; seen <= length; seen++) {
            std::vector<int32_t> numbers = random.permutation(seen / setup.op.tokens_per_entry / setup.op.run);
            numbers.resize(std::min(setup.chosen, std::ssize(numbers)));
            std::ranges::sort(numbers);
            numbers.resize(setup.chosen, -1);
            all.insert(all.end(), numbers.begin(), numbers.end());
        }
    }
    return all;
}

}  // namespace

Problem indexer_problem(const IndexerSetup& setup, Random& random) {
    PagedProblem step(setup.extents, 0, setup.spare_pages);
    const auto group = step.group(random, setup.op.tokens_per_entry);
    const Value keys = step.plane(group, setup.format, 1, setup.width, [&](int64_t count) {
        std::vector<float> values = random.integers(count, -2, 2);
        // These give their blocks a scale of one.
        for (int64_t at = 0; is_quantized(setup.format) && at < count; at += 32)
            values[at + random.below(32)] = setup.format == q4_0 ? -8 : 127;
        return values;
    });
    const int64_t rows = step.tokens() * setup.heads;
    std::vector<float> queries = random.integers(rows * setup.width, -2, 2);
    for (float& query : queries) query *= setup.query_unit;
    return step.finish(
        setup.op,
        {step.input(f32, {Symbol::tokens, setup.heads, setup.width}, std::move(queries)),
         setup.heads == 4 ? Value() : step.input(f32, {Symbol::tokens, setup.heads}, random.integers(rows, -2, 3)),
         keys, step.sequences(), group.page_table});
}

Problem sparse_problem(const SparseSetup& setup, Random& random) {
    using enum op::SparseAttention::Input;
    PagedProblem step(setup.extents, tolerance_for(f16));
    std::vector<Value> inputs(input_count);
    inputs[queries] = step.input(f32, {Symbol::tokens, setup.heads, setup.width},
                                 random.bell(step.tokens() * setup.heads * setup.width));
    inputs[sequences] = step.sequences();
    if (setup.chosen >= 0) {
        const auto group = step.group(random, setup.op.tokens_per_entry);
        inputs[page_table] = group.page_table;
        inputs[keys] = step.plane(group, setup.keys, setup.cache_heads, setup.width, bell(random));
        if (setup.values)
            inputs[values] = step.plane(group, *setup.values, setup.cache_heads, setup.op.value_size, bell(random));
    }
    if (setup.chosen > 0)
        inputs[chosen] = step.input(i32, {Symbol::tokens, setup.chosen},
                                    (setup.as_indexed ? indexed_choice : random_choice)(random, setup));
    if (setup.op.window > 0) {
        const auto group = step.group(random, 1, setup.op.window);
        inputs[recent_table] = group.page_table;
        inputs[recent] = step.plane(group, setup.keys, setup.cache_heads, setup.width, bell(random));
        inputs[sinks] = step.problem().constant({setup.heads}, random.bell(setup.heads, 3));
    }
    return step.finish(setup.op, inputs);
}

}  // namespace skiff::checks
