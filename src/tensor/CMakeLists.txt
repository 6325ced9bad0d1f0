skiff_module(tensor USES kernels gguf COLD)
