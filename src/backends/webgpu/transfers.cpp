#include "backends/webgpu/transfers.h"

#include <algorithm>

namespace skiff::webgpu {
namespace {

// These bound the memory that a transfer takes on its way.
constexpr int64_t part_bytes = 8 << 20, most_queued_bytes = 64 << 20;

// What one call can move of these bytes: whole words, or the one word that they start in.
Range next_part(BufferRef place, int64_t bytes) {
    const int64_t within = place.offset % 4;
    const bool is_partial = within != 0 || bytes < 4;
    return buffer_of(place).first_range(place.offset - within, is_partial ? 4 : std::min(bytes / 4 * 4, part_bytes));
}

}  // namespace

Status Transfers::write(BufferRef destination, std::span<const std::byte> source) {
    while (!source.empty()) {
        const Range part = next_part(destination, std::ssize(source));
        const int64_t within = destination.offset % 4,
                      bytes = std::min<int64_t>(part.bytes - within, std::ssize(source));
        if (bytes == part.bytes) {
            SKIFF_TRY(heap_.gpu.write(part, source.data()));
        } else {
            std::array<std::byte, 4> word;
            SKIFF_TRY(heap_.gpu.read(word.data(), part));
            std::ranges::copy(source.first(bytes), word.begin() + within);
            SKIFF_TRY(heap_.gpu.write(part, word.data()));
        }
        queued_bytes_ += bytes;
        if (queued_bytes_ >= most_queued_bytes) SKIFF_TRY(wait());
        destination = destination + bytes;
        source = source.subspan(bytes);
    }
    return {};
}

Status Transfers::read(std::span<std::byte> destination, BufferRef source) const {
    while (!destination.empty()) {
        const Range part = next_part(source, std::ssize(destination));
        const int64_t within = source.offset % 4,
                      bytes = std::min<int64_t>(part.bytes - within, std::ssize(destination));
        std::array<std::byte, 4> word;
        SKIFF_TRY(heap_.gpu.read(bytes == part.bytes ? destination.data() : word.data(), part));
        if (bytes != part.bytes) std::copy_n(word.begin() + within, bytes, destination.begin());
        source = source + bytes;
        destination = destination.subspan(bytes);
    }
    return {};
}

Status Transfers::copy_range(const Range& destination, const Range& source) {
    if (destination.buffer != source.buffer) return heap_.gpu.copy(destination, source);
    if (!between_ || between_->usable_bytes() < source.bytes) {
        SKIFF_ASSIGN(between_, PiecedBuffer::allocate(heap_, source.bytes));
    }
    const Range stop = between_->first_range(0, source.bytes);
    SKIFF_TRY(heap_.gpu.copy(stop, source));
    return heap_.gpu.copy(destination, stop);
}

Status Transfers::copy(BufferRef destination, BufferRef source, int64_t bytes) {
    for (int64_t done = 0, count = 0; done < bytes; done += count) {
        if ((destination.offset + done) % 4 == 0 && (source.offset + done) % 4 == 0 && bytes - done >= 4) {
            count = std::min(next_part(destination + done, bytes - done).bytes,
                             next_part(source + done, bytes - done).bytes);
            SKIFF_TRY(copy_range(next_part(destination + done, count), next_part(source + done, count)));
        } else {
            count = std::min(bytes - done, part_bytes);
            std::vector<std::byte> held(count);
            SKIFF_TRY(read(held, source + done));
            SKIFF_TRY(write(destination + done, held));
        }
    }
    return {};
}

Status Transfers::fill(BufferRef destination, std::byte value, int64_t bytes) {
    const std::vector<std::byte> values(std::min(bytes, part_bytes), value);
    for (int64_t done = 0; done < bytes; done += part_bytes)
        SKIFF_TRY(write(destination + done, std::span(values).first(std::min(bytes - done, part_bytes))));
    return {};
}

Status Transfers::wait() {
    queued_bytes_ = 0;
    return heap_.gpu.wait();
}

}  // namespace skiff::webgpu
