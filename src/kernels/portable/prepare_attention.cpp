#include "kernels/portable/kernels.h"
#include "kernels/portable/steps.h"

namespace skiff::portable {
namespace {

using Prepare = op::PrepareAttention;

struct Part {
    const Prepare::Steps& steps;
    int slot, norm_slot;
    std::optional<int> cache_slot;  // queries go to the first output
    bool guided = false;
};

// A workgroup for each head of each token.
PortableLaunch prepare(const Job& job, const Part& part) {
    const TensorType& type = job.input(part.slot);
    const Prepare::Steps& steps = part.steps;
    const int64_t heads = type.size(1), width = type.width();
    const int64_t span = steps.rotation ? round_up(width, steps.rotation->block) : width;
    Launch launch(job, "prepare_attention", span > 64 ? 128 : 64);
    const Input<F32> x = launch.input<F32>(part.slot);
    const auto norm_weight = steps.norm ? launch.optional_input<F32>(part.norm_slot) : std::nullopt;
    std::optional<RopeStep> rope;
    if (steps.rope) rope.emplace(*steps.rope, launch, job, Prepare::positions, Prepare::frequencies);
    std::optional<CacheWriter> cache;
    if (part.cache_slot) cache.emplace(launch, job, *part.cache_slot, Prepare::slots);
    const auto output = cache ? std::nullopt : std::optional(launch.output());
    const auto queries = part.guided ? std::optional(launch.bind<Input<F32>>({Argument::output})) : std::nullopt;
    const Shared<F32> values(static_cast<int>(span));

    const U32 row = workgroup_index(), token = row / heads;
    when(token < launch.real_size(type.shape[0]), [&] {
        const U32 slot = cache ? cache->slot_of(token) : 0;
        const auto stored = [&](U32 column) { return x[Index(row) * width + column]; };
        const auto square = [&](U32 column) { return stored(column) * stored(column); };
        const F32 factor = steps.norm ? 1 / sqrt(sum_over_row(width, square) / width + steps.norm->epsilon) : 1;
        const auto normed = [&](U32 column) {
            return norm_weight ? stored(column) * factor * (*norm_weight)[column] : stored(column) * factor;
        };
        loop(invocation(), span, workgroup_size(), [&](U32 column) {
            const U32 real = min(column, width - 1);
            values[column] = choose(column < width, rope ? rope->apply(token, real, normed) : normed(real), 0);
        });
        const float scale = steps.rotation ? transform_blocks(values, span, steps.rotation->block) : (barrier(), 1);
        const auto result = [&](U32 column) { return values[column].get() * scale; };
        if (queries) {
            cache->write_guided(row, *queries, job.output().size(1), result);
        } else if (cache) {
            loop(invocation(), cache->row_blocks(), workgroup_size(),
                 [&](U32 block) { cache->write_block(slot, row % heads, block, result); });
        } else {
            const int64_t kept = job.output().width();
            loop(invocation(), kept, workgroup_size(),
                 [&](U32 column) { (*output)[Index(row) * kept + column] = result(column); });
        }
    });
    return launch.finish(type.shape[0].bound(job.bounds) * heads);
}

}  // namespace

// A device may run the launches at once, except that guided keys wait for the queries.
Launches build(const Prepare& op, const Job& job) {
    return {prepare(job, {op.query, Prepare::queries, Prepare::query_norm}),
            prepare(job, {op.value, Prepare::values, -1, Prepare::value_cache}),
            prepare(job, {op.key, Prepare::keys, Prepare::key_norm, Prepare::key_cache, op.guided})};
}

}  // namespace skiff::portable
