#include "backends/openvino/state.h"

#include <algorithm>

#include "backends/cpu/call.h"
#include "formats/cache_rounding.h"

namespace skiff::openvino {
namespace {

// Finite, since a run of keys that are all hidden would otherwise give NaN in a softmax that goes run by run.
constexpr float hidden_score = -1e30f;

template <class T>
const T* array_at(Location place, const Bindings& bindings) {
    return reinterpret_cast<const T*>(cpu::address(place.resolve(bindings)));
}

int64_t offset_of(const TensorType& type, int64_t slot, int64_t head) {
    const int64_t row = (slot / page_tokens * type.size(1) + head) * page_tokens + slot % page_tokens;
    return row * stored_bytes(type.format, type.width());
}

}  // namespace

std::span<const int32_t> slots_at(Location place, const Bindings& bindings) {
    if (place.space == Location::absent) return {};
    return {array_at<int32_t>(place, bindings), static_cast<size_t>(cpu::real_size(Symbol::tokens, bindings))};
}

GroupStep::GroupStep(const PlaneGroup& group, const Bindings& bindings)
    : tokens_(cpu::real_size(Symbol::tokens, bindings)),
      sequences_(array_at<op::SequenceSpan>(group.sequences, bindings), cpu::real_size(Symbol::sequences, bindings)),
      page_table_(array_at<int32_t>(group.page_table, bindings)),
      written_(slots_at(group.slots, bindings)) {
    std::vector<bool> is_needed;
    for (const op::SequenceSpan& sequence : sequences_) {
        if (sequence.token_count == 0) continue;
        int64_t first = sequence.length;
        for (const Mask& mask : group.masks)
            first = std::min(first, first_seen(mask, sequence.length - sequence.token_count));
        for (int64_t key = first; key < sequence.length; key++) {
            const size_t slot = slot_of(sequence, key);
            if (slot >= is_needed.size()) is_needed.resize(2 * slot + 1);
            is_needed[slot] = true;
        }
    }
    for (const int32_t slot : written_)
        if (slot >= 0 && slot < std::ssize(is_needed)) is_needed[slot] = false;
    for (int32_t slot = 0; slot < std::ssize(is_needed); slot++)
        if (is_needed[slot]) earlier_.push_back(slot);
}

bool RowLog::holds(std::span<const int32_t> slots) const {
    return std::ranges::all_of(
        slots, [&](int32_t slot) { return slot < std::ssize(row_of_slot_) && row_of_slot_[slot] >= 0; });
}

void RowLog::append(std::span<const int32_t> slots) {
    for (const int32_t slot : slots) {
        if (slot >= std::ssize(row_of_slot_)) row_of_slot_.resize(slot + 1, -1);
        if (slot >= 0) row_of_slot_[slot] = static_cast<int32_t>(size_);
        size_++;
    }
}

std::vector<float> RowLog::mask(const GroupStep& step, const Mask& mask) const {
    std::vector<float> scores(step.tokens() * size_, hidden_score);
    step.for_visible(mask,
                     [&](int64_t token, int32_t slot, int64_t) { scores[token * size_ + row_of_slot_[slot]] = 0; });
    return scores;
}

std::vector<float> RowLog::distances(const GroupStep& step, const Mask& mask) const {
    std::vector<float> all(step.tokens() * size_);
    step.for_visible(mask, [&](int64_t token, int32_t slot, int64_t distance) {
        all[token * size_ + row_of_slot_[slot]] = static_cast<float>(distance);
    });
    return all;
}

std::vector<float> read_slots(const TensorType& type, const std::byte* plane, std::span<const int32_t> slots) {
    const size_t width = type.width();
    std::vector<float> rows(type.size(1) * slots.size() * width);
    for (size_t row = 0; row * width < rows.size(); row++)
        decode(type.format,
               plane + offset_of(type, slots[row % slots.size()], static_cast<int64_t>(row / slots.size())),
               std::span(rows).subspan(row * width, width));
    return rows;
}

void write_slots(const TensorType& type, std::byte* plane, std::span<const int32_t> slots, std::span<const float> rows,
                 std::span<const float> queries) {
    const size_t heads = type.size(1), width = type.width();
    for (size_t row = 0; row < slots.size() * heads; row++) {
        if (slots[row / heads] < 0) continue;
        const size_t guides = queries.size() / (slots.size() * heads);
        encode_head(type.format, rows.subspan(row * width, width), queries.subspan(row * guides, guides),
                    plane + offset_of(type, slots[row / heads], static_cast<int64_t>(row % heads)));
    }
}

}  // namespace skiff::openvino
