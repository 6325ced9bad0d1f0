skiff_module(engine USES cache gguf models runtime text TEST_USES backends)
if(SKIFF_TESTS)
    set_tests_properties(engine PROPERTIES COST 1000)  # the longest under the sanitizers, so it starts first
endif()
