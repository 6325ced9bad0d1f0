find_path(SPIRV_HEADERS spirv/unified1/spirv.hpp REQUIRED)
skiff_module(kernels USES device COLD)
target_include_directories(skiff_kernels SYSTEM PRIVATE ${SPIRV_HEADERS})
# The loops over lanes must be vectorized for tests to be quick.
set_source_files_properties(interpreter/interpret.cpp interpreter/registers.cpp
                            PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS ${hot_optimization})
