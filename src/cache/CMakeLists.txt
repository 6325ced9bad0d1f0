skiff_module(cache USES base)
