skiff_module(formats USES base)
