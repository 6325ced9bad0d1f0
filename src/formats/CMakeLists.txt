skiff_module(formats USES base TEST_USES gguf)
# Without fused multiply-adds, every processor gives the same codes.
set_source_files_properties(cache_rounding.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS
    "-ffp-contract=off;-fno-math-errno;-fno-trapping-math;${hot_optimization}")
