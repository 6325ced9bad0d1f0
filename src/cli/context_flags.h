// The flags that say how a model is run.
#pragma once

#include <memory>
#include <string>

#include "cli/flags.h"
#include "engine/context.h"
#include "gguf/model_file.h"

namespace skiff::cli {

constexpr const char* deterministic_help = "Give the same logits to the bit in any batch and from a warm cache";

constexpr const char* cpu_name = "cpu";
constexpr int64_t all_layers = -1;
constexpr int64_t max_threads = 1024;

struct ContextFlags {
    ContextOptions options;
    int64_t gpu_layers = all_layers;

    void declare(Flags& flags);

    // The options, with -ngl turned into a choice of device.
    Result<ContextOptions> resolve(const ModelFile& file) const;
    Result<std::unique_ptr<Context>> load(const ModelFile& file) const;
};

bool is_cpu(const Device& device);

template <class T>
Flag::Setter parsing_into(T& target, Result<T> (*parse)(std::string_view)) {
    return [&target, parse](const std::string& text) -> Status {
        SKIFF_ASSIGN(target, parse(text));
        return {};
    };
}

// Each reads one value of the flag that it is named for.
Result<std::string> parse_device(std::string_view text);
Result<int64_t> parse_gpu_layers(std::string_view text);
Result<Format> parse_cache_format(std::string_view text);
Result<bool> parse_reference_attention(std::string_view text);  // -fa, whose "off" gives true

}  // namespace skiff::cli
