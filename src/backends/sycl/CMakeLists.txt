skiff_module(sycl USES kernels TEST_USES check interpreter EXCLUDE /sycl/plugin/)

# The plug-in is built where there is DPC++: that of `./dev install sycl`, or any that SKIFF_DPCPP names.
set(SKIFF_DPCPP "" CACHE FILEPATH "The DPC++ compiler (icpx) for the SYCL plug-in")
skiff_find_toolchain(sycl toolchain)
set(compiler ${SKIFF_DPCPP})
if(toolchain AND NOT compiler)
    set(compiler ${toolchain}/bin/icpx)
endif()
# The sanitizers' builds test Skiff's code, not Intel's runtime.
if(compiler AND NOT SKIFF_SANITIZE)
    cmake_path(GET compiler PARENT_PATH folder)
    cmake_path(SET libraries NORMALIZE ${folder}/../lib)
    set(plugin ${PROJECT_BINARY_DIR}/libskiff_sycl.so)
    # It has no device code of its own, so the host's pass is enough.
    add_custom_command(
        OUTPUT ${plugin}
        COMMAND ${compiler} --no-default-config -std=c++20 -O1 -Wall -Wno-deprecated-declarations -shared -fPIC -I${PROJECT_SOURCE_DIR}/src
                -isystem ${folder}/../include ${CMAKE_CURRENT_SOURCE_DIR}/plugin/plugin.cpp -o ${plugin}
                -DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING -L${libraries} -lsycl -lOpenCL
                -Wl,--disable-new-dtags,-rpath,${libraries}
        DEPENDS plugin/plugin.cpp plugin/interface.h
        VERBATIM)
    add_custom_target(sycl_plugin DEPENDS ${plugin})
    add_dependencies(skiff_sycl sycl_plugin)
endif()
