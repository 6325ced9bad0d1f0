# The engine as WebAssembly, its JavaScript library and the chat page, all in site/ of the build folder.
# `./dev build --browser` builds this folder by itself.
cmake_minimum_required(VERSION 3.22)
get_filename_component(root .. ABSOLUTE)
set(toolchains ${root}/.toolchains)
file(GLOB CMAKE_TOOLCHAIN_FILE ${toolchains}/emscripten/lib/emscripten-*/cmake/Modules/Platform/Emscripten.cmake)
if(NOT CMAKE_TOOLCHAIN_FILE OR NOT EXISTS ${toolchains}/sources/installed.txt)
    message(FATAL_ERROR "The toolchain is missing: run ./dev install browser")
endif()
project(skiff_browser LANGUAGES C CXX)

set(site ${PROJECT_BINARY_DIR}/site)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Memory is 32-bit, which every browser has. On WebGPU the weights do not stay in it.
set(machine -msimd128 -fwasm-exceptions)
add_compile_options(${machine} -Os)
add_link_options(${machine})

include(libraries.cmake)
include(${root}/cmake/warnings.cmake)
include_directories(${root}/src ${root})
link_libraries(libraries)

add_executable(engine engine/entry.cpp engine/session.cpp platform/adapters.cpp platform/cpu_memory.cpp
               platform/host.cpp platform/script.cpp ${root}/src/server/json.cpp)
set_target_properties(engine PROPERTIES UNITY_BUILD ON RUNTIME_OUTPUT_DIRECTORY ${site})

# platform/ stands in for the first of these. The others serve other back ends.
set(left_out "/base/(host|numa)\\.cpp$" "/cpu/memory\\.cpp$" "/webgpu/(native/|absent)" "/cpu/targets/"
    "/kernels/(interpreter/|spirv/|print_)")
list(JOIN left_out "|" left_out)
foreach(module base formats gguf graph device kernels cache runtime layers models text engine backends/cpu
        backends/webgpu)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${root}/src/${module}/*.cpp)
    list(FILTER sources EXCLUDE REGEX ${left_out})
    cmake_path(GET module FILENAME name)
    add_library(skiff_${name} OBJECT ${sources})
    set_target_properties(skiff_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)
    target_link_libraries(engine PRIVATE skiff_${name})
endforeach()
include(${root}/src/backends/cpu/targets.cmake)
target_sources(skiff_cpu PRIVATE ${cpu_targets})
foreach(hot skiff_formats skiff_cpu)
    target_compile_options(${hot} PRIVATE -O2 -fno-math-errno)
endforeach()

target_link_options(engine PRIVATE -O2 --no-entry --js-library=${PROJECT_SOURCE_DIR}/platform/imports.js
    -sEXPORT_ES6 -sENVIRONMENT=worker -sEXPORTED_FUNCTIONS=_answer_request -sEXPORTED_RUNTIME_METHODS=HEAPU8
    -sALLOW_MEMORY_GROWTH -sMAXIMUM_MEMORY=4GB -sSTACK_SIZE=8MB -sDYNAMIC_EXECUTION=0
    -Wno-version-check)  # Binaryen 121 is conda-forge's newest
set_target_properties(engine PROPERTIES LINK_DEPENDS ${PROJECT_SOURCE_DIR}/platform/imports.js
    CXX_LINKER_LAUNCHER "${CMAKE_COMMAND};-E;env;EM_BINARYEN_ROOT=${toolchains}/binaryen")

include(site.cmake)
