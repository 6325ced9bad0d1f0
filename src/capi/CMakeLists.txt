# The one shared library. It holds the modules that it uses, and exports only skiff.h.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(skiff_shared SHARED ${sources})
configure_file(${PROJECT_SOURCE_DIR}/cmake/version.h.in ${PROJECT_BINARY_DIR}/include/skiff/version.h @ONLY)
target_include_directories(skiff_shared PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                               $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)
target_link_libraries(skiff_shared PRIVATE skiff_engine skiff_tensor skiff_hub skiff_backends)
target_precompile_headers(skiff_shared REUSE_FROM precompiled)
if(NOT SKIFF_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_compile_options(skiff_shared PRIVATE -O1)  # as for a COLD module
endif()

# It stays loaded after dlclose(), as the drivers that it opens do. Clang's sanitizers lie in the program.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(skiff_shared PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
if(NOT SKIFF_SANITIZE)
    target_link_options(skiff_shared PRIVATE LINKER:-z,defs)
endif()
set_target_properties(skiff_shared PROPERTIES OUTPUT_NAME skiff EXPORT_NAME skiff DEFINE_SYMBOL "" LINK_DEPENDS ${exports}
                                              LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# The soname's number rises only if programs must be built again. A wheel can hold no links.
if(NOT SKBUILD)
    set_target_properties(skiff_shared PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endif()

# It sees the library as any program does. tests/cli/test_library.py writes its models, and runs it.
if(SKIFF_TESTS)
    file(GLOB tests CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/capi/*.cpp)
    add_executable(test_capi ${tests})
    target_link_libraries(test_capi PRIVATE skiff_shared fmt::fmt GTest::gmock GTest::gtest_main)
    target_compile_options(test_capi PRIVATE -O0)
    target_precompile_headers(test_capi REUSE_FROM precompiled_for_tests)
    set_target_properties(test_capi PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()
