#include "backends/openvino/weights.h"

#include "base/numeric.h"
#include "formats/blocks.h"

namespace skiff::openvino {
namespace {

// Where the parts of one matrix lie, in bytes.
struct Parts {
    explicit Parts(const TensorType& type)
        : traits(*block_traits(type.format)), rows(type.size(-2)), groups(type.width() / traits.group_elements) {
        const int64_t factors = round_up(rows * groups * static_cast<int64_t>(sizeof(float)), tensor_alignment);
        scales = round_up(rows * type.width() / (has_nibbles() ? 2 : 1), tensor_alignment);
        zero_points = scales + factors;
        end = zero_points + (traits.has_minimum ? factors : 0);
    }
    bool has_nibbles() const { return traits.level_bits() <= 4; }

    BlockTraits traits;
    int64_t rows, groups, scales, zero_points, end;
};

// `number` counts the group through its matrix.
template <class Accessor>
void compress_group(HostBlock block, uint32_t group, const Parts& parts, int64_t number, std::byte* matrix) {
    constexpr BlockTraits traits = Accessor::traits;
    auto [scale, minimum] = blocks::factors_of<Accessor>(block, group);
    std::array<uint8_t, traits.group_elements> levels = {};
    for (uint32_t quad = 0; quad < levels.size() / 4; quad++) {
        const uint32_t codes = Accessor::codes(block, group * (traits.group_elements / 4) + quad);
        for (int i = 0; i < 4; i++) levels[4 * quad + i] = traits.level(codes >> 8 * i & 255);
    }
    if constexpr (traits.has_minimum) {
        if (scale == 0) {  // it cannot carry the minimum
            scale = 1;
            levels.fill(traits.code_zero);
        }
        store_unaligned<float>(matrix + parts.zero_points + 4 * number, traits.code_zero + minimum / scale);
    }
    store_unaligned(matrix + parts.scales + 4 * number, scale);
    if constexpr (traits.level_bits() <= 4) {
        std::byte* pairs = matrix + number * (traits.group_elements / 2);
        for (size_t i = 0; i < levels.size(); i += 2) *pairs++ = static_cast<std::byte>(levels[i] | levels[i + 1] << 4);
    } else {
        store_unaligned(matrix + number * traits.group_elements, levels);
    }
}

}  // namespace

int64_t compressed_bytes(const TensorType& type) {
    const Parts parts(type);
    return type.elements({}) / (parts.rows * type.width()) * parts.end;
}

void compress_rows(const TensorType& type, const std::byte* plain, int64_t first, int64_t count,
                   std::byte* compressed) {
    const Parts parts(type);
    blocks::All::visit(type.format, [&]<class Accessor>(Accessor) {
        constexpr int in_block = Accessor::traits.groups();
        const int64_t in_matrix = parts.rows * parts.groups;
        for (int64_t group = first * parts.groups; group < (first + count) * parts.groups; group++)
            compress_group<Accessor>({plain + group / in_block * Accessor::traits.block_bytes}, group % in_block, parts,
                                     group % in_matrix, compressed + group / in_matrix * parts.end);
    });
}

std::optional<ConstantId> constant_id(BufferRef place) {
    const auto* weights = dynamic_cast<const Weights*>(place.buffer);
    if (!weights) return std::nullopt;
    return ConstantId{weights->serial(), place.offset};
}

Port constant_at(Ir& ir, Element element, const Sizes& sizes, BufferRef place) {
    const std::optional<ConstantId> id = constant_id(place);
    SKIFF_ASSERT(id);
    return ir.constant(element, sizes, cpu::address(place), fmt::format("{}+{}", id->serial, id->offset));
}

Port expand_matrix(Ir& ir, const TensorType& type, BufferRef place, int64_t matrix) {
    const Parts parts(type);
    const auto part = [&](Element element, int64_t in_group, int64_t offset) {
        return constant_at(ir, element, {parts.rows, parts.groups, in_group}, place + (matrix * parts.end + offset));
    };
    const Element level = parts.has_nibbles() ? Element::u4 : Element::u8;
    const Port levels = ir.convert(part(level, parts.traits.group_elements, 0), Element::f32);
    const auto code_zero = static_cast<uint8_t>(parts.traits.code_zero);
    const Port zero = parts.traits.has_minimum ? part(Element::f32, 1, parts.zero_points)
                                               : ir.convert(ir.literal(level, {1}, &code_zero), Element::f32);
    const Port values = ir.op("Multiply", {ir.op("Subtract", {levels, zero}), part(Element::f32, 1, parts.scales)});
    return ir.reshape(values, {parts.rows, type.width()});
}

}  // namespace skiff::openvino
