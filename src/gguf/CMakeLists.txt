skiff_module(gguf USES formats LIBRARIES nlohmann_json::nlohmann_json)
