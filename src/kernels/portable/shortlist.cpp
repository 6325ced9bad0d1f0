// A workgroup takes a few neighbouring segments, so that its loads coalesce. Each invocation lists the best of its
// share of one segment, and then a team merges the lists of each segment.
#include <cmath>

#include "kernels/portable/kernels.h"

namespace skiff::portable {
namespace {

using op::Shortlist;

constexpr int group_segments = 8, kept = Shortlist::kept;
constexpr int max_team_size = 32, max_loads_at_once = 10;

// Best first, in registers.
struct List {
    Array<F32> logits{kept, -INFINITY}, tokens{kept, -1};

    // Tokens come in rising order, so a tie loses.
    void insert(F32 logit, F32 token) const {
        for (int i = kept - 1; i >= 0; i--) {
            const Bool enters = logit > logits[i].get(), passes = i > 0 ? logit > logits[i - 1].get() : Bool(false);
            const int above = std::max(i - 1, 0);
            tokens[i] = choose(passes, tokens[above].get(), choose(enters, token, tokens[i].get()));
            logits[i] = choose(passes, logits[above].get(), choose(enters, logit, logits[i].get()));
        }
    }
};

}  // namespace

Launches build(const Shortlist& /*op*/, const Job& job) {
    const TensorType& type = job.input(Shortlist::logits);
    const int64_t width = type.width(), segments = Shortlist::segments(width), laps = ceil_div(width, segments);
    const int64_t groups = ceil_div(segments, group_segments);
    const int team_size = laps > max_team_size ? max_team_size : 8;
    const int64_t loads = std::min<int64_t>(ceil_div(laps, team_size), max_loads_at_once),
                  stride = team_size * segments;

    Launch launch(job, "shortlist", group_segments * team_size);
    const Input<F32> input = launch.input<F32>(Shortlist::logits);
    const Output<F32> output = launch.output();
    const int list_words = kept + 1;  // odd, to spread over the banks
    const Shared<F32> logits(workgroup_size() * list_words), tokens(workgroup_size() * list_words);
    const U32 row = workgroup_index() / groups, first_segment = workgroup_index() % groups * group_segments;

    const auto scan = [&] {
        const U32 own = invocation() % group_segments, share = invocation() / group_segments;
        const List list;
        loop(share * segments + first_segment + own, width, loads * stride, [&](U32 first) {
            std::vector<F32> loaded;
            loaded.reserve(loads);
            for (int i = 0; i < loads; i++)
                loaded.push_back(input[Index(row) * width + min(first + i * stride, width - 1)]);
            for (int i = 0; i < loads; i++) {
                const U32 token = first + i * stride;
                const F32 logit = choose(abs(loaded[i]) < INFINITY, loaded[i], INFINITY);
                list.insert(choose(token < width, logit, -INFINITY), F32(token));
            }
        });
        const U32 place = (own * team_size + share) * list_words;
        for (int i = 0; i < kept; i++) {
            logits[place + i] = list.logits[i].get();
            tokens[place + i] = list.tokens[i].get();
        }
    };
    const auto merge = [&] {
        const U32 segment = first_segment + invocation() / team_size;
        Var<U32> head(invocation() * list_words);
        for (int i = 0; i < kept; i++) {
            const F32 logit = logits[head.get()], token = tokens[head.get()];
            const F32 best = team_reduce(Reduction::max, team_size, logit);
            const F32 winner = -team_reduce(Reduction::max, team_size, choose(logit == best, -token, -INFINITY));
            head += choose(token == winner, U32(1), U32(0));
            when(invocation() % team_size == 0 && segment < segments, [&] {
                const Index entry = (Index(row) * segments + segment) * kept + i;
                output[entry * 2] = best;
                output[entry * 2 + 1] = winner;
            });
        }
    };
    when(row < launch.real_size(type.shape[0]), [&] {
        scan();
        barrier();
        merge();
    });
    return {launch.finish(type.shape[0].bound(job.bounds) * groups)};
}

}  // namespace skiff::portable
