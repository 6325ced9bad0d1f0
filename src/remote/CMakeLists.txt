find_package(OpenSSL REQUIRED)
# Only gRPC's headers are needed: the library is opened at run time. 24 is the C interface of gRPC 1.46.
pkg_check_modules(GRPC QUIET grpc>=24)
if(GRPC_FOUND)
    skiff_module(remote USES device LIBRARIES OpenSSL::Crypto TEST_USES check backends COLD EXCLUDE "/absent\\.cpp$")
    string(REGEX MATCH "^[0-9]+" grpc_interface ${GRPC_VERSION})
    target_include_directories(skiff_remote SYSTEM PRIVATE ${GRPC_INCLUDE_DIRS})
    set_source_files_properties(grpc/library.cpp PROPERTIES
                                COMPILE_DEFINITIONS SKIFF_GRPC_LIBRARY="libgrpc.so.${grpc_interface}")
else()
    skiff_module(remote USES device LIBRARIES OpenSSL::Crypto TEST_USES check backends COLD EXCLUDE "/remote/grpc/")
endif()
