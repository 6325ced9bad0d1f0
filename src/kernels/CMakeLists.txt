skiff_module(kernels USES device)
# The loops over lanes must be vectorized for tests to be quick.
if(NOT SKIFF_SANITIZE)
    set_source_files_properties(interpreter/registers.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()
