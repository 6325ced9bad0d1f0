// The portable kernels' layout for quantized matrices.
//
// A strip is 16 rows. Each row is cut into chunks of 256 columns, and a chunk's blocks, unchanged, into pieces of 16
// bytes. The same piece of all 16 rows lies together. So an invocation can take a whole chunk, knowing every offset in
// it when it is compiled, and the loads of neighbours are still neighbours. Zeros pad rows, chunks and pieces. A strip
// ends with a bound on the magnitudes in each of its rows.
#pragma once

#include "device/device.h"
#include "kernels/portable.h"

namespace skiff {

constexpr Layout strips_layout{1};

struct Strips {
    static constexpr int rows = 16, chunk_columns = 256;
    static constexpr int piece_stride = 4 * rows;  // words
    static constexpr int tail_words = 32;          // a whole line of a cache, so that every strip starts one

    explicit Strips(const TensorType& type);

    int64_t chunk_words() const { return pieces * piece_stride; }
    int64_t tail_position() const { return chunks * chunk_words(); }
    int64_t strip_words() const { return tail_position() + tail_words; }

    int64_t count, chunks, pieces;
};

// Device::layout_for() and bytes_for(), for a device that runs only the portable kernels.
Layout portable_layout(const TensorType& type, Use use, const GpuTraits& gpu);
int64_t portable_bytes(const TensorType& type, const Bounds& bounds);
// Writes a tensor's plain bytes in the layout of its type, and finishes the stream.
Status upload_portable(Stream& stream, BufferRef destination, const TensorType& type, std::span<const std::byte> plain);

}  // namespace skiff
