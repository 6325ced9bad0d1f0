#pragma once

#include <cstdint>  // defines __GLIBC__

// Compiles a function of plain loops, with all that it calls, for each width of vectors that the processor may have.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__) && \
    !defined(__SANITIZE_THREAD__)
#define SKIFF_WIDE_LOOPS [[gnu::target_clones("avx512f", "avx2", "default"), gnu::flatten]]
#else
#define SKIFF_WIDE_LOOPS
#endif
