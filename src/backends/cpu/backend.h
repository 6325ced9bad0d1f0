#pragma once

#include "device/registry.h"

namespace skiff {

Backend cpu_backend();

}  // namespace skiff
