// The vector layer on SVE, at the one length that -msve-vector-bits gives. The includer may define SKIFF_I8MM.
#pragma once

#include "backends/cpu/simd/generic.h"

namespace skiff::cpu {
namespace {

using generic::multiply_pairs;

// SVE's own types have no size, so they meet the layer's through these.
#define SKIFF_SIZED __attribute__((arm_sve_vector_bits(8 * SKIFF_VECTOR_BYTES)))
using SveF32 = svfloat32_t SKIFF_SIZED;
using SveU32 = svuint32_t SKIFF_SIZED;

SKIFF_INLINE svfloat32_t sve(F32 vector) { return as<SveF32>(vector); }
SKIFF_INLINE svuint32_t sve(U32 vector) { return as<SveU32>(vector); }
SKIFF_INLINE svint32_t sve_sums(U32 vector) { return svreinterpret_s32(sve(vector)); }
SKIFF_INLINE svint8_t sve_bytes(U32 vector) { return svreinterpret_s8(sve(vector)); }
SKIFF_INLINE F32 floats(SveF32 vector) { return as<F32>(vector); }
template <class Scalable>
SKIFF_INLINE U32 words(Scalable vector) {
    const SveU32 sized = svreinterpret_u32(vector);
    return as<U32>(sized);
}

SKIFF_INLINE svuint32_t load_halves(const void* source) {
    return svld1uh_u32(svptrue_b8(), static_cast<const uint16_t*>(source));
}

SKIFF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return floats(svmla_x(svptrue_b8(), sve(c), sve(a), sve(b))); }
SKIFF_INLINE F32 load_f16(const void* source) {
    return floats(svcvt_f32_x(svptrue_b8(), svreinterpret_f16(load_halves(source))));
}
SKIFF_INLINE F32 load_bf16(const void* source) { return as<F32>(words(load_halves(source)) << 16); }
SKIFF_INLINE U32 load_bytes(const void* source) {
    return words(svld1ub_u32(svptrue_b8(), static_cast<const uint8_t*>(source)));
}
SKIFF_INLINE void store_bytes(void* destination, U32 lows) {
    svst1b(svptrue_b8(), static_cast<uint8_t*>(destination), sve(lows));
}
SKIFF_INLINE U32 splat_quads(const void* source) {
    return words(svld1rq(svptrue_b8(), static_cast<const uint8_t*>(source)));
}
SKIFF_INLINE U32 look_up(const uint8_t* table, U32 codes) {
    return words(svtbl(sve_bytes(splat_quads(table)), svreinterpret_u8(sve(codes))));
}
SKIFF_INLINE U32 gather(const uint32_t* table, const uint32_t* indices) {
    return words(svld1_gather_index(svptrue_b8(), table, sve(load<U32>(indices))));
}

SKIFF_INLINE U32 dot_signed(U32 sum, U32 codes, U32 bytes) {
    return words(svdot(sve_sums(sum), sve_bytes(codes), sve_bytes(bytes)));
}
template <int QUAD>
SKIFF_INLINE U32 dot_quad(U32 sum, U32 codes, U32 quads) {
    return words(svdot_lane(sve_sums(sum), sve_bytes(codes), sve_bytes(quads), QUAD));
}

#ifdef SKIFF_I8MM
SKIFF_INLINE U32 dot_bytes(U32 sum, U32 codes, U32 bytes) {
    return words(svusdot(sve_sums(sum), svreinterpret_u8(sve(codes)), sve_bytes(bytes)));
}
SKIFF_INLINE U32 multiply_octets(U32 sums, U32 rows, U32 tokens) {
    return words(svmmla(sve_sums(sums), sve_bytes(rows), sve_bytes(tokens)));
}
SKIFF_INLINE U32 splat_octets(const int8_t* first, const int8_t* second) {
    return words(svtrn1(svdup_u64(load_unaligned<uint64_t>(first)), svdup_u64(load_unaligned<uint64_t>(second))));
}
#endif

}  // namespace
}  // namespace skiff::cpu

#include "backends/cpu/simd/arm.h"
