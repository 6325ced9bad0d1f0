find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED)
skiff_module(hub USES base LIBRARIES CURL::libcurl OpenSSL::Crypto nlohmann_json::nlohmann_json COLD)
