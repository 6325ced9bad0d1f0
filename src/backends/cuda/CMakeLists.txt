skiff_module(cuda USES kernels)
if(SKIFF_TESTS)
    set_tests_properties(cuda PROPERTIES COST 999)  # NVRTC takes minutes, so it starts early
endif()

# The kernels are compiled at run time, so their text goes into the library.
file(GLOB kernel_files CONFIGURE_DEPENDS kernels/*.cu kernels/*.cuh)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/kernel_files.cpp)
add_custom_command(
    OUTPUT ${embedded}
    COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/kernels -DOUTPUT=${embedded}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/embed_kernels.cmake
    DEPENDS ${kernel_files} embed_kernels.cmake
    VERBATIM)
target_sources(skiff_cuda PRIVATE ${embedded})
set_source_files_properties(${embedded} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
