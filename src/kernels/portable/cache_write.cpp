// The encoders here take the same steps as formats/encode.cpp, so that caches agree bit for bit on every device.
#include "kernels/portable/kernels.h"
#include "kernels/portable/steps.h"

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

CacheWriter::CacheWriter(Launch& launch, const Job& job, int cache_slot, int slots_slot)
    : type_(job.input(cache_slot)),
      slots_(launch.input<I32>(slots_slot)),
      cache_(launch.bind<Output<U32>>({Argument::input, cache_slot})) {}

// Neighbours may share a word, even across tokens, so all stores are of halves.
void CacheWriter::write_block(U32 slot, U32 head, U32 block, const std::function<F32(U32)>& element) const {
    const int count = info(type_.format).block_elements;
    std::vector<F32> values;
    values.reserve(count);
    for (int i = 0; i < count; i++) values.push_back(element(block * count + i));
    const Halves halves = encode_block(type_.format, values);
    const Index row = (Index(slot / page_tokens) * type_.size(1) + head) * page_tokens + slot % page_tokens;
    const Index destination = (row * row_blocks() + block) * halves.size();
    when(slot != UINT32_MAX, [&] {
        for (size_t i = 0; i < halves.size(); i++) cache_.store_half(destination + i, halves[i]);
    });
}

// One invocation for each block.
Launches build(const op::CacheWrite& /*op*/, const Job& job) {
    Launch launch(job, "cache_write", 64);
    const Input<F32> x = launch.input<F32>(op::CacheWrite::x);
    const CacheWriter cache(launch, job, op::CacheWrite::cache, op::CacheWrite::slots);
    const TensorType& type = job.input(op::CacheWrite::x);
    const int64_t heads = type.size(1);
    return {launch.for_each(type.shape[0], heads * cache.row_blocks(), [&](Index block) {
        const Index row = block / cache.row_blocks();
        cache.write_block(cache.slot_of(row / heads), U32(row % heads), U32(block % cache.row_blocks()),
                          [&](U32 column) { return x[row * type.width() + column]; });
    })};
}

}  // namespace skiff::portable
