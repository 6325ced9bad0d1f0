#pragma once

#include <span>
#include <string>
#include <string_view>

#include "cli/flags.h"

namespace skiff::cli {

enum class Action { run, help };

// Calls the flags' setters. `arguments` are those after the command's name.
Result<Action> parse_arguments(std::string_view command, const Flags& flags, std::span<const std::string> arguments);

std::string help_text(std::string_view command, std::string_view summary, const Flags& flags);

}  // namespace skiff::cli
