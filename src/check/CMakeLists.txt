skiff_module(check USES device quantize TEST_USES backends)
set_source_files_properties(evaluate.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS ${hot_optimization})
