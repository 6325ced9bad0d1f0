#include "runtime/step.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/numeric.h"
#include "device/memory.h"

namespace skiff {
namespace {

constexpr int64_t entry_bytes = sizeof(int32_t);

int64_t bucket(int64_t count, int64_t limit) {
    return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count))), limit);
}

class ListWriter {
public:
    explicit ListWriter(std::byte* data) : data_(data) {}

    int32_t size() const { return size_; }
    void add(int64_t value) { store_unaligned(data_ + entry_bytes * size_++, static_cast<int32_t>(value)); }
    void add(std::span<const int32_t> values) {
        std::memcpy(data_ + entry_bytes * size_, values.data(), values.size_bytes());
        size_ += static_cast<int32_t>(values.size());
    }

private:
    std::byte* data_;
    int32_t size_ = 0;
};

}  // namespace

StepSize size_of(std::span<const StepPart> parts) {
    StepSize size = {.sequences = std::ssize(parts)};
    for (const StepPart& part : parts) {
        size.tokens += std::ssize(part.tokens);
        size.outputs += part.outputs;
        size.sequence_tokens = std::max<int64_t>(size.sequence_tokens, std::ssize(part.tokens));
    }
    return size;
}

Bounds bucket_bounds(const StepSize& size, const StepLimits& limits) {
    SKIFF_ASSERT(size.tokens <= limits.tokens && size.sequences <= limits.sequences && size.outputs <= limits.outputs);
    Bounds bounds;
    bounds.tokens = bucket(size.tokens, limits.tokens);
    bounds.sequences = bucket(size.sequences, std::min(limits.sequences, bounds.tokens));
    bounds.outputs = size.outputs <= bounds.sequences ? bounds.sequences : std::min(limits.outputs, bounds.tokens);
    bounds.page_entries = bounds.sequences * limits.sequence_pages;
    bounds.sequence_tokens = size.sequence_tokens > max_decode_tokens
                                 ? bounds.tokens
                                 : bucket(size.sequence_tokens, std::min(max_decode_tokens, bounds.tokens));
    return bounds;
}

StepLayout::StepLayout(const Bounds& bounds) {
    constexpr int64_t span_entries = sizeof(op::SequenceSpan) / entry_bytes;
    const std::array<int64_t, step_input_count> entries = {bounds.sequences * span_entries,
                                                           bounds.tokens,
                                                           bounds.tokens,
                                                           bounds.outputs,
                                                           bounds.sequences,
                                                           bounds.tokens,
                                                           bounds.tokens,
                                                           bounds.page_entries};
    offsets_[0] = round_up(symbol_count * entry_bytes, tensor_alignment);
    for (int i = 0; i < step_input_count; i++)
        offsets_[i + 1] = offsets_[i] + round_up(entries[i] * entry_bytes, tensor_alignment);
}

std::span<const std::byte> StepLayout::write(std::span<const StepPart> parts, std::byte* data) const {
    const auto list = [&](StepInput input) { return ListWriter(data + offset(input)); };
    ListWriter sequences = list(StepInput::sequences), tokens = list(StepInput::tokens);
    ListWriter positions = list(StepInput::positions), slots = list(StepInput::slots);
    ListWriter output_rows = list(StepInput::output_rows), page_table = list(StepInput::page_table);
    for (const StepPart& part : parts) {
        const auto count = static_cast<int32_t>(part.tokens.size());
        const auto length = static_cast<int32_t>(part.position + count);
        const op::SequenceSpan span = {tokens.size(), count, length, page_table.size()};
        sequences.add(std::bit_cast<std::array<int32_t, 4>>(span));
        tokens.add(part.tokens);
        for (int64_t position = part.position; position < length; position++) {
            positions.add(position);
            slots.add(part.pages[position / page_tokens] * page_tokens + position % page_tokens);
        }
        for (int64_t row = tokens.size() - part.outputs; row < tokens.size(); row++) output_rows.add(row);
        page_table.add(part.pages.first(ceil_div(length, page_tokens)));
    }
    const std::array<int32_t, symbol_count> counts = {tokens.size(), static_cast<int32_t>(parts.size()),
                                                      output_rows.size(), page_table.size()};
    ListWriter(data).add(counts);
    return {data, static_cast<size_t>(offset(StepInput::page_table) + page_table.size() * entry_bytes)};
}

}  // namespace skiff
