# Only the headers are needed: the loader is opened at run time.
find_path(OPENCL_HEADERS CL/cl.h REQUIRED)
skiff_module(opencl USES kernels TEST_USES check backends)
target_include_directories(skiff_opencl SYSTEM PUBLIC ${OPENCL_HEADERS})
