#include "cli/rewrite/output.h"

#include <filesystem>
#include <map>

#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "cli/console.h"
#include "cli/table.h"
#include "gguf/layout.h"

namespace skiff::cli {
namespace {

namespace fs = std::filesystem;
using quantize::Plan;
using quantize::PlannedTensor;

// "500M" or "2G", in powers of 1000.
Result<int64_t> parse_size(std::string_view text) {
    const size_t unit = text.empty() ? std::string_view::npos : std::string_view("KMGkmg").find(text.back());
    const Result<int64_t> count = parse_integer(text.substr(0, text.size() - 1), 1);
    if (unit == std::string_view::npos || !count) return fail("'{}' is not a size such as 500M or 2G", text);
    constexpr int64_t units[] = {1'000, 1'000'000, 1'000'000'000};
    return *count * units[unit % 3];
}

void warn_of_fallbacks(const Plan& plan) {
    std::map<std::pair<Format, Format>, std::vector<const PlannedTensor*>> fallen;
    for (const PlannedTensor& tensor : plan.tensors)
        if (tensor.format != tensor.wanted) fallen[{tensor.wanted, tensor.format}].push_back(&tensor);
    for (const auto& [types, tensors] : fallen) {
        const FormatInfo& wanted = info(types.first);
        log_message(LogLevel::warning,
                    "{} takes the place of {} in {} of the tensors: {} does not divide their rows, such as {} in {}",
                    info(types.second).name, wanted.name, tensors.size(), wanted.block_elements,
                    tensors[0]->source.shape.back(), printable(tensors[0]->source.name));
    }
}

std::string tensor_table(const Plan& plan) {
    std::vector<Row> rows;
    rows.reserve(plan.tensors.size());
    for (const PlannedTensor& tensor : plan.tensors) {
        rows.push_back({tensor.source.name, std::string(info(tensor.source.format).name),
                        std::string(info(tensor.format).name), format_bytes(tensor.result().byte_size())});
    }
    return markdown_table({{"tensor"}, {"from"}, {"to"}, {"size", Column::right}}, rows) + "\n";
}

}  // namespace

std::vector<std::string> parts_of(const ModelFile& file, const std::string& path) {
    std::vector<std::string> files;
    const Result<int64_t> parts = file.metadata().get_int(gguf::part_count_key, 1);
    for (int64_t part = 0; parts && *parts > 1 && part < *parts; part++) {
        const size_t prefix = path.size() - gguf::part_path("", part, *parts).size();
        files.push_back(gguf::part_path(path.substr(0, prefix), part, *parts));
    }
    return files;
}

std::vector<std::string> files_of(const ModelFile& file, const std::string& path) {
    std::vector<std::string> files = parts_of(file, path);
    files.push_back(path);
    std::error_code error;
    for (fs::directory_iterator at(path, error), end; !error && at != end; at.increment(error))
        if (at->path().extension() != ".gguf") files.push_back(at->path());
    return files;
}

Status check_not_an_input(const std::string& output, const std::vector<std::string>& inputs) {
    std::error_code ignored;
    if (!fs::exists(output, ignored)) return {};
    if (fs::is_directory(output, ignored)) return fail("{} is a folder: name the file to write", output);
    for (const std::string& input : inputs)
        if (fs::equivalent(output, input, ignored)) return fail("{} is an input: choose another name to write", output);
    return {};
}

void RewriteOutput::declare(Flags& flags) {
    flags.group("Output");
    flags.value("--split-max-tensors", "N", "Write parts of at most N tensors",
                [this](const std::string& text) -> Status {
                    SKIFF_ASSIGN(limits.max_tensors, parse_integer(text, 1));
                    return {};
                });
    flags.value("--split-max-size", "SIZE", "Write parts of at most SIZE, such as 500M or 2G",
                [this](const std::string& text) -> Status {
                    SKIFF_ASSIGN(limits.max_bytes, parse_size(text));
                    return {};
                });
    flags.toggle("--dry-run", "Show each tensor's type and size, and write nothing", dry_run);
}

Status RewriteOutput::write(const Plan& plan, const std::string& path, const std::vector<std::string>& inputs) const {
    const std::vector<std::string> paths = quantize::output_paths(plan, path, limits);
    for (const std::string& output : paths) SKIFF_TRY(check_not_an_input(output, inputs));
    warn_of_fallbacks(plan);
    int64_t weights = 0, bytes = 0;
    for (const PlannedTensor& tensor : plan.tensors) {
        weights += tensor.source.elements();
        bytes += tensor.result().byte_size();
    }
    const double bits = 8 * static_cast<double>(bytes) / static_cast<double>(std::max<int64_t>(weights, 1));
    const std::string summary =
        fmt::format("{}{}: {} of tensors, {:.2f} bits a weight\n", printable(paths[0]),
                    paths.size() > 1 ? fmt::format(" and {} more", paths.size() - 1) : "", format_bytes(bytes), bits);
    if (dry_run) return print(tensor_table(plan) + summary);

    const DeferSignals deferred;  // so that no partial file stays behind
    Progress progress = Progress::of_items("million weights", weights / 1'000'000);
    SKIFF_TRY(quantize::write_plan(plan, path, limits, threads, [&](int64_t done) {
        progress.update(done / 1'000'000);
        return check_signals();
    }));
    progress.update(weights / 1'000'000);
    progress.end_line();
    std::fputs(summary.c_str(), stderr);
    return {};
}

}  // namespace skiff::cli
