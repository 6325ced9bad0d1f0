# The library is opened at run time, and no header of it is needed.
skiff_module(openvino USES cpu TEST_USES check backends COLD)
set_source_files_properties(weights.cpp PROPERTIES COMPILE_OPTIONS ${hot_optimization} SKIP_PRECOMPILE_HEADERS ON)
skiff_find_toolchain(openvino toolchain)
if(toolchain AND NOT SKIFF_SANITIZE)  # it loads its own libraries in a way that ASan refuses
    target_compile_definitions(skiff_openvino PRIVATE SKIFF_OPENVINO_FOLDER="${toolchain}/openvino/libs")
endif()
