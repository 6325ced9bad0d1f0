// LoRA adapters. Each adds a product of two thin matrices to some weights. The graph gets these as products of their
// own, so the model's weights stay as they are stored.
#pragma once

#include <span>

#include "engine/options.h"
#include "gguf/model_file.h"
#include "layers/model_builder.h"

namespace skiff {

// Reads no large tensor. Everything in an adapter must have a place in the model, which was traced from `file`.
Status apply_adapters(TracedModel& traced, const ModelFile& file, std::span<const Adapter> adapters);

// What the adapters add to the model's fingerprint(). Their order plays no part.
Result<uint64_t> fingerprint(std::span<const Adapter> adapters);

}  // namespace skiff
