// Before version 8.1, qemu runs RISC-V's vectors but does not report them as Linux does.
#include <sys/auxv.h>

#include <cstdlib>
#include <string_view>

extern "C" unsigned long __real_getauxval(unsigned long type);

extern "C" unsigned long __wrap_getauxval(unsigned long type) {
    const char* expected = std::getenv("SKIFF_TEST_CPU");
    const bool has_vectors = type == AT_HWCAP && expected && std::string_view(expected) == "rvv";
    return __real_getauxval(type) | (has_vectors ? 1UL << ('V' - 'A') : 0);
}
