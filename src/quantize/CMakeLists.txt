skiff_module(quantize USES gguf OWN_FLAGS)
# Without fused multiply-adds, every instruction set gives the same file.
set_source_files_properties(grid_rounder.cpp level_rounder.cpp recipes.cpp search.cpp encoder.cpp
    PROPERTIES COMPILE_OPTIONS
    "-ffp-contract=off;-fno-math-errno;-fno-trapping-math;${hot_optimization}")
