# Only the headers are needed: the library is opened at run time. Without them the back end says how to get it.
skiff_find_toolchain(webgpu toolchain)
if(toolchain)
    skiff_module(webgpu USES kernels TEST_USES check backends hub EXCLUDE "/absent\\.cpp$")
    target_include_directories(skiff_webgpu SYSTEM PUBLIC ${toolchain}/include)
    target_compile_definitions(skiff_webgpu PUBLIC SKIFF_WGPU_FOLDER="${toolchain}/lib")
else()
    skiff_module(webgpu USES kernels TEST_USES check backends hub EXCLUDE "/webgpu/native/[a-z_]+\\.cpp$")
endif()
