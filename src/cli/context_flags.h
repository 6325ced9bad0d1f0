// The flags that say how a model is run.
#pragma once

#include <memory>
#include <string>

#include "cli/placement_flags.h"
#include "cli/worker_flags.h"
#include "engine/context.h"
#include "gguf/model_file.h"

namespace skiff::cli {

constexpr const char* deterministic_help = "Give the same logits to the bit in any batch and from a warm cache";
constexpr const char* no_warm_up_help = "Plan each size of step at its first use, not while loading";

constexpr int64_t max_threads = 1024;

struct ContextFlags {
    ContextOptions options = {.placement = {.gpu_layers = fitted_layers}};
    WorkerFlags workers;

    void declare(Flags& flags);

    // The options, with the adapters opened and the workers' devices listed.
    Result<ContextOptions> resolve() const;
    Result<std::unique_ptr<Context>> load(const ModelFile& file) const;
};

bool is_cpu(const Device& device);

// Each reads one value of the flag that it is named for.
Result<Format> parse_cache_format(std::string_view text);
Result<bool> parse_reference_attention(std::string_view text);  // -fa, whose "off" gives true

}  // namespace skiff::cli
