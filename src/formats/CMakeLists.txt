skiff_module(formats USES base TEST_USES gguf)
