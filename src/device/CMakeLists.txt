skiff_module(device USES graph)
