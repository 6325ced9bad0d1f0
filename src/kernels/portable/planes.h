// Finding a token's sequence, and its entries in a plain cache plane.
#pragma once

#include "kernels/portable/launch.h"

namespace skiff::portable {

struct TokenPlace {
    U32 position, first_entry;
};

class SequenceTable {
public:
    SequenceTable(Launch& launch, const Job& job, int slot)
        : spans_(launch.input<U32>(slot)), count_(launch.real_size(job.input(slot).shape[0])) {}

    // The fields of a SequenceSpan.
    Four<U32> span(U32 sequence) const { return spans_.load4(sequence * 4); }

    // By bisection. The token is a real one.
    U32 sequence_of(U32 token) const {
        const U32 bits = (bits_of(F32(count_)) >> 23) - 126;
        Var<U32> found(0);
        loop(0, bits, 1, [&](U32 step) {
            const U32 next = min(found.get() + (U32(1) << (bits - 1 - step)), count_ - 1);
            found = choose(spans_[next * 4] <= token, next, found);
        });
        return found;
    }

    TokenPlace locate(U32 token) const {
        const auto [first_token, token_count, length, first_entry] = span(sequence_of(token));
        return {length - token_count + token - first_token, first_entry};
    }

private:
    Input<U32> spans_;
    U32 count_;
};

// Where CacheWrite put an entry.
inline U32 slot_of(const Input<U32>& page_table, U32 first_entry, U32 entry) {
    return page_table[first_entry + entry / page_tokens] * page_tokens + entry % page_tokens;
}

}  // namespace skiff::portable
