#include "kernels/strips.h"

#include <algorithm>
#include <cmath>

#include "formats/blocks.h"

namespace skiff {
namespace {

constexpr int64_t piece_bytes = 16;

// From the blocks' own factors, as if every integer were the largest that it can be.
template <class Accessor>
float magnitude_bound(std::span<const std::byte> row) {
    constexpr BlockTraits traits = Accessor::traits;
    float largest = 0;
    for (size_t at = 0; at < row.size(); at += traits.block_bytes) {
        const HostBlock block = {&row[at]};
        float bound = std::abs(Accessor::block_scale(block)) * (1 << (traits.group_scale_bits + traits.level_bits()));
        if constexpr (traits.has_minimum)
            bound += std::abs(Accessor::block_minimum(block)) * (1 << traits.group_minimum_bits);
        largest = std::max(largest, bound);
    }
    return largest;
}

// `place` is that of the row's first piece, in a strip of zeros.
void pack_row(Format format, const Strips& strips, std::span<const std::byte> row, std::byte* place) {
    const int64_t chunk_bytes = stored_bytes(format, Strips::chunk_columns);
    for (int64_t chunk = 0; chunk < strips.chunks; chunk++) {
        const int64_t end = std::min<int64_t>((chunk + 1) * chunk_bytes, std::ssize(row));
        std::byte* piece = place + 4 * chunk * strips.chunk_words();
        int64_t at = chunk * chunk_bytes;
        for (; end - at > piece_bytes; at += piece_bytes, piece += 4 * Strips::piece_stride)
            std::memcpy(piece, &row[at], piece_bytes);
        std::memcpy(piece, &row[at], end - at);
    }
}

}  // namespace

Strips::Strips(const TensorType& type)
    : count(ceil_div(type.size(0), rows)),
      chunks(ceil_div(type.width(), chunk_columns)),
      pieces(ceil_div(stored_bytes(type.format, chunk_columns), piece_bytes)) {}

Layout portable_layout(const TensorType& type, Use use, const GpuTraits& gpu) {
    const bool suits = use == Use::matrix && type.rank() == 2 && block_traits(type.format);
    return suits && !gpu.plain_weights ? strips_layout : Layout::plain;
}

int64_t portable_bytes(const TensorType& type, const Bounds& bounds) {
    if (type.layout == Layout::plain) return stored_bytes(type.format, type.elements(bounds));
    const Strips strips(type);
    return 4 * strips.count * strips.strip_words();
}

Status upload_portable(Stream& stream, BufferRef destination, const TensorType& type,
                       std::span<const std::byte> plain) {
    const auto write = [&](int64_t offset, std::span<const std::byte> bytes) -> Status {
        Status written = stream.write(destination + offset, bytes);
        SKIFF_TRY(stream.finish());
        return written;
    };
    if (type.layout == Layout::plain) return write(0, plain);

    constexpr int64_t batch_bytes = 8 << 20;
    const Strips strips(type);
    const int64_t row_bytes = stored_bytes(type.format, type.width()), strip_bytes = 4 * strips.strip_words();
    const int64_t batch_rows = ceil_div(batch_bytes, strip_bytes) * Strips::rows;
    std::vector<std::byte> packed;
    for (int64_t first = 0; first < type.size(0); first += batch_rows) {
        const int64_t rows = std::min(batch_rows, type.size(0) - first);
        packed.assign(ceil_div(rows, Strips::rows) * strip_bytes, {});
        for (int64_t i = 0; i < rows; i++) {
            const std::span<const std::byte> row = plain.subspan((first + i) * row_bytes, row_bytes);
            std::byte* strip = &packed[i / Strips::rows * strip_bytes];
            pack_row(type.format, strips, row, strip + i % Strips::rows * piece_bytes);
            blocks::All::visit(type.format, [&]<class Accessor>(Accessor) {
                store_unaligned(strip + 4 * (strips.tail_position() + i % Strips::rows),
                                magnitude_bound<Accessor>(row));
            });
        }
        SKIFF_TRY(write(first / Strips::rows * strip_bytes, packed));
    }
    return {};
}

}  // namespace skiff
