// The first include of each file in targets/.
//
// Those files are compiled with the baseline's flags, and turn on their instructions with SKIFF_BEGIN_TARGET. Every
// shared header that kernels use is included here, before that. Otherwise its inline functions could be emitted with
// wider instructions, and the linker could give that copy to the whole program. What follows SKIFF_BEGIN_TARGET has
// internal linkage. That holds for the formats' accessors too, as long as they are given a reader that has it.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "backends/cpu/packing.h"
#include "backends/cpu/target.h"
#include "formats/blocks/host_block.h"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__AARCH64EL__)
#include <arm_neon.h>
#include <arm_sve.h>
#endif

#define SKIFF_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define SKIFF_BEGIN_TARGET(features) \
    SKIFF_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SKIFF_END_TARGET SKIFF_PRAGMA(clang attribute pop)
#else
#define SKIFF_BEGIN_TARGET(features) SKIFF_PRAGMA(GCC push_options) SKIFF_PRAGMA(GCC target(features))
#define SKIFF_END_TARGET SKIFF_PRAGMA(GCC pop_options)
#endif

// Sanitizers check each copy of an unrolled loop, which takes minutes to compile and finds nothing more.
#ifdef __SANITIZE_ADDRESS__
#define SKIFF_UNROLL
#else
#define SKIFF_UNROLL SKIFF_PRAGMA(GCC unroll 16)
#endif
#define SKIFF_KEEP_ROLLED SKIFF_PRAGMA(GCC unroll 1)
#define SKIFF_INLINE [[gnu::always_inline]] inline
