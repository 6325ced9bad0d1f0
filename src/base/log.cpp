#include "base/log.h"

#include <atomic>
#include <cstdio>

namespace skiff {
namespace {

std::atomic<LogLevel> threshold = LogLevel::notice;

}  // namespace

void set_log_level(LogLevel level) { threshold = level; }

bool log_enabled(LogLevel level) { return level >= threshold; }

void write_log(LogLevel level, std::string_view message) {
    const char* prefix = level == LogLevel::warning ? "warning: " : "";
    std::fprintf(stderr, "%s%.*s\n", prefix, static_cast<int>(message.size()), message.data());
}

}  // namespace skiff
