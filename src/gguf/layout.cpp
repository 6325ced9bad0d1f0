#include "gguf/layout.h"

#include <algorithm>
#include <bit>

#include "base/numeric.h"

namespace skiff::gguf {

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

}  // namespace skiff::gguf
