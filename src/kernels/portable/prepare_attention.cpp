// One launch, with a workgroup for each head of each token. That of a guided key prepares its queries once more, so
// that it need not wait for theirs.
#include "formats/cache_rounding.h"
#include "kernels/portable/kernels.h"
#include "kernels/portable/steps.h"

namespace skiff::portable {
namespace {

using Prepare = op::PrepareAttention;

int span_of(const Prepare::Steps& steps, const TensorType& heads) {
    return static_cast<int>(steps.rotation ? round_up(heads.width(), steps.rotation->block) : heads.width());
}

// The queries, the keys or the values.
class Heads {
public:
    Heads(Launch& launch, const Job& job, const Prepare::Steps& steps, int slot, int norm_slot)
        : steps_(steps), type_(job.input(slot)), x_(launch.input<F32>(slot)) {
        if (steps.norm) norm_weight_ = launch.optional_input<F32>(norm_slot);
        if (steps.rope) rope_.emplace(*steps.rope, launch, job, Prepare::positions, Prepare::frequencies);
    }

    int count() const { return static_cast<int>(type_.size(1)); }
    int span() const { return span_of(steps_, type_); }

    // Calls use(i, column, value) for each column of the span of each of these heads, normed and turned.
    void read(U32 token, const std::vector<U32>& heads, const std::function<void(int, U32, F32)>& use) const {
        const int64_t width = type_.width();
        const auto stored = [&](int i, U32 column) { return x_[(Index(token) * count() + heads[i]) * width + column]; };
        const int size = static_cast<int>(heads.size());
        std::vector<F32> factors(size, 1);
        if (steps_.norm) {
            const Array<F32> squares(size, 0);
            loop(invocation(), width, workgroup_size(), [&](U32 column) {
                for (int i = 0; i < size; i++) squares[i] += stored(i, column) * stored(i, column);
            });
            for (int i = 0; i < size; i++) factors[i] = squares[i];
            team_reduce(Reduction::sum, workgroup_size(), factors);
            for (F32& factor : factors) factor = 1 / sqrt(factor / width + steps_.norm->epsilon);
        }
        loop(invocation(), span(), workgroup_size(), [&](U32 column) {
            const U32 real = min(column, width - 1);
            const std::optional<Turn> turn = rope_ ? std::optional(rope_->turn(token, real)) : std::nullopt;
            for (int i = 0; i < size; i++) {
                const auto normed = [&](U32 at) {
                    const F32 value = stored(i, at) * factors[i];
                    return norm_weight_ ? value * (*norm_weight_)[at] : value;
                };
                use(i, column, choose(column < width, turn ? turn->apply(normed) : normed(real), 0));
            }
        });
    }

    // Of the first `spans` in `values`. Gives the factor that they still lack.
    float rotate(const Shared<F32>& values, int spans = 1) const {
        return steps_.rotation ? transform_blocks(values, spans * span(), steps_.rotation->block) : (barrier(), 1);
    }

private:
    const Prepare::Steps& steps_;
    const TensorType& type_;
    Input<F32> x_;
    std::optional<Input<F32>> norm_weight_;
    std::optional<RopeStep> rope_;
};

// Leaves the guides of a cache head in `values`, a span each, not yet rotated.
void sum_guides(const Heads& queries, U32 token, U32 first_head, int group, int guides, const Shared<F32>& values) {
    const auto add = [&](U32 first, bool is_first) {
        std::vector<U32> heads;
        heads.reserve(guides);
        for (int g = 0; g < guides; g++) heads.push_back(first_head + min(first + g, group - 1));
        queries.read(token, heads, [&](int g, U32 column, F32 value) {
            const Ref<F32> sum = values[column + g * queries.span()];
            sum = is_first ? value : sum + choose(first + g < group, value, 0);
        });
    };
    add(0, true);
    if (group > guides) loop(guides, group, guides, [&](U32 first) { add(first, false); });
}

}  // namespace

Launches build(const Prepare& op, const Job& job) {
    const int span =
        std::max({span_of(op.query, job.input(Prepare::queries)), span_of(op.key, job.input(Prepare::keys)),
                  span_of(op.value, job.input(Prepare::values))});
    Launch launch(job, "prepare_attention", span > 64 ? 128 : 64);
    const Heads queries(launch, job, op.query, Prepare::queries, Prepare::query_norm);
    const Heads keys(launch, job, op.key, Prepare::keys, Prepare::key_norm);
    const Heads values(launch, job, op.value, Prepare::values, -1);
    const CacheWriter key_cache(launch, job, Prepare::key_cache, Prepare::slots);
    const CacheWriter value_cache(launch, job, Prepare::value_cache, Prepare::slots);
    const Output<F32> output = launch.output();
    const int group = queries.count() / keys.count();
    const int guides = op.guided ? std::min(group, CacheRounding::max_guides) : 0;
    const Shared<F32> row(span), guide_rows(std::max(guides * queries.span(), 1));

    // Keys come first, since they take longest.
    const int first_query = keys.count() + values.count(), heads = first_query + queries.count();
    const U32 token = workgroup_index() / heads, own = workgroup_index() % heads;
    const auto read = [&](const Heads& from, U32 head) {
        from.read(token, {head}, [&](int, U32 column, F32 value) { row[column] = value; });
    };
    const auto append = [&](const Heads& from, const CacheWriter& cache, U32 head, int guide_count) {
        const U32 slot = cache.slot_of(token);
        read(from, head);
        if (guide_count > 0) sum_guides(queries, token, head * group, group, guide_count, guide_rows);
        const float scale = from.rotate(row),
                    guide_scale = guide_count > 0 ? queries.rotate(guide_rows, guide_count) : 1;
        cache.write_head(
            slot, head, [&](U32 column) { return row[column].get() * scale; }, guide_count,
            [&](int64_t g, U32 column) { return guide_rows[column + g * queries.span()].get() * guide_scale; });
    };
    const auto write_query = [&](U32 head) {
        read(queries, head);
        const float scale = queries.rotate(row);
        const int64_t kept = job.output().width();
        loop(invocation(), kept, workgroup_size(), [&](U32 column) {
            output[(Index(token) * queries.count() + head) * kept + column] = row[column].get() * scale;
        });
    };
    const Dim& tokens = job.output().shape[0];
    when(token < launch.real_size(tokens), [&] {
        when(
            own < keys.count(), [&] { append(keys, key_cache, own, guides); },
            [&] {
                when(
                    own < first_query, [&] { append(values, value_cache, own - keys.count(), 0); },
                    [&] { write_query(own - first_query); });
            });
    });
    return {launch.finish(tokens.bound(job.bounds) * heads)};
}

}  // namespace skiff::portable
