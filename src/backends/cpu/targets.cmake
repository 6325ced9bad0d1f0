# The length of SVE's vectors cannot be set in the source. The flag alone turns on no instruction.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    foreach(bits 256 512)
        set_property(SOURCE ${CMAKE_CURRENT_LIST_DIR}/targets/sve${bits}.cpp APPEND
                     PROPERTY COMPILE_OPTIONS -msve-vector-bits=${bits})
    endforeach()
endif()
