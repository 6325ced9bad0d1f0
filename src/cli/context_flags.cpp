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
    flags.value("-dev, --device", "NAME", "One of those in 'skiff devices' (default: the fastest)",
                parsing_into(options.device, parse_device));
    flags.value("-ngl, --gpu-layers, --n-gpu-layers", "N",
                "0 for the CPU; all, or at least the model's layers, for the GPU",
                parsing_into(gpu_layers, parse_gpu_layers));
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
}

Result<ContextOptions> ContextFlags::resolve(const ModelFile& file) const {
    ContextOptions resolved = options;
    for (Adapter& adapter : resolved.adapters) {
        SKIFF_ASSIGN(ModelFile opened, ModelFile::open_gguf(adapter.path));
        adapter.file = std::make_shared<ModelFile>(std::move(opened));
    }
    if (gpu_layers == 0) resolved.device = cpu_name;
    if (gpu_layers <= 0) return resolved;

    // Opening a device only to ask what it is takes time, so it is left to the case that depends on the answer.
    SKIFF_ASSIGN(const std::string family, file.metadata().get_string("general.architecture", ""));
    SKIFF_ASSIGN(const int64_t layers, file.metadata().get_int(family + ".block_count", 0));
    if (gpu_layers >= layers) return resolved;
    SKIFF_ASSIGN(const std::unique_ptr<Device> device, open_device(options.device));
    if (is_cpu(*device)) return resolved;
    return fail(
        "-ngl {} would split the model's {} layers between the GPU and the CPU, which is not supported yet: "
        "use -ngl 0 or -ngl all",
        gpu_layers, layers);
}

Result<std::unique_ptr<Context>> ContextFlags::load(const ModelFile& file) const {
    SKIFF_ASSIGN(const ContextOptions resolved, resolve(file));
    SKIFF_ASSIGN(std::unique_ptr<Context> context, Context::load(file, resolved));
    if (gpu_layers > 0 && options.device.empty() && is_cpu(context->device())) {
        log_message(LogLevel::warning, "-ngl has no effect, since no GPU is usable: see 'skiff devices'");
    }
    return context;
}

bool is_cpu(const Device& device) { return device.backend() == cpu_name; }

Result<std::string> parse_device(std::string_view text) {
    if (text.find_first_of(",/") != std::string_view::npos) return fail("a model cannot use several devices yet");
    const std::string name = to_lower_ascii(text);
    if (name == "none") return cpu_name;
    return name == "auto" ? "" : name;
}

Result<int64_t> parse_gpu_layers(std::string_view text) {
    if (parse_choice(text, {"all", "auto"})) return all_layers;
    return parse_integer(text, all_layers);
}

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
