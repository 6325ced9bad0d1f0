add_executable(bench_kernels kernels/cases.cpp kernels/main.cpp kernels/products.cpp)
target_link_libraries(bench_kernels PRIVATE skiff_check skiff_backends)
target_precompile_headers(bench_kernels REUSE_FROM precompiled)
set_target_properties(bench_kernels PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
