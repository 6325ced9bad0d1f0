# The CPU's tests for a processor without VNNI: the kernels that need it are built again, with SIMDe's in its place.
# Their objects come before the library's, and so replace them.
set(vnni_targets avx_vnni avx512 amx)
list(TRANSFORM vnni_targets REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/backends/cpu/targets/\\0.cpp")
add_library(vnni_kernels OBJECT EXCLUDE_FROM_ALL ${vnni_targets})
target_link_libraries(vnni_kernels PRIVATE skiff_cpu)
target_compile_options(vnni_kernels PRIVATE -O1 -ffp-contract=off -fno-math-errno
                                            -include ${CMAKE_CURRENT_SOURCE_DIR}/simde_dot.h)

add_executable(test_vnni EXCLUDE_FROM_ALL ../cpu/kernels_test.cpp ../engine/instruction_sets_test.cpp)
target_include_directories(test_vnni PRIVATE ..)
target_compile_definitions(test_vnni PRIVATE SKIFF_EMULATED_VNNI)
target_compile_options(test_vnni PRIVATE -O0)
target_link_libraries(test_vnni PRIVATE vnni_kernels skiff_engine skiff_check skiff_backends GTest::gmock
                                        GTest::gtest_main)
set_target_properties(vnni_kernels test_vnni PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF
                                                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
