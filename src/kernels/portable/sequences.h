// How the recurrent kernels find their tokens and their state.
#pragma once

#include "kernels/portable/launch.h"

namespace skiff::portable {

struct TokenSpan {
    U32 first, count;
};

// Sequences are cut into pieces of some length, of which a sequence's last may be short. Sequence s has its pieces
// from number first_token / length + s, so a few numbers stay unused, and none needs a sum over the sequences before.
struct Piece {
    Bool exists;
    U32 sequence;
    TokenSpan whole;
    U32 offset;  // of its first token in the sequence
};

inline U32 first_piece(const TokenSpan& span, U32 sequence, int length) { return span.first / length + sequence; }
inline int64_t piece_bound(const Job& job, int length) {
    return (job.input(0).shape[0].bound(job.bounds) - 1) / length +
           job.input(op::StateScan::sequences).shape[0].bound(job.bounds);
}

class Sequences {
public:
    Sequences(Launch& launch, const Job& job);

    U32 count() const { return count_; }
    TokenSpan span(U32 sequence) const;
    // There must be a sequence.
    Piece piece(U32 number, int length) const;

private:
    Input<U32> spans_;
    U32 count_;
};

class Slots {
public:
    Slots(Launch& launch, const Job& job);

    const Output<F32>& state() const { return state_; }
    // These call visit(where the slot starts), if there is one.
    void read_by(U32 sequence, const std::function<void(Index)>& visit) const { at(reads_[sequence], visit); }
    void written_by(U32 token, const std::function<void(Index)>& visit) const { at(writes_[token], visit); }

private:
    void at(I32 slot, const std::function<void(Index)>& visit) const;

    Input<I32> reads_, writes_;
    Output<F32> state_;
    int64_t slot_size_;
};

}  // namespace skiff::portable
