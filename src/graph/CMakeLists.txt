skiff_module(graph USES formats)
