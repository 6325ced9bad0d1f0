#include "formats/format.h"

#include <algorithm>
#include <array>

#include "base/strings.h"

namespace skiff {
namespace {

constexpr FormatInfo entry(uint32_t id, std::string_view name, int block_elements, int block_bytes) {
    return {static_cast<Format>(id), name, block_elements, block_bytes};
}

constexpr std::array formats = {
    entry(0, "f32", 1, 4),         entry(1, "f16", 1, 2),         entry(2, "q4_0", 32, 18),
    entry(3, "q4_1", 32, 20),      entry(6, "q5_0", 32, 22),      entry(7, "q5_1", 32, 24),
    entry(8, "q8_0", 32, 34),      entry(10, "q2_K", 256, 84),    entry(11, "q3_K", 256, 110),
    entry(12, "q4_K", 256, 144),   entry(13, "q5_K", 256, 176),   entry(14, "q6_K", 256, 210),
    entry(16, "iq2_xxs", 256, 66), entry(17, "iq2_xs", 256, 74),  entry(18, "iq3_xxs", 256, 98),
    entry(19, "iq1_s", 256, 50),   entry(20, "iq4_nl", 32, 18),   entry(21, "iq3_s", 256, 110),
    entry(22, "iq2_s", 256, 82),   entry(23, "iq4_xs", 256, 136), entry(24, "i8", 1, 1),
    entry(25, "i16", 1, 2),        entry(26, "i32", 1, 4),        entry(27, "i64", 1, 8),
    entry(28, "f64", 1, 8),        entry(29, "iq1_m", 256, 56),   entry(30, "bf16", 1, 2),
    entry(34, "tq1_0", 256, 54),   entry(35, "tq2_0", 256, 66),   entry(39, "mxfp4", 32, 17),
    entry(40, "nvfp4", 64, 36),    entry(41, "q1_0", 128, 18),    entry(42, "q2_0", 64, 18),
};

constexpr auto formats_by_id = [] {
    std::array<const FormatInfo*, static_cast<size_t>(formats.back().format) + 1> table = {};
    for (const FormatInfo& format : formats) table[static_cast<size_t>(format.format)] = &format;
    return table;
}();

}  // namespace

std::span<const FormatInfo> all_formats() { return formats; }

const FormatInfo* find_format(uint32_t id) { return id < formats_by_id.size() ? formats_by_id[id] : nullptr; }

const FormatInfo* find_format(std::string_view name) {
    const std::string wanted = to_lower_ascii(name);
    const auto found = std::ranges::find(formats, wanted, [](const FormatInfo& f) { return to_lower_ascii(f.name); });
    return found == formats.end() ? nullptr : &*found;
}

const FormatInfo& info(Format format) {
    const FormatInfo* found = find_format(static_cast<uint32_t>(format));
    SKIFF_ASSERT(found);
    return *found;
}

int64_t stored_bytes(Format format, int64_t elements) {
    const FormatInfo& sizes = info(format);
    SKIFF_ASSERT(elements % sizes.block_elements == 0);
    return elements / sizes.block_elements * sizes.block_bytes;
}

}  // namespace skiff
