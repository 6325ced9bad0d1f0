// What NEON and SVE share: their products of bytes are signed on both sides, unless they have i8mm.
#pragma once

#define SKIFF_BYTE_DOT
#define SKIFF_SIGNED_TILES

namespace skiff::cpu {
namespace {

constexpr int vector_registers = 32;

#ifndef SKIFF_I8MM
#define SKIFF_SIGNED_DOT

// A code with its top bit flipped is 128 too small.
SKIFF_INLINE U32 dot_bytes(U32 sum, U32 codes, U32 bytes) {
    constexpr uint32_t top_bits = 0x80808080;
    return dot_signed(sum, codes ^ top_bits, bytes) - dot_signed(U32{}, U32{} + top_bits, bytes);
}
#endif

}  // namespace
}  // namespace skiff::cpu

#ifdef SKIFF_I8MM
#include "backends/cpu/kernels/octet_tiles.h"
#else
#include "backends/cpu/kernels/quad_tiles.h"
#endif
