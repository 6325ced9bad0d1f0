#include "cli/context_flags.h"

#include <algorithm>

#include "base/log.h"
#include "base/strings.h"
#include "device/registry.h"

namespace skiff::cli {
namespace {

Result<int64_t> parse_threads(std::string_view text) {
    SKIFF_ASSIGN(const int64_t threads, parse_integer(text, -1, max_threads));
    return std::max<int64_t>(threads, 0);
}

Flag::Setter adding_adapters(std::vector<Adapter>& adapters, bool scaled) {
    return [&adapters, scaled](const std::string& text) -> Status {
        for (const std::string_view entry : split(text, ',')) {
            const size_t colon = scaled ? entry.rfind(':') : entry.size();
            if (colon == std::string_view::npos || colon == 0)
                return fail("'{}' is not like adapter.gguf{}", entry, scaled ? ":0.5" : "");
            Adapter adapter = {std::string(entry.substr(0, colon))};
            if (scaled) {
                SKIFF_ASSIGN(adapter.scale, parse_number(entry.substr(colon + 1)));
            }
            adapters.push_back(std::move(adapter));
        }
        return {};
    };
}

}  // namespace

void ContextFlags::declare(Flags& flags) {
    flags.group("Adapters");
    flags.value("--lora", "FILE,...", "LoRA adapters in GGUF; may be repeated",
                adding_adapters(options.adapters, false));
    flags.value("--lora-scaled", "FILE:SCALE,...", "The same, each with a factor",
                adding_adapters(options.adapters, true));
    flags.group("Device and cache");
    declare_placement(flags, options.device, options.placement);
    flags.value("-t, --threads", "N", "CPU threads (default: by the cores at hand)",
                [this](const std::string& text) -> Status {
                    SKIFF_ASSIGN(options.threads, parse_threads(text));
                    return {};
                });
    flags.integer("-c, --ctx-size", "The most tokens in a sequence; 0 for the model's own limit",
                  options.context_tokens, 0);
    flags.integer("-b, --batch-size", "The most tokens in a batch", options.batch_tokens, 1);
    flags.integer("-ub, --ubatch-size", "The most tokens in one step of a batch; 0 lets the device choose",
                  options.micro_batch_tokens, 0);
    flags.value("-ctk, --cache-type-k", "TYPE",
                fmt::format("How keys are stored: {} (default: f16)", cache_format_names),
                parsing_into(options.key_format, parse_cache_format));
    flags.value("-ctv, --cache-type-v", "TYPE", "How values are stored, likewise",
                parsing_into(options.value_format, parse_cache_format));
    flags.integer("--ctx-checkpoints, --swa-checkpoints",
                  "States kept for reuse in models with windows or recurrent layers; -1 for eight, if they fit",
                  options.snapshots, -1);
    flags.value("-fa, --flash-attn", "on|off|auto", "off selects the plain attention kernel (default: on)",
                parsing_into(options.reference_attention, parse_reference_attention));
    flags.allow_bare("on");
    flags.toggle("--deterministic", deterministic_help, options.deterministic);
    workers.declare(flags);
}

Result<ContextOptions> ContextFlags::resolve() const {
    ContextOptions resolved = options;
    for (Adapter& adapter : resolved.adapters) {
        SKIFF_ASSIGN(ModelFile opened, ModelFile::open_gguf(adapter.path));
        adapter.file = std::make_shared<ModelFile>(std::move(opened));
    }
    SKIFF_TRY(workers.connect());
    if (resolved.device.empty()) resolved.device = workers.default_list();
    return resolved;
}

Result<std::unique_ptr<Context>> ContextFlags::load(const ModelFile& file) const {
    SKIFF_ASSIGN(const ContextOptions resolved, resolve());
    SKIFF_ASSIGN(std::unique_ptr<Context> context, Context::load(file, resolved));
    if (options.placement.gpu_layers > 0 && resolved.device.empty() && is_cpu(context->device())) {
        log_message(LogLevel::warning, "-ngl has no effect, since no GPU is usable: see 'skiff devices'");
    }
    return context;
}

bool is_cpu(const Device& device) { return device.backend() == cpu_backend_name; }

Result<Format> parse_cache_format(std::string_view text) {
    std::vector<Format> formats;
    std::vector<std::string_view> names;
    for (const FormatInfo& entry : all_formats()) {
        if (!is_cache_format(entry.format)) continue;
        formats.push_back(entry.format);
        names.push_back(entry.name);
    }
    SKIFF_ASSIGN(const size_t index, parse_choice(text, names));
    return formats[index];
}

Result<bool> parse_reference_attention(std::string_view text) {
    SKIFF_ASSIGN(const std::optional<bool> flash, parse_switch(text));
    return !flash.value_or(true);
}

}  // namespace skiff::cli
