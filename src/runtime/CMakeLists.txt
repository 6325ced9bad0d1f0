skiff_module(runtime USES device)
