// Diagnostics on standard error. Standard output carries results alone.
#pragma once

#include <fmt/core.h>

#include <string_view>

namespace skiff {

enum class LogLevel { debug, info, notice, warning };

// Messages below `level` are dropped. The default is `notice`.
void set_log_level(LogLevel level);
bool log_enabled(LogLevel level);
void write_log(LogLevel level, std::string_view message);

template <class... Args>
void log_message(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
    if (log_enabled(level)) write_log(level, fmt::vformat(format, fmt::make_format_args(args...)));
}

}  // namespace skiff
