skiff_module(hip USES cuda)

# It stands in for NVIDIA's and AMD's libraries in tests/cli/test_mock_gpus.py.
if(SKIFF_TESTS)
    add_library(mock_gpu MODULE ${PROJECT_SOURCE_DIR}/tests/mock_gpu/driver.cpp
                                ${PROJECT_SOURCE_DIR}/tests/mock_gpu/compiler.cpp)
    # Its functions have the C libraries' types, which differ in name from ours.
    target_compile_options(mock_gpu PRIVATE -O0 $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
    set_target_properties(mock_gpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests
                                              CXX_VISIBILITY_PRESET default)
endif()
