// A thread follows a few neighbouring segments through the row. Few logits enter a list, so most cost one comparison.
#include <cmath>

#include "backends/cpu/call.h"
#include "backends/cpu/reference.h"

namespace skiff::cpu {
namespace {

using op::Shortlist;

constexpr int64_t thread_segments = 64, block = 16;

// It has no branch, so that it is vectorized.
bool any_enters(const float* logits, const float* floors) {
    int32_t staying_out = 0;
    for (int64_t i = 0; i < block; i++) staying_out += (logits[i] <= floors[i]) & (logits[i] > -INFINITY);
    return staying_out != block;
}

// Tokens come in rising order, so a tie loses. Gives the list's last logit.
float insert(Shortlist::Entry* list, float logit, int64_t token) {
    int64_t place = Shortlist::kept - 1;
    for (; place > 0 && logit > list[place - 1].logit; place--) list[place] = list[place - 1];
    list[place] = {logit, static_cast<float>(token)};
    return list[Shortlist::kept - 1].logit;
}

void follow_segments(const float* row, int64_t width, int64_t first, Shortlist::Entry* lists) {
    const int64_t segments = Shortlist::segments(width), count = std::min(thread_segments, segments - first);
    float floors[thread_segments];
    std::fill_n(floors, count, -INFINITY);
    std::fill_n(lists, count * Shortlist::kept, Shortlist::Entry{-INFINITY, -1});
    for (int64_t start = first; start < width; start += segments) {
        const int64_t present = std::min(count, width - start);
        for (int64_t begin = 0; begin < present; begin += block) {
            if (begin + block <= present && !any_enters(row + start + begin, floors + begin)) continue;
            for (int64_t i = begin; i < std::min(present, begin + block); i++) {
                const float logit = std::isfinite(row[start + i]) ? row[start + i] : INFINITY;
                if (logit > floors[i]) floors[i] = insert(lists + i * Shortlist::kept, logit, start + i);
            }
        }
    }
}

}  // namespace

Kernel shortlist_kernel() {
    return make_kernel("shortlist", [](const Call& call) {
        const TensorType& type = call.input_type(Shortlist::logits);
        const int64_t width = type.width(), segments = Shortlist::segments(width);
        const int64_t parts = ceil_div(segments, thread_segments);
        call.for_rows(call.rows(type) * parts, width / parts, [&](int64_t item, int) {
            const int64_t row = item / parts, first = item % parts * thread_segments;
            follow_segments(call.input(Shortlist::logits) + row * width, width, first,
                            call.output<Shortlist::Entry>() + (row * segments + first) * Shortlist::kept);
        });
    });
}

}  // namespace skiff::cpu
