# The target `libraries`: PCRE2 and utf8proc from their sources, and the system's fmt and JSON headers.
set(pcre2 ${toolchains}/sources/pcre2/src)
set(utf8proc ${toolchains}/sources/utf8proc)
set(headers ${PROJECT_BINARY_DIR}/include)

configure_file(${pcre2}/config.h.generic ${PROJECT_BINARY_DIR}/pcre2/config.h COPYONLY)
configure_file(${pcre2}/pcre2_chartables.c.dist ${PROJECT_BINARY_DIR}/pcre2/chartables.c COPYONLY)
configure_file(${pcre2}/pcre2.h.generic ${headers}/pcre2.h COPYONLY)
file(GLOB pcre2_sources ${pcre2}/pcre2_*.c)
# Programs, and parts that other files include.
list(FILTER pcre2_sources EXCLUDE REGEX "_(dftables|fuzzsupport|jit_test|jit_match|jit_misc|printint|ucptables)\\.c$")

# Their folder also has the system's C library, which this compiler must not see.
foreach(header fmt/format.h nlohmann/json.hpp)
    cmake_path(GET header PARENT_PATH name)
    find_path(${name}_folder ${header} PATHS /usr/local/include /usr/include NO_CMAKE_FIND_ROOT_PATH REQUIRED)
    file(CREATE_LINK ${${name}_folder}/${name} ${headers}/${name} SYMBOLIC)
endforeach()

add_library(libraries STATIC ${pcre2_sources} ${PROJECT_BINARY_DIR}/pcre2/chartables.c ${utf8proc}/utf8proc.c)
target_include_directories(libraries SYSTEM PUBLIC ${headers} ${utf8proc})
target_include_directories(libraries PRIVATE ${PROJECT_BINARY_DIR}/pcre2 ${pcre2})
target_compile_definitions(libraries INTERFACE FMT_HEADER_ONLY
                           PRIVATE HAVE_CONFIG_H HAVE_MEMMOVE SUPPORT_UNICODE PCRE2_CODE_UNIT_WIDTH=8)
