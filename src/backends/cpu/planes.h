// Reading plain cache planes.
#pragma once

#include "backends/cpu/call.h"

namespace skiff::cpu {

inline std::span<const op::SequenceSpan> sequences_in(const Call& call, int slot) {
    return {call.input<op::SequenceSpan>(slot), static_cast<size_t>(call.rows(call.input_type(slot)))};
}

// Of a CacheWrite: the queries that guide one row of x, if any.
inline std::span<const float> guiding_queries(const Call& call, int64_t row) {
    const float* queries = call.input(op::CacheWrite::queries);
    if (!queries) return {};
    const int64_t count = call.input_type(op::CacheWrite::queries).inner_elements() / call.output_type().size(1);
    return {queries + row * count, static_cast<size_t>(count)};
}

struct TokenPlace {
    int64_t position, first_entry;
};

inline TokenPlace locate_token(const Call& call, int sequence_slot, int64_t token) {
    const auto sequences = sequences_in(call, sequence_slot);
    const op::SequenceSpan& own = std::ranges::upper_bound(sequences, token, {}, &op::SequenceSpan::first_token)[-1];
    return {own.length - own.token_count + token - own.first_token, own.first_entry};
}

// One head of one sequence's entries.
class PlaneRows {
public:
    PlaneRows(const Call& call, int slot, int table_slot, int64_t first_entry, int64_t head = 0)
        : type_(call.input_type(slot)),
          row_bytes_(stored_bytes(type_.format, type_.width())),
          page_bytes_(type_.size(1) * page_tokens * row_bytes_),
          rows_(call.input<std::byte>(slot) + head * page_tokens * row_bytes_),
          pages_(call.input<int32_t>(table_slot) + first_entry) {}

    const TensorType& type() const { return type_; }
    int64_t row_bytes() const { return row_bytes_; }
    const std::byte* operator[](int64_t entry) const {
        return rows_ + pages_[entry / page_tokens] * page_bytes_ + entry % page_tokens * row_bytes_;
    }
    const float* floats(int64_t entry) const { return reinterpret_cast<const float*>((*this)[entry]); }

private:
    const TensorType& type_;
    int64_t row_bytes_, page_bytes_;
    const std::byte* rows_;
    const int32_t* pages_;
};

}  // namespace skiff::cpu
