skiff_module(graph USES formats TEST_USES check COLD)
