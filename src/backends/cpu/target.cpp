#include "backends/cpu/target.h"

#include "base/strings.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace skiff::cpu {

extern const Routines portable_routines, avx2_routines, avx_vnni_routines, avx512_routines;

namespace {

std::vector<Target> detect_targets() {
    std::vector<Target> found;
#ifdef __x86_64__
    // The builtin also checks that the system saves the registers, but not every compiler knows every feature.
    unsigned a = 0, b = 0, c = 0, d = 0;
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
    const bool avx_vnni = avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    found = {{"avx512", avx512, &avx512_routines},
             {"avxvnni", avx_vnni, &avx_vnni_routines},
             {"avx2", avx2, &avx2_routines}};
#endif
    found.push_back({"portable", true, &portable_routines});
    return found;
}

// On Zen 4, hints cost a quarter of the bandwidth, with huge pages or without.
bool streams_best_unhinted() {
#ifdef __x86_64__
    __builtin_cpu_init();
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
    return false;
#endif
}

}  // namespace

const int64_t stream_lookahead = streams_best_unhinted() ? 0 : 4096;

std::span<const Target> targets() {
    static const std::vector<Target> found = detect_targets();
    return found;
}

Result<Target> choose_target(std::string_view name, std::span<const Target> candidates) {
    bool known = false;
    std::string usable;
    for (const Target& target : candidates) {
        const bool named = target.name == to_lower_ascii(name);
        if (target.supported && (named || name.empty())) return target;
        if (target.supported) usable += (usable.empty() ? "" : ", ") + std::string(target.name);
        known |= named;
    }
    if (known) return fail("this processor does not support {}: choose from {}", name, usable);
    return fail("unknown instruction set '{}': choose from {}", name, usable);
}

}  // namespace skiff::cpu
