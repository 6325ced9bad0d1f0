skiff_module(train USES engine tensor COLD)
