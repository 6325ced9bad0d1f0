// Which rows of a group's planes the model's variables hold.
//
// Skiff's pages stay the truth, so prefixes, saved states and speculation work as anywhere. The variables are a log of
// them that only grows: a row is masked once no query sees it or its slot is written again. When a step needs a row
// that the log lacks, or the log is mostly masked, a new request starts from the pages.
#pragma once

#include "backends/openvino/translation.h"

namespace skiff::openvino {

// What one step asks of a group.
class GroupStep {
public:
    GroupStep(const PlaneGroup& group, const Bindings& bindings);

    int64_t tokens() const { return tokens_; }
    std::span<const int32_t> written_slots() const { return written_; }
    // The slots from earlier steps that a query sees, ascending.
    const std::vector<int32_t>& earlier_slots() const { return earlier_; }

    // Calls see(token, slot, distance) for each key that the mask leaves a token.
    template <class See>
    void for_visible(const Mask& mask, const See& see) const {
        for (const op::SequenceSpan& sequence : sequences_) {
            for (int64_t i = 0; i < sequence.token_count; i++) {
                const int64_t position = sequence.length - sequence.token_count + i;
                for (int64_t key = first_seen(mask, position); key < (mask.causal ? position + 1 : sequence.length);
                     key++)
                    see(sequence.first_token + i, slot_of(sequence, key), std::abs(position - key));
            }
        }
    }

private:
    static int64_t first_seen(const Mask& mask, int64_t position) {
        return mask.window ? std::max<int64_t>(0, position - mask.window + 1) : 0;
    }
    int32_t slot_of(const op::SequenceSpan& sequence, int64_t key) const {
        return static_cast<int32_t>(page_table_[sequence.first_entry + key / page_tokens] * page_tokens +
                                    key % page_tokens);
    }

    int64_t tokens_;
    std::span<const op::SequenceSpan> sequences_;
    const int32_t* page_table_;
    std::span<const int32_t> written_;
    std::vector<int32_t> earlier_;
};

class RowLog {
public:
    int64_t size() const { return size_; }
    bool holds(std::span<const int32_t> slots) const;
    void append(std::span<const int32_t> slots);

    // As f32[tokens, size()].
    std::vector<float> mask(const GroupStep& step, const Mask& mask) const;
    std::vector<float> distances(const GroupStep& step, const Mask& mask) const;

private:
    std::vector<int32_t> row_of_slot_;  // or -1
    int64_t size_ = 0;
};

// Those slots of a plane, as f32[heads, slots, width].
std::vector<float> read_slots(const TensorType& type, const std::byte* plane, std::span<const int32_t> slots);
// As op::CacheWrite.
void write_slots(const TensorType& type, std::byte* plane, std::span<const int32_t> slots, std::span<const float> rows,
                 std::span<const float> queries);

// The step's real size of a symbol.
std::span<const int32_t> slots_at(Location place, const Bindings& bindings);

}  // namespace skiff::openvino
