#include "runtime/step.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/numeric.h"
#include "device/memory.h"

namespace skiff {
namespace {

constexpr int64_t entry_bytes = sizeof(int32_t);

// Sending this many unused bytes costs less than a second transfer.
constexpr int64_t max_gap_bytes = 32 << 10;

int64_t bucket(int64_t count, int64_t limit) {
    return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count))), limit);
}

class ListWriter {
public:
    explicit ListWriter(std::byte* data) : data_(data) {}

    int32_t size() const { return size_; }
    void add(int64_t value) { store_unaligned(data_ + entry_bytes * size_++, static_cast<int32_t>(value)); }
    void add(std::span<const int32_t> values) {
        if (!values.empty()) std::memcpy(data_ + entry_bytes * size_, values.data(), values.size_bytes());
        size_ += static_cast<int32_t>(values.size());
    }
    void fill(int64_t count, int32_t value) {
        for (; count > 0; count--) add(value);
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

StepLayout::StepLayout(const Bounds& bounds, std::vector<Paging> groups)
    : groups_(std::move(groups)), bytes_(round_up(symbol_count * entry_bytes, tensor_alignment)) {
    const auto place = [&](StepInput input, int64_t entries, int64_t copies = 1) {
        const auto index = static_cast<int>(input);
        offsets_[index] = bytes_;
        sizes_[index] = round_up(entries * entry_bytes, tensor_alignment);
        bytes_ += copies * sizes_[index];
    };
    place(StepInput::sequences, bounds.sequences * int64_t{sizeof(op::SequenceSpan) / entry_bytes});
    place(StepInput::tokens, bounds.tokens);
    place(StepInput::positions, bounds.tokens);
    place(StepInput::token_types, bounds.tokens);
    place(StepInput::output_rows, bounds.outputs);
    place(StepInput::state_reads, bounds.sequences);
    place(StepInput::state_writes, bounds.tokens);
    place(StepInput::slots, bounds.tokens, std::ssize(groups_));
    place(StepInput::page_table, bounds.page_entries, std::ssize(groups_));
}

int64_t StepLayout::offset(StepSource source) const {
    const auto index = static_cast<int>(source.input);
    return offsets_[index] + source.group * sizes_[index];
}

void StepLayout::write_group(std::span<const StepPart> parts, int group, std::byte* data) const {
    ListWriter slots(data + offset({StepInput::slots, group})), table(data + offset({StepInput::page_table, group}));
    const int64_t ratio = groups_[group].tokens_per_entry;
    for (const StepPart& part : parts) {
        const std::span<const int32_t> pages = part.pages[group];
        const int64_t length = part.position + std::ssize(part.tokens);
        int64_t entry = part.position / ratio;
        for (int64_t position = part.position; position < length; position++) {
            if (position + 1 < (entry + 1) * ratio) {
                slots.add(-1);
                continue;
            }
            slots.add(pages[entry / page_tokens] * page_tokens + entry % page_tokens);
            entry++;
        }
        table.add(pages.first(ceil_div(entry, page_tokens)));
        table.fill(ceil_div(length, page_tokens) - ceil_div(entry, page_tokens), 0);
    }
}

void StepLayout::write(std::span<const StepPart> parts, std::byte* data,
                       std::vector<std::span<const std::byte>>& used) const {
    const auto list = [&](StepInput input) { return ListWriter(data + offset({input})); };
    ListWriter sequences = list(StepInput::sequences), tokens = list(StepInput::tokens);
    ListWriter positions = list(StepInput::positions), output_rows = list(StepInput::output_rows);
    ListWriter state_reads = list(StepInput::state_reads), state_writes = list(StepInput::state_writes);
    ListWriter token_types = list(StepInput::token_types);
    int32_t entries = 0;
    for (const StepPart& part : parts) {
        const auto count = static_cast<int32_t>(part.tokens.size());
        const auto length = static_cast<int32_t>(part.position + count);
        sequences.add(std::bit_cast<std::array<int32_t, 4>>(op::SequenceSpan{tokens.size(), count, length, entries}));
        entries += static_cast<int32_t>(ceil_div(length, page_tokens));
        tokens.add(part.tokens);
        for (int64_t position = part.position; position < length; position++) {
            positions.add(position);
            token_types.add(position >= part.second_text.value_or(length) ? 1 : 0);
        }
        const int64_t first_row = tokens.size() - (part.leading_outputs ? count : part.outputs);
        for (int64_t row = 0; row < part.outputs; row++) output_rows.add(first_row + row);
        state_reads.add(part.state_read);
        state_writes.fill(count - std::ssize(part.state_writes), -1);
        state_writes.add(part.state_writes);
    }
    ListWriter(data).add(std::array{tokens.size(), static_cast<int32_t>(parts.size()), output_rows.size(), entries});

    used.clear();
    const std::byte* begin = data;
    for (int group = 0; group < std::ssize(groups_); group++) {
        write_group(parts, group, data);
        const std::byte* end = data + offset({StepInput::page_table, group}) + entries * entry_bytes;
        const std::byte* next = data + offset({StepInput::page_table, group + 1});
        if (group + 1 < std::ssize(groups_) && next - end <= max_gap_bytes) continue;
        used.emplace_back(begin, end);
        begin = next;
    }
}

}  // namespace skiff
