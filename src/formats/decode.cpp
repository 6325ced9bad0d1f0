#include "formats/blocks.h"

#include "base/byte_order.h"

namespace skiff {
namespace {

template <class Accessor>
void decode_block(HostBlock block, float* values) {
    constexpr BlockTraits traits = Accessor::traits;
    constexpr uint32_t quads = traits.group_elements / 4;
    for (uint32_t group = 0; group < traits.groups(); group++) {
        const auto [scale, minimum] = blocks::factors_of<Accessor>(block, group);
        for (uint32_t quad = group * quads; quad < (group + 1) * quads; quad++) {
            const uint32_t codes = Accessor::codes(block, quad);
            for (int i = 0; i < 4; i++)
                values[4 * quad + i] = scale * (traits.level(codes >> 8 * i & 255) - traits.code_zero) - minimum;
        }
    }
}

bool is_float(Format format) { return format == Format::f32 || format == Format::f16 || format == Format::bf16; }

}  // namespace

std::optional<BlockTraits> block_traits(Format format) {
    std::optional<BlockTraits> traits;
    blocks::All::visit(format, [&](auto accessor) { traits = accessor.traits; });
    return traits;
}

bool can_decode(Format format) { return is_float(format) || block_traits(format); }

void decode(Format format, const std::byte* stored, std::span<float> values) {
    SKIFF_ASSERT(can_decode(format) && values.size() % info(format).block_elements == 0);
    if (format == Format::f32) {
        for (size_t i = 0; i < values.size(); i++) values[i] = load_unaligned<float>(stored + 4 * i);
    } else if (format == Format::f16) {
        for (size_t i = 0; i < values.size(); i++) values[i] = f16_to_float(load_little<uint16_t>(stored + 2 * i));
    } else if (format == Format::bf16) {
        for (size_t i = 0; i < values.size(); i++) values[i] = bf16_to_float(load_little<uint16_t>(stored + 2 * i));
    } else {
        blocks::All::visit(format, [&]<class Accessor>(Accessor) {
            for (size_t at = 0; at < values.size(); at += Accessor::traits.block_elements) {
                decode_block<Accessor>({stored}, &values[at]);
                stored += Accessor::traits.block_bytes;
            }
        });
    }
}

}  // namespace skiff
