// The files of the chat page, which the build takes from src/server/page/.
#pragma once

#include <span>
#include <string_view>

namespace skiff::server {

struct PageFile {
    std::string_view name;
    std::string_view text;
};

std::span<const PageFile> page_files();

}  // namespace skiff::server
