# Sets cpu_targets to the files in targets/ for this architecture.
set(cpu_targets portable)
if(EMSCRIPTEN)  # which claims to be x86
    set(cpu_targets wasm)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64)$")
    list(APPEND cpu_targets avx2 avx_vnni avx512bw avx512 amx)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    list(APPEND cpu_targets neon dotprod i8mm sve256 sve512)
    # The length of SVE's vectors cannot be set in the source. The flag alone turns on no instruction.
    foreach(bits 256 512)
        set_property(SOURCE ${CMAKE_CURRENT_LIST_DIR}/targets/sve${bits}.cpp APPEND
                     PROPERTY COMPILE_OPTIONS -msve-vector-bits=${bits})
    endforeach()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "riscv64")
    list(APPEND cpu_targets rvv128 rvv256)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "s390x")
    list(APPEND cpu_targets vxe)
endif()
list(TRANSFORM cpu_targets REPLACE ".+" "${CMAKE_CURRENT_LIST_DIR}/targets/\\0.cpp")
set_source_files_properties(${cpu_targets} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
