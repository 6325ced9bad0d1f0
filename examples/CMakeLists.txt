# A project of its own, which needs an installed Skiff.
cmake_minimum_required(VERSION 3.22)
project(skiff_examples LANGUAGES C CXX)

find_package(skiff 0.1 REQUIRED)

add_executable(chat chat.c)
target_link_libraries(chat PRIVATE skiff::skiff)

# `classify` also needs stb_image.h. On Debian: apt install nlohmann-json3-dev libstb-dev
find_package(nlohmann_json REQUIRED)
foreach(name complete classify transcribe train)
    add_executable(${name} ${name}.cpp)
    target_compile_features(${name} PRIVATE cxx_std_17)
    target_link_libraries(${name} PRIVATE skiff::skiff nlohmann_json::nlohmann_json)
endforeach()
