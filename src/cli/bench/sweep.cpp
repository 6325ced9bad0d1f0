#include "cli/bench/sweep.h"

#include <unistd.h>

#include <algorithm>

#include "base/strings.h"

namespace skiff::cli {
namespace {

constexpr size_t max_combinations = 10'000;
constexpr int64_t max_sequences = 1024;

Error too_many() { return fail("the sweep has more than {} combinations", max_combinations); }

template <class T>
Flag::Setter list_of(std::vector<T>& values, Result<T> (*parse)(std::string_view)) {
    return [&values, parse](const std::string& text) -> Status {
        for (const std::string_view item : split(text, ',')) {
            SKIFF_ASSIGN(T value, parse(item));
            values.push_back(std::move(value));
        }
        return {};
    };
}

Flag::Setter ranges_of(std::vector<int64_t>& values, int64_t least, int64_t most = max_count) {
    return [&values, least, most](const std::string& text) -> Status {
        for (const std::string_view item : split(text, ',')) {
            SKIFF_ASSIGN(const std::vector<int64_t> range, parse_range(item, least, most));
            values.insert(values.end(), range.begin(), range.end());
            if (values.size() > max_combinations) return too_many();
        }
        return {};
    };
}

Result<std::string> parse_name(std::string_view text) {
    if (text.empty()) return fail("the value is empty");
    return std::string(text);
}

template <class T>
std::vector<T> or_default(const std::vector<T>& values, T fallback) {
    return values.empty() ? std::vector<T>{fallback} : values;
}

// Makes of each item one for each value, which vary fastest. Without values the items keep their defaults.
template <class Item, class T, class Assign>
Status multiply(std::vector<Item>& items, const std::vector<T>& values, Assign assign) {
    if (values.empty()) return {};
    if (items.size() * values.size() > max_combinations) return too_many();
    std::vector<Item> product;
    for (const Item& item : items) {
        for (const auto& value : values) assign(product.emplace_back(item), value);
    }
    items = std::move(product);
    return {};
}

}  // namespace

std::string Case::name() const {
    std::string text = prompt > 0 ? fmt::format("pp{}", prompt) : "";
    if (generated > 0) text += fmt::format("{}tg{}", text.empty() ? "" : "+", generated);
    if (step > 1) text += fmt::format(" by {}", step);
    if (depth > 0) text += fmt::format(" @ d{}", depth);
    return text;
}

Result<std::vector<int64_t>> parse_range(std::string_view text, int64_t least, int64_t most) {
    const size_t dash = text.find('-', 1);
    SKIFF_ASSIGN(const int64_t first, parse_integer(text.substr(0, dash), least, most));
    if (dash == std::string_view::npos) return std::vector{first};

    const std::string_view rest = text.substr(dash + 1);
    const size_t sign = rest.find_first_of("+*");
    const bool has_step = sign != std::string_view::npos;
    SKIFF_ASSIGN(const int64_t last, parse_integer(rest.substr(0, sign), first, most));
    SKIFF_ASSIGN(const int64_t step, parse_integer(has_step ? rest.substr(sign + 1) : "1", 1));
    const bool multiplies = has_step && rest[sign] == '*';
    if (multiplies && (first < 1 || step < 2)) return fail("the range '{}' never advances", text);

    std::vector<int64_t> values;
    for (int64_t value = first; value <= last; value = multiplies ? value * step : value + step) {
        if (values.size() == max_combinations) return too_many();
        values.push_back(value);
    }
    return values;
}

void Sweep::declare(Flags& flags) {
    flags.group("Model");
    flags.value("-m, --model", "PATH,...", "GGUF files or Hugging Face folders", [this](const std::string& text) {
        if (access(text.c_str(), F_OK) != 0) return list_of(paths_, parse_name)(text);
        paths_.push_back(text);  // its name may hold a comma
        return Status();
    });
    flags.value("-hf, -hfr, --hf-repo", "REPO,...", "Download the models from Hugging Face",
                list_of(repositories_, parse_name));
    downloads_.declare_download_options(flags);

    flags.group("Cases");
    flags.value("-p, --n-prompt", "N,...", "Time a prompt of N tokens; 0 for none (default: 512)",
                ranges_of(prompts_, 0));
    flags.value("-n, --n-gen", "N,...", "Time generating N tokens; 0 for none (default: 128)",
                ranges_of(generations_, 0));
    flags.value("-pg, --prompt-gen", "P,N", "Time a prompt and the generation after it",
                [this](const std::string& text) -> Status {
                    const std::vector<std::string_view> parts = split(text, ',');
                    if (parts.size() != 2) return fail("'{}' is not two numbers, such as 512,128", text);
                    Case& pair = pairs_.emplace_back();
                    SKIFF_ASSIGN(pair.prompt, parse_integer(parts[0], 0));
                    SKIFF_ASSIGN(pair.generated, parse_integer(parts[1], 0));
                    return {};
                });
    flags.value("-d, --n-depth", "N,...", "Tokens already in the cache (default: 0)", ranges_of(depths_, 0));
    flags.value("--step", "N,...", "Tokens in a generation step, each with its logits (default: 1)",
                ranges_of(steps_, 1));
    flags.value("-npl, --n-parallel", "N,...", "Sequences that run each case together (default: 1)",
                ranges_of(sequences_, 1, max_sequences));

    flags.group("Device and cache");
    flags.value("-dev, --device", "NAME,...", "Of those in 'skiff devices'; A/B uses both (default: the fastest)",
                list_of(devices_, parse_devices));
    flags.value("-ngl, --gpu-layers, --n-gpu-layers", "N,...",
                "The last layers that they get, or auto; the CPU gets the rest (default: all)",
                list_of(gpu_layers_, parse_gpu_layers));
    flags.value("-sm, --split-mode", "layer|tensor|none,...", "How several of them share the model (default: layer)",
                list_of(split_modes_, parse_split_mode));
    flags.value("-ts, --tensor-split", "N/N,...", "Each one's share (default: by their free memory)",
                list_of(shares_, parse_shares));
    flags.value("-ot, --override-tensor", "REGEX=NAME;...,...", "The device of the tensors whose names match",
                list_of(overrides_, +[](std::string_view text) { return parse_overrides(text, ';'); }));
    flags.value("-ncmoe, --n-cpu-moe", "N,...", "Put the experts of the first N layers on the CPU (default: 0)",
                ranges_of(cpu_expert_layers_, 0));
    flags.value("--hot-experts", "N,...", "How many of each such block's the GPU keeps too (default: auto)",
                list_of(hot_experts_, parse_hot_experts));
    flags.value("-nopo, --no-op-offload", "0|1,...", "1 never sends it the others for a long prompt (default: 0)",
                ranges_of(withholds_experts_, 0, 1));
    flags.value("-fitt, --fit-target", "MIB/...", "Memory to leave free on each device (default: 0)",
                parsing_into(margins_, parse_margins));
    flags.value("-t, --threads", "N,...", "CPU threads (default: by the cores at hand)",
                ranges_of(threads_, 0, max_threads));
    flags.value("-b, --batch-size", "N,...", "The most tokens in a batch (default: 2048)", ranges_of(batches_, 1));
    flags.value("-ub, --ubatch-size", "N,...", "The most tokens in one step of a batch (default: the device's choice)",
                ranges_of(micro_batches_, 0));
    flags.value("-ctk, --cache-type-k", "TYPE,...",
                fmt::format("How keys are stored: {} (default: f16)", cache_format_names),
                list_of(key_formats_, parse_cache_format));
    flags.value("-ctv, --cache-type-v", "TYPE,...", "How values are stored, likewise",
                list_of(value_formats_, parse_cache_format));
    flags.value("-fa, --flash-attn", "on|off,...", "off selects the plain attention kernel (default: on)",
                list_of(reference_attention_, parse_reference_attention));
    flags.allow_bare("on");
    flags.toggle("--deterministic", deterministic_help, deterministic_);
    workers_.declare(flags);
}

Result<std::vector<Setup>> Sweep::setups() const {
    std::vector<Setup> all;
    for (const std::string& path : paths_) all.emplace_back(Setup{downloads_}).source.path = path;
    for (const std::string& name : repositories_) all.emplace_back(Setup{downloads_}).source.repository = name;
    if (all.empty()) all.push_back({downloads_});  // opening it says what is missing
    for (Setup& setup : all) setup.context.options.deterministic = deterministic_;

    SKIFF_TRY(multiply(all, devices_, [](Setup& s, const std::string& name) { s.context.options.device = name; }));
    // A speed should not change because a model quietly stopped fitting.
    for (Setup& setup : all) {
        setup.context.options.placement = {.gpu_layers = all_layers, .margins = margins_};
        setup.context.workers = workers_;
    }
    const auto vary = [&all](const auto& values, auto field) {
        return multiply(all, values, [=](Setup& s, const auto& value) { s.context.options.placement.*field = value; });
    };
    SKIFF_TRY(vary(gpu_layers_, &PlacementOptions::gpu_layers));
    SKIFF_TRY(vary(split_modes_, &PlacementOptions::split_mode));
    SKIFF_TRY(vary(shares_, &PlacementOptions::shares));
    SKIFF_TRY(vary(overrides_, &PlacementOptions::overrides));
    SKIFF_TRY(vary(cpu_expert_layers_, &PlacementOptions::cpu_expert_layers));
    SKIFF_TRY(vary(hot_experts_, &PlacementOptions::hot_experts));
    SKIFF_TRY(multiply(all, withholds_experts_,
                       [](Setup& s, int64_t on) { s.context.options.placement.streams_experts = on == 0; }));
    SKIFF_TRY(multiply(all, batches_, [](Setup& s, int64_t count) { s.context.options.batch_tokens = count; }));
    SKIFF_TRY(
        multiply(all, micro_batches_, [](Setup& s, int64_t count) { s.context.options.micro_batch_tokens = count; }));
    SKIFF_TRY(multiply(all, key_formats_, [](Setup& s, Format format) { s.context.options.key_format = format; }));
    SKIFF_TRY(multiply(all, value_formats_, [](Setup& s, Format format) { s.context.options.value_format = format; }));
    SKIFF_TRY(
        multiply(all, reference_attention_, [](Setup& s, bool on) { s.context.options.reference_attention = on; }));
    SKIFF_TRY(
        multiply(all, threads_, [](Setup& s, int64_t count) { s.context.options.threads = static_cast<int>(count); }));
    SKIFF_TRY(multiply(all, sequences_, [](Setup& s, int64_t count) { s.context.options.sequences = count; }));
    return all;
}

Result<std::vector<Case>> Sweep::cases() const {
    std::vector<Case> jobs;
    for (const int64_t count : or_default<int64_t>(prompts_, 512)) jobs.push_back({.prompt = count});
    for (const int64_t count : or_default<int64_t>(generations_, 128)) jobs.push_back({.generated = count});
    jobs.insert(jobs.end(), pairs_.begin(), pairs_.end());
    std::erase_if(jobs, [](const Case& job) { return job.end() == 0; });
    if (jobs.empty()) return fail("there is nothing to measure: -p and -n are both 0");

    std::vector<Case> stepped;
    for (const Case& job : jobs) {
        for (const int64_t step : job.generated > 0 ? or_default<int64_t>(steps_, 1) : std::vector<int64_t>{1}) {
            if (job.generated > 0 && step > job.generated) {
                return fail("--step {} is more than the {} tokens to generate", step, job.generated);
            }
            if (stepped.size() == max_combinations) return too_many();
            stepped.emplace_back(job).step = step;
        }
    }

    std::vector<Case> all;
    for (const int64_t depth : or_default<int64_t>(depths_, 0)) all.push_back({.depth = depth});
    SKIFF_TRY(multiply(all, stepped,
                       [](Case& item, const Case& job) { item = {item.depth, job.prompt, job.generated, job.step}; }));
    return all;
}

}  // namespace skiff::cli
