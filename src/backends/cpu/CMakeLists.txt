skiff_module(cpu USES device)
