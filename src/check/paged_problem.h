#pragma once

#include <functional>

#include "base/numeric.h"
#include "check/problem.h"
#include "check/random.h"

namespace skiff::checks {

struct Extent {
    int32_t tokens, length;
};

using Floats = std::function<std::vector<float>(int64_t count)>;

inline Floats bell(Random& random, float deviation = 1) {
    return [&random, deviation](int64_t count) { return random.bell(count, deviation); };
}

// One step of several sequences, on planes whose pages are shuffled.
class PagedProblem {
public:
    PagedProblem(const std::vector<Extent>& extents, double tolerance, int64_t spare_pages = 1)
        : problem_{.tolerance = tolerance} {
        for (const auto [count, length] : extents) {
            spans_.push_back({tokens_, count, length, pages_});
            tokens_ += count;
            pages_ += static_cast<int32_t>(ceil_div(length, page_tokens));
        }
        const auto count = static_cast<int32_t>(spans_.size());
        const int64_t bound = tokens_ + (tokens_ > 1);
        problem_.bounds = {bound, count + 1, 1, pages_ + spare_pages, bound};
        problem_.add_launch({tokens_, count, 0, pages_});
        sequences_ = input(Format::i32, {Symbol::sequences, 4}, spans_);
    }

    Problem& problem() { return problem_; }
    const Value& sequences() const { return sequences_; }
    int64_t tokens() const { return tokens_; }

    template <class T>
    Value input(Format format, Shape shape, std::vector<T> data) {
        Value value = problem_.step_input(format, std::move(shape));
        problem_.feed(value, std::move(data));
        return value;
    }

    struct Group {
        Value page_table;
        std::vector<int32_t> slots;  // of the entries that the step may read; all else is poison
    };

    Group group(Random& random, int64_t tokens_per_entry = 1, int64_t window = INT32_MAX) {
        const std::vector<int32_t> pages = random.permutation(pages_);
        std::vector<int32_t> table(pages_, -1), slots;
        for (const op::SequenceSpan& span : spans_) {
            const int64_t first = std::max<int64_t>(span.length - span.token_count + 1 - window, 0);
            for (int64_t entry = first; entry < span.length / tokens_per_entry; entry++) {
                const int64_t at = span.first_entry + entry / page_tokens;
                slots.push_back(static_cast<int32_t>((table[at] = pages[at]) * page_tokens + entry % page_tokens));
            }
        }
        return {input(Format::i32, {Symbol::page_entries}, std::move(table)), std::move(slots)};
    }

    Value plane(const Group& group, Format format, int64_t heads, int64_t width, const Floats& values) {
        return problem_.cache(format, {problem_.bounds.page_entries, heads, page_tokens, width}, Use::rows, group.slots,
                              values(std::ssize(group.slots) * heads * width));
    }

    // Adds an empty step.
    Problem finish(Op op, std::vector<Value> inputs) {
        for (const Value& output : problem_.graph.apply_all(std::move(op), std::move(inputs)))
            problem_.graph.add_output(output);
        problem_.add_launch({});
        return std::move(problem_);
    }

private:
    Problem problem_;
    std::vector<op::SequenceSpan> spans_;
    int32_t tokens_ = 0, pages_ = 0;
    Value sequences_;
};

}  // namespace skiff::checks
