// What the parts of the sweep share.
#pragma once

#include "check/judge.h"
#include "check/random.h"
#include "check/sweep.h"

namespace skiff::checks {

class SweepBuilder {
public:
    explicit SweepBuilder(SweepSize size) : size_(size) {}

    // `size` is the smallest sweep that has the case. Its problem is made only when it runs.
    void add(SweepSize size, const std::string& name, std::function<Problem(Random&)> make);
    void add(SweepSize size, Case test);
    // A case of the full sweep, named GROUP/NAME, that needs the same kernels as the others of its group.
    void add_to_group(const std::string& group, std::string_view name, std::function<Problem(Random&)> make);
    std::vector<Case> take() { return std::move(cases_); }

private:
    SweepSize size_;
    std::vector<Case> cases_;
};

void add_row_op_cases(SweepBuilder& sweep);
void add_matrix_cases(SweepBuilder& sweep);
void add_expert_cases(SweepBuilder& sweep);
void add_attention_cases(SweepBuilder& sweep);
void add_attention_grid(SweepBuilder& sweep);
void add_recurrent_cases(SweepBuilder& sweep);
void add_sparse_cases(SweepBuilder& sweep);
void add_array_cases(SweepBuilder& sweep);
void add_fault_cases(SweepBuilder& sweep);

// These meet every kernel at many sizes. The other formats share those kernels, and get a few cases each.
inline constexpr std::array thoroughly_swept_formats = {Format::f32,  Format::f16,  Format::q4_0, Format::q4_1,
                                                        Format::q5_0, Format::q5_1, Format::q8_0, Format::q4_k,
                                                        Format::q5_k, Format::q6_k, Format::bf16, Format::mxfp4};
std::vector<Format> briefly_swept_formats();

// A problem for one sequence of up to `tokens`.
Problem token_problem(int64_t tokens, double tolerance);

// The real counts that a plan with this bound is launched with: some, none, all and one.
std::vector<int32_t> counts_up_to(int64_t bound);

}  // namespace skiff::checks
