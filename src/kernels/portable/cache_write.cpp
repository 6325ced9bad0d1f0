// The encoders here take the same steps as formats/encode.cpp, so that caches agree bit for bit on every device.
#include "kernels/portable/kernels.h"

namespace skiff::portable {
namespace {

using Halves = std::vector<U32>;  // 16 bits in each

Bool is_nan(F32 value) { return (bits_of(value) & 0x7fffffff) > 0x7f800000; }

U32 to_f16(F32 value) { return choose(is_nan(value), (bits_of(value) >> 16 & 0x8000) | 0x7e00, pack_f16(value, 0)); }

U32 to_bf16(F32 value) {
    const U32 bits = bits_of(value);
    return choose(is_nan(value), bits >> 16 | 0x40, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// The value of largest magnitude, with its sign; the first one on a tie.
F32 extreme(const std::vector<F32>& values) {
    F32 best = values[0];
    for (size_t i = 1; i < values.size(); i++) best = choose(abs(best) < abs(values[i]), values[i], best);
    return best;
}

F32 reciprocal_or_zero(F32 scale) { return choose(scale != 0, 1 / scale, 0); }

U32 clamp_to_byte(F32 value, int low, int high) { return U32(I32(min(max(value, low), high))) & 255; }

Halves encode_q4_0(const std::vector<F32>& values) {
    const F32 scale = extreme(values) / -8, inverse = reciprocal_or_zero(scale);
    const auto code = [&](int i) { return clamp_to_byte(values[i] * inverse + 8.5f, 0, 15); };
    Halves block = {to_f16(scale)};
    for (int i = 0; i < 16; i += 2)
        block.push_back(code(i) | code(i + 16) << 4 | code(i + 1) << 8 | code(i + 17) << 12);
    return block;
}

Halves encode_q8_0(const std::vector<F32>& values) {
    const F32 scale = abs(extreme(values)) / 127, inverse = reciprocal_or_zero(scale);
    const auto code = [&](int i) { return clamp_to_byte(round(values[i] * inverse), -127, 127); };
    Halves block = {to_f16(scale)};
    for (int i = 0; i < 32; i += 2) block.push_back(code(i) | code(i + 1) << 8);
    return block;
}

Halves encode_block(Format format, const std::vector<F32>& values) {
    switch (format) {
        case Format::f32: return {bits_of(values[0]) & 0xffff, bits_of(values[0]) >> 16};
        case Format::f16: return {to_f16(values[0])};
        case Format::bf16: return {to_bf16(values[0])};
        case Format::q8_0: return encode_q8_0(values);
        case Format::q4_0: return encode_q4_0(values);
        default: broken_invariant("the format is a cache's", __FILE__, __LINE__);
    }
}

}  // namespace

// One invocation for each block. Neighbours may share a word, even across tokens, so all stores are of halves.
Launches build(const op::CacheWrite& /*op*/, const Job& job) {
    Launch launch(job, "cache_write", 64);
    const Input<F32> x = launch.input<F32>(op::CacheWrite::x);
    const Input<I32> slots = launch.input<I32>(op::CacheWrite::slots);
    const auto cache = launch.bind<Output<U32>>({Argument::input, op::CacheWrite::cache});
    const TensorType& type = job.input(op::CacheWrite::x);
    const FormatInfo& format = info(job.output().format);
    const int64_t heads = type.size(1), row_blocks = type.width() / format.block_elements;
    return {launch.for_each(type.shape[0], heads * row_blocks, [&](Index block) {
        std::vector<F32> values;
        values.reserve(format.block_elements);
        const Index source = block * format.block_elements;
        for (int i = 0; i < format.block_elements; i++) values.push_back(x[source + i]);
        const Halves halves = encode_block(format.format, values);

        const Index head = block / row_blocks % heads, slot = U32(slots[block / (heads * row_blocks)]);
        const Index row = (slot / page_tokens * heads + head) * page_tokens + slot % page_tokens;
        const Index destination = (row * row_blocks + block % row_blocks) * halves.size();
        when(slot != UINT32_MAX, [&] {
            for (size_t i = 0; i < halves.size(); i++) cache.store_half(destination + i, halves[i]);
        });
    })};
}

}  // namespace skiff::portable
