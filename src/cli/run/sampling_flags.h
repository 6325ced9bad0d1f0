#pragma once

#include "cli/flags.h"
#include "engine/sampler.h"

namespace skiff::cli {

void declare_sampling(Flags& flags, SamplingParams& params);

}  // namespace skiff::cli
