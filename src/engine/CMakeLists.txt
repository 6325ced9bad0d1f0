skiff_module(engine USES device gguf text)
