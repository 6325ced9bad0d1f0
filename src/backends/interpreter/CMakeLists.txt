skiff_module(interpreter USES kernels)
