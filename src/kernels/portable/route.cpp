// Routing. One small workgroup keeps a token's keys in registers, and finds the best in a round for each.
#include <cmath>

#include "kernels/portable/kernels.h"

namespace skiff::portable {
namespace {

using op::Route;

F32 total(F32 value) { return team_reduce(Reduction::sum, workgroup_size(), value); }
F32 highest(F32 value) { return team_reduce(Reduction::max, workgroup_size(), value); }
F32 ordered(F32 key) { return max(key, -INFINITY); }

// Keys dealt out to the invocations in turn. A NaN marks one that is not, or is no longer, a candidate.
class Candidates {
public:
    explicit Candidates(int64_t count)
        : count_(count), share_(static_cast<int>(ceil_div(count, workgroup_size()))), keys_(share_, NAN) {}

    int share() const { return share_; }
    U32 index(int i) const { return invocation() + i * workgroup_size(); }
    // Past the end, the last one stands in, so that reading needs no branch.
    U32 safe_index(int i) const { return min(index(i), count_ - 1); }
    Bool exists(int i) const { return index(i) < count_; }
    void set(int i, F32 key) const { keys_[i] = choose(exists(i), ordered(key), NAN); }
    void keep_if(int i, Bool wanted) const { keys_[i] = choose(wanted, keys_[i].get(), NAN); }

    // The lowest index that has the highest key.
    U32 take_best() const {
        F32 best = -INFINITY, lowest = static_cast<float>(count_);
        for (int i = 0; i < share_; i++) best = max(best, keys_[i]);
        best = highest(best);
        for (int i = share_ - 1; i >= 0; i--) lowest = choose(keys_[i].get() == best, F32(index(i)), lowest);
        const U32 winner = U32(-highest(-lowest));
        for (int i = 0; i < share_; i++) keep_if(i, index(i) != winner);
        return winner;
    }

private:
    int64_t count_;
    int share_;
    Array<F32> keys_;
};

std::vector<F32> score(Route::Scoring scoring, const Candidates& experts, std::vector<F32> values) {
    if (scoring == Route::softmax) {
        F32 largest = -INFINITY, sum = 0;
        for (const F32 logit : values) largest = max(largest, logit);
        largest = highest(largest);
        for (int i = 0; i < experts.share(); i++) {
            values[i] = exp(values[i] - largest);
            sum = sum + choose(experts.exists(i), values[i], 0);
        }
        sum = total(sum);
        for (F32& value : values) value = value / sum;
    }
    for (F32& value : values) {
        if (scoring == Route::sigmoid) value = sigmoid(value);
        if (scoring == Route::sqrt_softplus) value = sqrt(softplus(value));
    }
    return values;
}

void keep_best_groups(const Route& route, int64_t count, const Candidates& experts, const std::vector<F32>& own_keys) {
    const Shared<F32> keys(static_cast<int>(count));
    for (int i = 0; i < experts.share(); i++)
        when(experts.exists(i), [&] { keys[experts.index(i)] = ordered(own_keys[i]); });
    barrier();
    const int64_t size = count / route.groups;
    const Candidates groups(route.groups);
    for (int i = 0; i < groups.share(); i++) {
        Var<F32> first(-INFINITY), second(-INFINITY);
        loop(0, size, 1, [&](U32 member) {
            const F32 key = keys[groups.safe_index(i) * size + member];
            second = max(second, min(first, key));
            first = max(first, key);
        });
        groups.set(i, first.get() + second);
    }
    Var<U32> kept(0);  // a bit for each of this invocation's experts
    loop(0, route.groups_used, 1, [&](U32) {
        const U32 group = groups.take_best();
        for (int i = 0; i < experts.share(); i++)
            kept = kept | choose(experts.index(i) / size == group, U32(1u << i), 0);
    });
    for (int i = 0; i < experts.share(); i++) experts.keep_if(i, (kept.get() & 1u << i) != 0);
}

// Calls emit(u, weight), before the experts' own factors, on one invocation for each u.
void weigh(const Route& route, const std::function<F32(U32)>& score_of, const std::function<void(U32, F32)>& emit) {
    const auto each = [&](const std::function<void(U32)>& body) {
        loop(invocation(), route.used, workgroup_size(), body);
    };
    const bool late = route.scoring == Route::late_softmax;
    Var<F32> largest(-INFINITY), sum(0);
    if (late) {
        each([&](U32 u) { largest = max(largest, score_of(u)); });
        largest = highest(largest);
    }
    const auto share = [&](U32 u) { return late ? exp(score_of(u) - largest) : score_of(u); };
    F32 factor = route.scale;
    if (late || route.normalize) {
        each([&](U32 u) { sum += share(u); });
        factor = factor / max(total(sum), Route::min_sum);
    }
    each([&](U32 u) { emit(u, share(u) * factor); });
}

}  // namespace

Launches build(const Route& op, const Job& job) {
    Launch launch(job, "route", std::max(job.gpu.subgroup_size, static_cast<int>(max_experts) / 32));
    const Input<F32> x = launch.input<F32>(Route::x);
    const auto bias = launch.optional_input<F32>(Route::bias), factors = launch.optional_input<F32>(Route::factors);
    const auto table = launch.optional_input<I32>(Route::table), tokens = launch.optional_input<I32>(Route::tokens);
    const auto ids = launch.bind<Output<U32>>({Argument::output, Route::ids});
    const auto weights = launch.bind<Output<F32>>({Argument::output, Route::weights});
    const int64_t count = job.input(Route::x).width();
    const Shared<F32> scores(static_cast<int>(count));
    const Shared<U32> chosen(static_cast<int>(op.used));

    when(workgroup_index() < launch.real_size(job.output().shape[0]), [&] {
        const Index token = workgroup_index();
        const Candidates experts(count);
        std::vector<F32> keys;
        keys.reserve(experts.share());
        for (int i = 0; i < experts.share(); i++) keys.push_back(x[token * count + experts.safe_index(i)]);
        const std::vector<F32> own_scores = score(op.scoring, experts, keys);
        if (bias || op.groups > 1) keys = own_scores;
        for (int i = 0; i < experts.share(); i++) {
            when(experts.exists(i), [&] { scores[experts.index(i)] = own_scores[i]; });
            if (bias) keys[i] = keys[i] + (*bias)[experts.safe_index(i)];
            experts.set(i, keys[i]);
        }
        if (table) {
            const Index listed = Index(U32((*tokens)[token])) * op.used;
            loop(invocation(), op.used, workgroup_size(),
                 [&](U32 u) { chosen[u] = U32(min(max((*table)[listed + u], 0), count - 1)); });
        } else {
            if (op.groups > 1) keep_best_groups(op, count, experts, keys);
            loop(0, op.used, 1, [&](U32 u) {
                const U32 best = experts.take_best();
                when(invocation() == 0, [&] { chosen[u] = best; });
            });
        }
        barrier();
        weigh(
            op, [&](U32 u) { return scores[chosen[u]].get(); },
            [&](U32 u, F32 weight) {
                const U32 id = chosen[u];
                ids[token * op.used + u] = id;
                weights[token * op.used + u] = factors ? weight * (*factors)[id] : weight;
            });
    });
    return {launch.finish(job.output().shape[0].bound(job.bounds))};
}

}  // namespace skiff::portable
