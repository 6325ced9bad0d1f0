find_path(SPIRV_HEADERS spirv/unified1/spirv.hpp REQUIRED)
skiff_module(kernels USES device SEPARATE_FILES)
target_include_directories(skiff_kernels SYSTEM PRIVATE ${SPIRV_HEADERS})
# The loops over lanes must be vectorized for tests to be quick.
set_source_files_properties(interpreter/registers.cpp PROPERTIES COMPILE_OPTIONS ${hot_optimization})
