add_executable(bench_kernels kernels/cases.cpp kernels/convolutions.cpp kernels/main.cpp kernels/products.cpp)
target_link_libraries(bench_kernels PRIVATE skiff_check skiff_backends)
target_precompile_headers(bench_kernels REUSE_FROM precompiled)
set_target_properties(bench_kernels PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_executable(bench_grammar grammar/main.cpp)
target_link_libraries(bench_grammar PRIVATE skiff_engine)
target_precompile_headers(bench_grammar REUSE_FROM precompiled)
set_target_properties(bench_grammar PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
