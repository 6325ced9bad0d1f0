#include "base/byte_order.h"
#include "formats/cache_rounding.h"
#include "formats/half.h"

namespace skiff {

bool can_encode(Format format) {
    const std::optional<BlockTraits> traits = block_traits(format);
    return traits ? CacheBlock::suits(*traits) : can_decode(format);
}

void encode(Format format, std::span<const float> values, std::byte* stored) {
    SKIFF_ASSERT(can_encode(format) && values.size() % info(format).block_elements == 0);
    if (format == Format::f32) {
        for (size_t i = 0; i < values.size(); i++) store_unaligned(stored + 4 * i, values[i]);
    } else if (format == Format::f16) {
        for (size_t i = 0; i < values.size(); i++) store_little(stored + 2 * i, float_to_f16(values[i]));
    } else if (format == Format::bf16) {
        for (size_t i = 0; i < values.size(); i++) store_little(stored + 2 * i, float_to_bf16(values[i]));
    } else {
        encode_head(format, values, {}, stored);
    }
}

}  // namespace skiff
