#include "backends/cpu/weight_panels.h"

#include <sys/mman.h>

#include <array>

#include "backends/cpu/layouts.h"

namespace skiff::cpu {
namespace {

struct alignas(64) CacheLine {
    std::byte bytes[64];
};

// A page fault waits for the disk, so reads are started a few windows before their use.
void read_ahead(const std::byte* begin, const std::byte* end, const std::byte* limit) {
    constexpr int64_t window = 512 << 10, distance = 8 * window;
    const auto to_boundary = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(begin) % window);
    for (int64_t at = to_boundary; at < end - begin && at + distance + window <= limit - begin; at += window)
        madvise(const_cast<std::byte*>(begin + at + distance), window, MADV_WILLNEED);
}

}  // namespace

const std::byte* repack_from_file(const TensorType& type, const std::byte* rows, const PanelRange& range, int side) {
    thread_local std::array<std::vector<CacheLine>, 2> room;
    std::vector<CacheLine>& lines = room.at(side);
    lines.resize(std::max<size_t>(lines.size(), ceil_div(range.count * range.panel_bytes, sizeof(CacheLine))));
    auto* repacked = reinterpret_cast<std::byte*>(lines.data());

    const int64_t matrix_rows = type.size(-2), matrix_panels = ceil_div(matrix_rows, range.panel_rows);
    const int64_t row_bytes = stored_bytes(type.format, type.width());
    const int64_t first = range.first % matrix_panels * range.panel_rows;
    const int64_t count = std::min(range.count * range.panel_rows, matrix_rows - first);
    const std::byte *matrix = rows + range.first / matrix_panels * matrix_rows * row_bytes,
                    *source = matrix + first * row_bytes;
    read_ahead(source, source + count * row_bytes, matrix + matrix_rows * row_bytes);

    if (count % range.panel_rows != 0)
        std::fill_n(repacked + count / range.panel_rows * range.panel_bytes, range.panel_bytes, std::byte{});
    const Panels panels(type, range.panel_rows);
    for (int64_t row = 0; row < count; row++) panels.write_row(repacked, row, source + row * row_bytes);
    return repacked;
}

}  // namespace skiff::cpu
