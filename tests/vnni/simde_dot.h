// Comes first in a file of kernels, and puts SIMDe's product of bytes in place of VNNI's.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>

#include <cstring>

namespace skiff::test {

[[gnu::noinline]] inline void add_byte_products(void* sums, const void* codes, const void* bytes, int size) {
    for (int at = 0; at < size; at += sizeof(simde__m128i)) {
        const auto part = [at](const void* all) { return simde_mm_loadu_si128(static_cast<const char*>(all) + at); };
        const simde__m128i result = simde_mm_dpbusd_epi32(part(sums), part(codes), part(bytes));
        std::memcpy(static_cast<char*>(sums) + at, &result, sizeof result);
    }
}

}  // namespace skiff::test

#define SKIFF_EMULATED_DOT(sums, codes, bytes)                                                      \
    ({                                                                                              \
        decltype(sums) operands[] = {sums, codes, bytes};                                           \
        ::skiff::test::add_byte_products(operands, operands + 1, operands + 2, sizeof operands[0]); \
        operands[0];                                                                                \
    })
#define _mm256_dpbusd_avx_epi32 SKIFF_EMULATED_DOT
#define _mm512_dpbusd_epi32 SKIFF_EMULATED_DOT
