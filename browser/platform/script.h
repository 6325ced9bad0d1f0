// What the engine asks of the JavaScript around it, which is library/wasm.js.
#pragma once

#include <span>
#include <string>

#include "base/mapped_file.h"

namespace skiff::script {

// The request that the engine was called for.
std::string take_request();
// Adds a part to its answer.
void send(std::span<const std::byte> part);

// Of the model's file.
Result<SharedBytes> read_file(uint64_t offset, uint64_t count);
// A webgpu::ScriptCall. The engine is suspended until the answer is there.
std::string call_gpu(const std::string& request, std::span<const std::byte> input, std::span<std::byte> output);
// The machine's memory, as far as the browser tells.
int64_t machine_bytes();

}  // namespace skiff::script
