#include "kernels/portable/sequences.h"

namespace skiff::portable {

using op::CausalConv;
using op::StateScan;

static_assert(int{CausalConv::sequences} == StateScan::sequences && int{CausalConv::reads} == StateScan::reads &&
              int{CausalConv::writes} == StateScan::writes && int{CausalConv::new_state} == StateScan::new_state);

Sequences::Sequences(Launch& launch, const Job& job)
    : spans_(launch.input<U32>(StateScan::sequences)),
      count_(launch.real_size(job.input(StateScan::sequences).shape[0])) {}

TokenSpan Sequences::span(U32 sequence) const {
    const Four<U32> words = spans_.load4(sequence * 4);
    return {words[0], words[1]};
}

Piece Sequences::piece(U32 number, int length) const {
    // A binary search, with a round for each bit of the last sequence's number. A float's exponent counts those.
    const U32 last = count_ - 1, rounds = max(bits_of(F32(last)) >> 23, 126) - 126;
    Var<U32> found(0);
    loop(0, rounds, 1, [&](U32 round) {
        const U32 sequence = min(found.get() + (U32(1) << (rounds - 1 - round)), last);
        found = choose(first_piece(span(sequence), sequence, length) <= number, sequence, found.get());
    });
    const U32 sequence = found;
    const TokenSpan whole = span(sequence);
    const U32 offset = (number - first_piece(whole, sequence, length)) * length;
    return {offset < whole.count, sequence, whole, offset};
}

Slots::Slots(Launch& launch, const Job& job)
    : reads_(launch.input<I32>(StateScan::reads)),
      writes_(launch.input<I32>(StateScan::writes)),
      state_(launch.bind<Output<F32>>({Argument::output, StateScan::new_state})),
      slot_size_(job.output().inner_elements()) {}

void Slots::at(I32 slot, const std::function<void(Index)>& visit) const {
    when(slot >= 0, [&] { visit(Index(U32(slot)) * slot_size_); });
}

}  // namespace skiff::portable
