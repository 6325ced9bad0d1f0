#pragma once

#include "text/jinja/scope.h"
#include "text/jinja/syntax.h"

namespace skiff::jinja {

Text render_body(const Body& body, Scope& scope);

}  // namespace skiff::jinja
