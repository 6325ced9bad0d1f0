// Which instruction sets this processor has.
#include "backends/cpu/target.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif !defined(__wasm__)
#include <sys/auxv.h>
#include <sys/prctl.h>
#endif

namespace skiff::cpu {

extern const Routines portable_routines, avx2_routines, avx_vnni_routines, avx512bw_routines, avx512_routines,
    amx_routines, neon_routines, dotprod_routines, i8mm_routines, sve256_routines, sve512_routines, rvv128_routines,
    rvv256_routines, vxe_routines, wasm_routines;

namespace {

#if defined(__x86_64__)

// Linux saves the tiles only for a process that asks.
bool may_use_amx() {
    constexpr unsigned tile_and_int8 = 3 << 24;
    constexpr long request_permission = 0x1023, tile_data = 18;
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & tile_and_int8) == tile_and_int8 &&
           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

std::vector<Target> vector_targets() {
    // The builtin also checks that the system saves the registers, but not every compiler knows every feature.
    unsigned a = 0, b = 0, c = 0, d = 0;
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
    const bool avx_vnni = avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
    const bool avx512bw = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl");
    const bool avx512 = avx512bw && __builtin_cpu_supports("avx512vnni");
    return {{"amx", avx512 && may_use_amx(), &amx_routines},
            {"avx512", avx512, &avx512_routines},
            {"avx512bw", avx512bw, &avx512bw_routines},
            {"avxvnni", avx_vnni, &avx_vnni_routines},
            {"avx2", avx2, &avx2_routines}};
}

#elif defined(__AARCH64EL__)

std::vector<Target> vector_targets() {
    const bool dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    const int sve_bytes = getauxval(AT_HWCAP) & HWCAP_SVE ? prctl(PR_SVE_GET_VL) & PR_SVE_VL_LEN_MASK : 0;
    const bool sve256 = sve_bytes == 32 && getauxval(AT_HWCAP2) & HWCAP2_SVEI8MM;
    return {{"sve", sve256 || sve_bytes == 64, sve256 ? &sve256_routines : &sve512_routines},
            {"i8mm", dotprod && getauxval(AT_HWCAP2) & HWCAP2_I8MM, &i8mm_routines},
            {"dotprod", dotprod, &dotprod_routines},
            {"neon", true, &neon_routines}};
}

#elif defined(SKIFF_RISCV_VECTORS)

std::vector<Target> vector_targets() {
    const bool vectors = getauxval(AT_HWCAP) >> ('V' - 'A') & 1;
    long register_bytes = 0;
    if (vectors) asm volatile("csrr %0, 0xc22" : "=r"(register_bytes));  // vlenb
    return {{"rvv", vectors, register_bytes >= 32 ? &rvv256_routines : &rvv128_routines}};
}

#elif defined(__s390x__)

std::vector<Target> vector_targets() { return {{"vxe", (getauxval(AT_HWCAP) & HWCAP_S390_VXE) != 0, &vxe_routines}}; }

#elif defined(__wasm__)

std::vector<Target> vector_targets() { return {{"simd128", true, &wasm_routines}}; }

#else

std::vector<Target> vector_targets() { return {}; }

#endif

Streaming best_streaming() {
#ifdef __x86_64__
    constexpr unsigned zen3_and_4 = 0x19, zen5 = 0x1a;
    __builtin_cpu_init();
    unsigned a = 0, b = 0, c = 0, d = 0;
    const unsigned family =
        __builtin_cpu_is("amd") && __get_cpuid(1, &a, &b, &c, &d) ? (a >> 8 & 0xf) + (a >> 20 & 0xff) : 0;
    // On Zen 4, hints cost a quarter of the bandwidth, with huge pages or without.
    if (family == zen3_and_4 && __builtin_cpu_supports("avx512f"))
        return {.lookahead = 0, .token_streams = 2, .token_lookahead = 0};
    // On Zen 5, a second stream costs about an eighth.
    if (family == zen5) return {.lookahead = 4096, .token_streams = 1, .token_lookahead = 6144};
#endif
    return {.lookahead = 4096, .token_streams = 2, .token_lookahead = 1536};
}

}  // namespace

const Streaming streaming = best_streaming();

std::span<const Target> targets() {
    static const std::vector<Target> found = [] {
        std::vector<Target> all = vector_targets();
#ifndef __wasm__  // a module with vectors does not load without them
        all.push_back({"portable", true, &portable_routines});
#endif
        return all;
    }();
    return found;
}

}  // namespace skiff::cpu
