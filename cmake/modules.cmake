# skiff_module(NAME [USES modules...] [LIBRARIES targets...] [TEST_USES modules...] [EXCLUDE regex]
#              [OWN_FLAGS] [COLD])
#
# Makes the library skiff_NAME from the sources in the calling folder, and the test program test_NAME from
# tests/NAME/. USES lists the modules that the folder may include; tests/test_layering.py holds it to them.
# OWN_FLAGS is for a library that is compiled in a way that rules out the precompiled headers.
# COLD is for one that does little work for each token, where more optimization would only lengthen the build.
function(skiff_module name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "OWN_FLAGS;COLD" "EXCLUDE" "USES;LIBRARIES;TEST_USES")
    list(TRANSFORM arg_USES PREPEND skiff_)
    list(TRANSFORM arg_TEST_USES PREPEND skiff_)

    file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
    if(arg_EXCLUDE)
        list(FILTER sources EXCLUDE REGEX ${arg_EXCLUDE})
    endif()
    add_library(skiff_${name} STATIC ${sources})
    target_include_directories(skiff_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
    target_link_libraries(skiff_${name} PUBLIC ${arg_USES} ${arg_LIBRARIES})
    # Clang takes a precompiled header only at the level that it was made with.
    if(arg_COLD AND NOT SKIFF_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
        target_compile_options(skiff_${name} PRIVATE -O1)
    endif()
    if(NOT arg_OWN_FLAGS)
        target_precompile_headers(skiff_${name} REUSE_FROM precompiled)
    endif()

    file(GLOB tests CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/${name}/*.cpp)
    if(SKIFF_TESTS AND tests)
        add_executable(test_${name} ${tests})
        target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
        target_link_libraries(test_${name} PRIVATE skiff_${name} ${arg_TEST_USES} GTest::gmock GTest::gtest_main)
        # Test bodies gain nothing from optimization, and compile three times as fast without it.
        target_compile_options(test_${name} PRIVATE -O0)
        target_precompile_headers(test_${name} REUSE_FROM precompiled_for_tests)
        set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
        add_test(NAME ${name} COMMAND test_${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    endif()
endfunction()

# skiff_find_toolchain(NAME VARIABLE)
#
# Sets VARIABLE to the folder that `./dev install NAME` has filled, or to nothing. A build notices when that changes.
function(skiff_find_toolchain name variable)
    file(GLOB list CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/.toolchains/${name}/installed.txt)
    cmake_path(GET list PARENT_PATH folder)
    set(${variable} "${folder}" PARENT_SCOPE)
endfunction()
