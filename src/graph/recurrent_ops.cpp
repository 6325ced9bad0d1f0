// The type checks of the ops that keep state in slots.
#include <algorithm>
#include <numeric>

#include "graph/operands.h"
#include "graph/scan_sizes.h"

namespace skiff {
namespace {

template <class Kind>
Status expect_slots(Inputs inputs, const Dim& tokens, Shape slot) {
    SKIFF_TRY(expect_rank(inputs[Kind::sequences], "the sequence list", Format::i32, 2));
    const Dim sequences = inputs[Kind::sequences].type.shape[0];
    SKIFF_TRY(expect_shape(inputs[Kind::sequences], "the sequence list", Format::i32,
                           {sequences, int64_t{sizeof(op::SequenceSpan) / sizeof(int32_t)}}));
    SKIFF_TRY(expect_shape(inputs[Kind::reads], "the list of slots to read", Format::i32, {sequences}));
    SKIFF_TRY(expect_shape(inputs[Kind::writes], "the list of slots to write", Format::i32, {tokens}));
    SKIFF_TRY(expect_rank(inputs[Kind::state], "the state", Format::f32, static_cast<int>(slot.size()) + 1));
    slot.insert(slot.begin(), inputs[Kind::state].type.shape[0]);
    return expect_shape(inputs[Kind::state], "the state", Format::f32, slot);
}

}  // namespace

ScanSizes::ScanSizes(const op::StateScan& scan, Inputs inputs)
    : heads(inputs[op::StateScan::values].type.size(1)),
      groups(inputs[op::StateScan::keys].type.size(1)),
      value_size(inputs[op::StateScan::values].type.width()),
      key_size(inputs[op::StateScan::keys].type.width()),
      gates(inputs[op::StateScan::gates].type.width()),
      steps(scan.delta_rule ? gates - 1 : gates),
      rates(inputs[op::StateScan::rates].type.width()),
      cycle_groups(scan.cycle_groups) {}

namespace op {

OutputTypes CausalConv::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[x], "x", Format::f32, 2));
    SKIFF_TRY(expect_rank(inputs[weight], "the weight", Format::f32, 2));
    const Dim tokens = inputs[x].type.shape[0];
    const int64_t channels = inputs[x].type.width(), taps = inputs[weight].type.width();
    if (taps < 2 || taps > max_taps) return fail("a kernel of {} taps is not from 2 to {}", taps, max_taps);
    SKIFF_TRY(expect_shape(inputs[weight], "the weight", Format::f32, {channels, taps}));
    SKIFF_TRY(expect_optional(inputs[bias], "the bias", {channels}));
    SKIFF_TRY(expect_slots<CausalConv>(inputs, tokens, {taps - 1, channels}));
    if (!std::ranges::all_of(parts, [&](int64_t width) { return width >= 1 && width <= channels; }) ||
        std::reduce(parts.begin(), parts.end()) != channels)
        return fail("the parts do not add up to the {} channels", channels);
    std::vector types = {inputs[state].type};
    for (const int64_t width : parts) types.push_back(floats({tokens, width}));
    return types;
}

OutputTypes StateScan::check(Inputs inputs) const {
    SKIFF_TRY(expect_rank(inputs[values], "v", Format::f32, 3));
    SKIFF_TRY(expect_rank(inputs[keys], "k", Format::f32, 3));
    SKIFF_TRY(expect_rank(inputs[gates], "the gate list", Format::f32, 3));
    SKIFF_TRY(expect_rank(inputs[rates], "the rate list", Format::f32, 2));
    const Dim tokens = inputs[values].type.shape[0];
    const ScanSizes sizes(*this, inputs);
    if (sizes.heads % sizes.groups != 0) return fail("{} heads cannot share {} groups", sizes.heads, sizes.groups);
    if (sizes.key_size > max_key_size)
        return fail("a state size of {} is above the limit of {}", sizes.key_size, max_key_size);
    SKIFF_TRY(expect_shape(inputs[keys], "k", Format::f32, {tokens, sizes.groups, sizes.key_size}));
    SKIFF_TRY(expect_shape(inputs[queries], "q", Format::f32, inputs[keys].type.shape));
    const int64_t gate_count = !delta_rule ? 1 : sizes.steps == sizes.key_size ? sizes.key_size + 1 : 2;
    SKIFF_TRY(expect_shape(inputs[gates], "the gate list", Format::f32, {tokens, sizes.heads, gate_count}));
    SKIFF_TRY(expect_shape(inputs[rates], "the rate list", Format::f32,
                           {sizes.heads, sizes.rates == 1 ? 1 : sizes.key_size}));
    SKIFF_TRY(expect_optional(inputs[step_bias], "the step bias", {sizes.heads}));
    SKIFF_TRY(expect_optional(inputs[skip], "the skip list", {sizes.heads}));
    SKIFF_TRY(expect_slots<StateScan>(inputs, tokens, {sizes.heads, sizes.value_size, sizes.key_size}));
    return std::vector{inputs[state].type, inputs[values].type};
}

}  // namespace op
}  // namespace skiff
