# Precompiled system headers and unity builds, which together save over half of a full build. A compiler cache does
# better without them.
if(CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
elseif(NOT DEFINED CMAKE_UNITY_BUILD)
    set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    add_compile_options(-Wno-subobject-linkage)  # it takes the joined files for headers
endif()

set(common_headers <algorithm> <array> <chrono> <cmath> <filesystem> <functional> <map> <memory> <mutex> <numeric>
    <optional> <set> <span> <string> <thread> <unordered_map> <variant> <vector> <fmt/format.h>)
file(CONFIGURE OUTPUT empty.cpp CONTENT "")

add_library(precompiled OBJECT ${PROJECT_BINARY_DIR}/empty.cpp)
target_link_libraries(precompiled PRIVATE fmt::fmt)
target_precompile_headers(precompiled PRIVATE ${common_headers})

if(SKIFF_TESTS)
    add_library(precompiled_for_tests OBJECT ${PROJECT_BINARY_DIR}/empty.cpp)
    target_link_libraries(precompiled_for_tests PRIVATE fmt::fmt GTest::gmock)
    target_compile_options(precompiled_for_tests PRIVATE -O0)
    target_precompile_headers(precompiled_for_tests PRIVATE ${common_headers} <gmock/gmock.h>)
endif()
