// AVX-512, and AMX where quantized weights meet many tokens.
#include "backends/cpu/simd/prelude.h"

#ifdef __x86_64__
SKIFF_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#define SKIFF_BYTE_DOT
#define SKIFF_SIGNED_TILES
#include "backends/cpu/simd/avx512.h"

// Each uses what comes before it.
#include "backends/cpu/kernels/amx_tiles.h"
#include "backends/cpu/kernels/products.h"
SKIFF_END_TARGET

namespace skiff::cpu {

extern const Routines avx512_routines;
extern const Routines amx_routines = []() noexcept {
    Routines routines = avx512_routines;
    routines.batch_product = [](Format format) {
        return is_quantized(format) ? quantized_product(format) : avx512_routines.weight_product(format);
    };
    return routines;
}();

}  // namespace skiff::cpu
#endif
