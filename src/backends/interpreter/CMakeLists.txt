skiff_module(interpreter USES kernels TEST_USES check)
