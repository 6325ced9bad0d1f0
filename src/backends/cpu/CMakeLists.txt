skiff_module(cpu USES device TEST_USES check OWN_FLAGS EXCLUDE /cpu/targets/)
# Kernels fuse multiplications and additions only where they say so, which keeps results independent of tile shapes.
target_compile_options(skiff_cpu PRIVATE -ffp-contract=off -fno-math-errno ${hot_optimization})
include(targets.cmake)
target_sources(skiff_cpu PRIVATE ${cpu_targets})
