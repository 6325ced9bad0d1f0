skiff_module(layers USES graph COLD)
