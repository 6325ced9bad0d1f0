find_path(CLI11_INCLUDE_DIR CLI/CLI.hpp REQUIRED)
pkg_check_modules(LIBEDIT REQUIRED IMPORTED_TARGET libedit)

skiff_module(cli USES server train quantize check hub remote ggml_rpc backends LIBRARIES PkgConfig::LIBEDIT EXCLUDE /main\\.cpp$)
target_include_directories(skiff_cli PRIVATE ${CLI11_INCLUDE_DIR})
# CLI11 runs once, for microseconds, and takes three times as long to compile when optimized.
set_source_files_properties(parser.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

add_executable(skiff main.cpp)
target_link_libraries(skiff PRIVATE skiff_cli)
target_compile_definitions(skiff PRIVATE SKIFF_VERSION="${PROJECT_VERSION}")
set_target_properties(skiff PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
