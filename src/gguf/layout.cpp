#include "gguf/layout.h"

#include <algorithm>
#include <bit>

#include "base/numeric.h"

namespace skiff::gguf {
namespace {

// The length of the UTF-8 character that starts `text`, or 0 if it is malformed or a control character.
size_t visible_length(std::string_view text) {
    const auto lead = static_cast<uint8_t>(text[0]);
    if (lead < 0x80) return lead >= 0x20 && lead != 0x7f;
    const size_t length = std::countl_one(lead);
    if (lead < 0xc2 || lead > 0xf4 || length > text.size()) return 0;
    uint32_t code = lead & 0x7f >> length;
    for (const char next : text.substr(1, length - 1)) {
        if ((next & 0xc0) != 0x80) return 0;
        code = code << 6 | (next & 0x3f);
    }
    const uint32_t lowest = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
    return code >= lowest && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? length : 0;
}

}  // namespace

std::string part_path(std::string_view prefix, int64_t index, int64_t count) {
    return fmt::format("{}-{:05}-of-{:05}.gguf", prefix, index + 1, count);
}

Result<int64_t> alignment_of(const Metadata& metadata) {
    SKIFF_ASSIGN(const int64_t alignment, metadata.get_int("general.alignment", 32));
    if (alignment <= 0 || alignment > 1 << 30 || !std::has_single_bit(static_cast<uint64_t>(alignment)))
        return fail("general.alignment is {}, which is not a power of two up to 2^30", alignment);
    return alignment;
}

Status check_shape(const TensorInfo& tensor) {
    // No type takes more than 8 bytes a value. Empty dimensions are skipped so that no partial product overflows.
    std::optional<int64_t> bound = 16;
    for (const int64_t length : tensor.shape) {
        if (length >= 0) bound = checked_multiply(*bound, std::max<int64_t>(length, 1));
        if (length < 0 || !bound) return fail("tensor {} has an impossibly large shape", printable(tensor.name));
    }
    const FormatInfo& format = info(tensor.format);
    const int64_t row = tensor.shape.empty() ? 1 : tensor.shape.back();
    if (row % format.block_elements != 0)
        return fail("tensor {} has rows of {} values, which is not a whole number of {} blocks of {}",
                    printable(tensor.name), row, format.name, format.block_elements);
    return {};
}

std::string printable(std::string_view text, size_t max_bytes) {
    std::string shown;
    for (size_t at = 0; at < text.size();) {
        if (at >= max_bytes) return shown + "...";
        const size_t length = visible_length(text.substr(at));
        if (length > 0)
            shown += text.substr(at, length);
        else
            shown += text[at] == '\n' ? "\\n" : fmt::format("\\x{:02x}", static_cast<uint8_t>(text[at]));
        at += std::max<size_t>(length, 1);
    }
    return shown;
}

}  // namespace skiff::gguf
