#include "check/sweep_builder.h"

namespace skiff::checks {

void SweepBuilder::add(SweepSize size, const std::string& name, std::function<Problem(Random&)> make) {
    add(size, {name, [name, make = std::move(make)](Device& device) {
                   Random random(name);
                   return judge(device, make(random));
               }});
}

void SweepBuilder::add(SweepSize size, Case test) {
    if (size <= size_) cases_.push_back(std::move(test));
}

void SweepBuilder::add_to_group(const std::string& group, std::string_view name, std::function<Problem(Random&)> make) {
    SKIFF_ASSERT(size_ == SweepSize::full);
    add(size_, fmt::format("{}/{}", group, name), std::move(make));
    cases_.back().group = group;
}

Problem token_problem(int64_t tokens, double tolerance) {
    return {.bounds = {.tokens = tokens, .sequence_tokens = tokens}, .tolerance = tolerance};
}

std::vector<int32_t> counts_up_to(int64_t bound) {
    const auto all = static_cast<int32_t>(bound);
    if (all == 1) return {0, 1};
    if (all < 5) return {all - 1, 0, all};
    return {all / 3 + 1, 0, all, 1};
}

std::vector<Case> sweep_cases(SweepSize size) {
    SweepBuilder sweep(size);
    add_row_op_cases(sweep);
    add_matrix_cases(sweep);
    add_expert_cases(sweep);
    add_attention_cases(sweep);
    add_recurrent_cases(sweep);
    add_sparse_cases(sweep);
    add_array_cases(sweep);
    add_fault_cases(sweep);
    if (size == SweepSize::full) add_attention_grid(sweep);
    return sweep.take();
}

}  // namespace skiff::checks
