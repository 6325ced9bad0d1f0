# Only the headers are needed: the loader is opened at run time.
find_path(VULKAN_HEADERS vulkan/vulkan_core.h REQUIRED)
skiff_module(vulkan USES kernels TEST_USES check backends)
target_include_directories(skiff_vulkan SYSTEM PUBLIC ${VULKAN_HEADERS})
