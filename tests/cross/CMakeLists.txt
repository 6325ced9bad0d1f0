# The CPU's tests for another architecture, run under qemu. `./dev test --cross` builds this folder by itself.
# One program holds the few modules that they need, and no library but headers and GoogleTest's sources.
cmake_minimum_required(VERSION 3.22)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR ${SKIFF_ARCHITECTURE})
if(CMAKE_CXX_COMPILER MATCHES clang)
    set(CMAKE_CXX_COMPILER_TARGET ${SKIFF_ARCHITECTURE}-linux-gnu)
endif()
project(skiff_cross LANGUAGES CXX)

set(SKIFF_KERNEL_LEVEL 1 CACHE STRING "How far to optimize the kernels; releases use 3")
get_filename_component(root ../.. ABSOLUTE)
set(googletest /usr/src/googletest)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options(-ffunction-sections -fdata-sections)
include_directories(${root}/src ${root}/tests)
include_directories(SYSTEM ${googletest}/googletest/include ${googletest}/googlemock/include)

add_library(googletest OBJECT ${googletest}/googletest/src/gtest-all.cc ${googletest}/googlemock/src/gmock-all.cc
            ${googletest}/googletest/src/gtest_main.cc)
target_include_directories(googletest PRIVATE ${googletest}/googletest ${googletest}/googlemock)
set_target_properties(googletest PROPERTIES UNITY_BUILD ON)
include(${root}/cmake/warnings.cmake)

add_executable(test_cross fmt.cpp ${root}/tests/cpu/kernels_test.cpp ${root}/tests/engine/instruction_sets_test.cpp)
# What is left of the engine's code for text is never called, so it is dropped, and needs none of its libraries.
target_link_libraries(test_cross PRIVATE googletest -static -Wl,--gc-sections)
foreach(module base formats gguf quantize graph device check cache runtime layers models engine backends/cpu)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${root}/src/${module}/*.cpp)
    list(FILTER sources EXCLUDE REGEX "/backends/cpu/targets/|/engine/(speculation/|engine.cpp|.*vocabulary.cpp)")
    cmake_path(GET module FILENAME name)
    add_library(${name} OBJECT ${sources})
    target_link_libraries(test_cross PRIVATE ${name})
    set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
    target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endforeach()
target_compile_options(cpu PRIVATE -ffp-contract=off)

include(${root}/src/backends/cpu/targets.cmake)
add_library(kernels OBJECT ${cpu_targets})
target_compile_options(kernels PRIVATE -ffp-contract=off -fno-math-errno -O${SKIFF_KERNEL_LEVEL})
target_link_libraries(test_cross PRIVATE kernels)

enable_testing()
function(add_emulated_test name processor instruction_set filter)
    add_test(NAME ${name} WORKING_DIRECTORY ${root}
             COMMAND qemu-${SKIFF_ARCHITECTURE} -cpu ${processor} $<TARGET_FILE:test_cross> --gtest_filter=${filter})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT SKIFF_TEST_CPU=${instruction_set})
endfunction()

# Each instruction set runs on a processor that has no more, and must be the one that is chosen there.
function(emulate name instruction_set processor)
    add_emulated_test(${name} ${processor} ${instruction_set} "Emulated.*:*/${instruction_set}")
endfunction()

if(SKIFF_ARCHITECTURE STREQUAL "aarch64")
    emulate(neon neon cortex-a53)
    emulate(dotprod dotprod cortex-a76)
    emulate(i8mm i8mm max,sve-default-vector-length=16)
    emulate(sve256 sve max,sve-default-vector-length=32)
    emulate(sve512 sve a64fx)
elseif(SKIFF_ARCHITECTURE STREQUAL "riscv64")
    target_sources(test_cross PRIVATE report_vectors.cpp)
    target_link_options(test_cross PRIVATE -Wl,--wrap=getauxval -Wl,--no-relax) # relaxing takes many minutes
    emulate(portable portable rv64,v=false)
    emulate(rvv128 rvv rv64,v=true,vext_spec=v1.0,vlen=128,rvv_ta_all_1s=true)
    emulate(rvv256 rvv rv64,v=true,vext_spec=v1.0,vlen=256,rvv_ta_all_1s=true)
elseif(SKIFF_ARCHITECTURE STREQUAL "s390x")
    target_sources(test_cross PRIVATE ${root}/tests/gguf/gguf_test.cpp ${root}/tests/gguf/folder_test.cpp
                   ${root}/tests/formats/formats_test.cpp ${root}/tests/quantize/encoder_test.cpp)
    emulate(portable portable qemu,vxeh=off,vxeh2=off)
    emulate(vxe vxe qemu)
    add_emulated_test(files qemu vxe "-Cpu/*")
endif()
