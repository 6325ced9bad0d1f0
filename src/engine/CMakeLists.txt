skiff_module(engine USES cache gguf models runtime text TEST_USES backends)
