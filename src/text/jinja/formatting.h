#pragma once

#include "text/jinja/value.h"

namespace skiff::jinja {

// Python's `pattern % values`.
Text format_percent(const Text& pattern, const Value& values);

// Python's `pattern.format(...)`.
Text format_braces(const Text& pattern, const Arguments& arguments);

}  // namespace skiff::jinja
