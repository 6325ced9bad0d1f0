#pragma once

#include <optional>
#include <string>

#include "base/result.h"
#include "base/strings.h"

namespace skiff {

// The folder of that name under SKIFF_CACHE, or else XDG_CACHE_HOME/skiff or ~/.cache/skiff. It may not exist yet.
inline std::optional<std::string> cache_folder(std::string_view name) {
    if (const auto own = environment("SKIFF_CACHE")) return fmt::format("{}/{}", *own, name);
    if (const auto caches = environment("XDG_CACHE_HOME")) return fmt::format("{}/skiff/{}", *caches, name);
    if (const auto home = environment("HOME")) return fmt::format("{}/.cache/skiff/{}", *home, name);
    return std::nullopt;
}

}  // namespace skiff
