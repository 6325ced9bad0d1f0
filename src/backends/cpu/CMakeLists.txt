skiff_module(cpu USES device TEST_USES check OWN_FLAGS EXCLUDE /cpu/targets/)
# Kernels fuse multiplications and additions only where they say so, which keeps results independent of tile shapes.
target_compile_options(skiff_cpu PRIVATE -ffp-contract=off -fno-math-errno ${hot_optimization})
include(targets.cmake)
target_sources(skiff_cpu PRIVATE ${cpu_targets})

# Under the sanitizers, optimizing takes a minute for each. On x86 `./dev test` then runs whole models on avx2.
if(SKIFF_SANITIZE AND cpu_targets MATCHES avx2 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(FILTER cpu_targets EXCLUDE REGEX /avx2\\.cpp$)
    set_source_files_properties(${cpu_targets} PROPERTIES COMPILE_OPTIONS -O0)
endif()
