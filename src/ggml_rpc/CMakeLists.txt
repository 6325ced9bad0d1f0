skiff_module(ggml_rpc USES remote COLD)
