skiff_module(models USES layers COLD)
