#pragma once

#include <nlohmann/json_fwd.hpp>

#include "text/jinja/value.h"

namespace skiff::jinja {

// Nothing in the result is trusted.
Value from_json(const nlohmann::ordered_json& json);

}  // namespace skiff::jinja
