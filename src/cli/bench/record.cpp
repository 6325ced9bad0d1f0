#include "cli/bench/record.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/strings.h"
#include "cli/placement_flags.h"

namespace skiff::cli {
namespace {

using Json = nlohmann::ordered_json;

struct Setting {
    const char* title;
    std::string (*value)(const ContextOptions& options);
};

std::string layers_text(const ContextOptions& options) {
    const int64_t layers = options.placement.gpu_layers;
    return layers == all_layers ? "all" : layers == fitted_layers ? "auto" : std::to_string(layers);
}

std::string split_mode_text(const ContextOptions& options) {
    return std::string(name_of(options.placement.split_mode));
}

std::string shares_text(const ContextOptions& options) {
    std::string text;
    for (const float share : options.placement.shares) text += fmt::format("{}{}", text.empty() ? "" : "/", share);
    return text;
}

std::string hot_experts_text(const ContextOptions& options) {
    const int64_t count = options.placement.hot_experts;
    return count == fitted_experts ? "auto" : std::to_string(count);
}

std::string overrides_text(const ContextOptions& options) {
    std::string text;
    for (const TensorOverride& entry : options.placement.overrides)
        text += fmt::format("{}{}={}", text.empty() ? "" : ";", entry.pattern, entry.device);
    return text;
}

constexpr Setting optional_settings[] = {
    {"ngl", layers_text},
    {"sm", split_mode_text},
    {"ts", shares_text},
    {"ot", overrides_text},
    {"n_cpu_moe", [](const ContextOptions& o) { return std::to_string(o.placement.cpu_expert_layers); }},
    {"hot_experts", hot_experts_text},
    {"nopo", [](const ContextOptions& o) { return std::to_string(!o.placement.streams_experts); }},
    {"threads", [](const ContextOptions& o) { return std::to_string(o.threads); }},
    {"n_batch", [](const ContextOptions& o) { return std::to_string(o.batch_tokens); }},
    {"n_ubatch", [](const ContextOptions& o) { return std::to_string(o.micro_batch_tokens); }},
    {"type_k", [](const ContextOptions& o) { return std::string(info(o.key_format).name); }},
    {"type_v", [](const ContextOptions& o) { return std::string(info(o.value_format).name); }},
    {"fa", [](const ContextOptions& o) { return std::string(o.reference_attention ? "off" : "on"); }},
    {"npl", [](const ContextOptions& o) { return std::to_string(o.sequences); }},
};

std::string dump(const Json& value, int indent = -1) {
    return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

template <class T>
Json or_null(const std::optional<T>& value) {
    return value ? Json(*value) : Json();
}

Spread time_of(const Record& record) { return spread_of({record.nanoseconds.begin(), record.nanoseconds.end()}); }

// llama-bench's fields where it has them, and then Skiff's own.
Json fields_of(const Record& record) {
    const Spread speed = spread_of(record.tokens_per_second());
    Json fields;
    fields["cpu_info"] = record.on_cpu ? record.device : "";
    fields["gpu_info"] = record.on_cpu ? "" : record.device;
    fields["backends"] = record.backend;
    fields["model_filename"] = record.model_name;
    fields["model_type"] = record.model.family;
    fields["model_size"] = record.model.stored_bytes;
    fields["model_n_params"] = record.model.parameters;
    fields["n_batch"] = record.options.batch_tokens;
    fields["n_ubatch"] = record.options.micro_batch_tokens;
    fields["n_threads"] = record.options.threads;
    fields["type_k"] = info(record.options.key_format).name;
    fields["type_v"] = info(record.options.value_format).name;
    fields["n_gpu_layers"] = record.options.placement.gpu_layers;
    fields["n_cpu_moe"] = record.options.placement.cpu_expert_layers;
    fields["hot_experts"] = record.options.placement.hot_experts;
    fields["no_op_offload"] = record.options.placement.streams_experts ? 0 : 1;
    fields["split_mode"] = split_mode_text(record.options);
    fields["tensor_split"] = shares_text(record.options);
    fields["tensor_buft_overrides"] = overrides_text(record.options);
    fields["flash_attn"] = record.options.reference_attention ? 0 : 1;
    fields["devices"] = record.options.device.empty() ? "auto" : record.options.device;
    fields["n_prompt"] = record.job.prompt;
    fields["n_gen"] = record.job.generated;
    fields["n_depth"] = record.job.depth;
    fields["test_time"] = record.time;
    fields["avg_ns"] = std::llround(time_of(record).mean);
    fields["stddev_ns"] = std::llround(time_of(record).deviation);
    fields["avg_ts"] = speed.mean;
    fields["stddev_ts"] = speed.deviation;
    fields["n_parallel"] = record.options.sequences;
    fields["n_step"] = record.job.step;
    fields["read_bandwidth"] = record.bandwidth;
    fields["bandwidth_share"] = or_null(record.bandwidth_share());
    fields["peak_host_bytes"] = record.peak_host_bytes;
    fields["peak_device_bytes"] = or_null(record.peak_device_bytes);
    fields["logit_error"] = or_null(record.logit_error);
    return fields;
}

Json fields_with_samples(const Record& record) {
    Json fields = fields_of(record);
    fields["samples_ns"] = record.nanoseconds;
    fields["samples_ts"] = record.tokens_per_second();
    return fields;
}

std::string csv_cell(const Json& value) {
    if (value.is_null()) return "";
    if (!value.is_string()) return dump(value);
    std::string cell = "\"";
    for (const char byte : value.get<std::string>()) cell.append(byte == '"' ? 2 : 1, byte);
    return cell + "\"";
}

std::string csv(const Record& record, bool with_header) {
    const Json fields = fields_of(record);
    std::string header;
    std::string line;
    for (const auto& field : fields.items()) {
        header += field.key() + ",";
        line += csv_cell(field.value()) + ",";
    }
    header.back() = line.back() = '\n';
    return with_header ? header + line : line;
}

std::string last_component(std::string path) {
    while (path.size() > 1 && path.back() == '/') path.pop_back();
    return path.substr(path.rfind('/') + 1);
}

}  // namespace

std::vector<double> Record::tokens_per_second() const {
    const auto tokens = static_cast<double>(options.sequences * (job.prompt + job.generated));
    std::vector<double> speeds(nanoseconds.begin(), nanoseconds.end());
    for (double& value : speeds) value = tokens * 1e9 / value;
    return speeds;
}

std::optional<double> Record::bandwidth_share() const {
    if (!generation_bytes) return std::nullopt;
    return *generation_bytes * 1e9 / time_of(*this).mean / bandwidth;
}

Spread spread_of(const std::vector<double>& values) {
    const auto count = static_cast<double>(values.size());
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
    double squares = 0;
    for (const double value : values) squares += (value - mean) * (value - mean);
    return {mean, count > 1 ? std::sqrt(squares / (count - 1)) : 0};
}

std::string json_string(std::string_view text) { return dump(text); }

Result<OutputFormat> parse_output_format(std::string_view text) {
    SKIFF_ASSIGN(const size_t index, parse_choice(text, {"md", "csv", "json", "jsonl"}));
    return static_cast<OutputFormat>(index);
}

RecordFormatter::RecordFormatter(OutputFormat format, const std::vector<Setup>& setups, const std::vector<Case>& cases)
    : format_(format) {
    for (size_t index = 0; index < std::size(optional_settings); ++index) {
        const auto value = optional_settings[index].value;
        const auto is_set = [value](const Setup& setup) { return value(setup.context.options) != value({}); };
        if (std::any_of(setups.begin(), setups.end(), is_set)) settings_.push_back(index);
    }
    for (const Case& job : cases) name_width_ = std::max(name_width_, job.name().size());
}

std::string RecordFormatter::add(const Record& record) {
    const bool first = !std::exchange(started_, true);
    if (format_ == OutputFormat::markdown) return markdown(record);
    if (format_ == OutputFormat::csv) return csv(record, first);
    if (format_ == OutputFormat::json_lines) return dump(fields_with_samples(record)) + "\n";
    return (first ? "[\n" : ",\n") + dump(fields_with_samples(record), 2);
}

std::string RecordFormatter::finish() const { return format_ == OutputFormat::json && started_ ? "\n]\n" : ""; }

std::string RecordFormatter::markdown(const Record& record) {
    std::vector<Column> columns;
    Row row;
    const auto add_cell = [&](Column column, std::string value) {
        columns.push_back(std::move(column));
        row.push_back(std::move(value));
    };
    add_cell({"model"}, last_component(record.model_name));
    add_cell({"size", Column::right}, format_bytes(record.model.stored_bytes));
    add_cell({"params", Column::right}, format_parameters(record.model.parameters));
    add_cell({"backend"}, record.backend);
    for (const size_t index : settings_) {
        add_cell({optional_settings[index].title, Column::right}, optional_settings[index].value(record.options));
    }
    const Spread speed = spread_of(record.tokens_per_second());
    const std::optional<double> share = record.bandwidth_share();
    add_cell({"test", Column::right, name_width_}, record.job.name());
    add_cell({"t/s", Column::right, 18}, fmt::format("{:.2f} ± {:.2f}", speed.mean, speed.deviation));
    add_cell({"bandwidth", Column::right, 16},
             share ? fmt::format("{:.0f}% of {:.0f} GB/s", *share * 100, record.bandwidth / 1e9) : "");
    add_cell({"peak memory", Column::right}, format_bytes(record.peak_device_bytes.value_or(record.peak_host_bytes)));
    add_cell({"logit error", Column::right},
             record.logit_error ? fmt::format("{:.1e}", *record.logit_error) : "unchecked");

    if (!columns_.empty()) return markdown_row(columns_, row);
    columns_ = std::move(columns);
    fit_columns(columns_, row);
    return markdown_header(columns_) + markdown_row(columns_, row);
}

}  // namespace skiff::cli
