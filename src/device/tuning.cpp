#include "device/tuning.h"

#include <filesystem>
#include <sstream>

#include "base/cache_folder.h"
#include "base/crc64.h"
#include "base/files.h"
#include "base/text_file.h"
#include "device/device.h"

namespace skiff {
namespace {

// A file is this line, the device's line, and then "NAME VALUE" for each size that was chosen.
constexpr std::string_view tuning_version = "skiff-tuning 1";

std::string device_line(const Device& device) {
    return fmt::format("device {} {}", device.backend(), printable(device.description(), 1000));
}

Status apply_tuning_line(const std::string& line, Tuning& tuning) {
    if (line.empty()) return {};
    for (const TuningParameter& parameter : tuning_parameters()) {
        for (const int value : parameter.values) {
            if (line != fmt::format("{} {}", parameter.name, value)) continue;
            tuning.*parameter.field = value;
            return {};
        }
    }
    return fail("'{}' is not a size and one of its values", printable(line));
}

}  // namespace

const std::vector<TuningParameter>& tuning_parameters() {
    static const std::vector<TuningParameter> parameters = {
        {"head_parts", &Tuning::head_parts, {2, 4}},     {"key_splits", &Tuning::key_splits, {1, 2, 8, 16}},
        {"band_rows", &Tuning::band_rows, {16, 32}},     {"strip_slices", &Tuning::strip_slices, {4, 16}},
        {"strip_tokens", &Tuning::strip_tokens, {2, 8}},
    };
    return parameters;
}

Result<std::string> tuning_path(const Device& device) {
    const std::optional<std::string> folder = cache_folder("tuning");
    if (!folder) return fail("there is no place for tuned sizes: set HOME or SKIFF_CACHE");
    const std::string line = device_line(device);
    return fmt::format("{}/{}-{:016x}.txt", *folder, device.backend(), crc64(std::as_bytes(std::span(line))));
}

Result<Tuning> load_tuning(const Device& device) {
    const Result<std::string> path = tuning_path(device);
    std::error_code unreachable;
    if (!path || !std::filesystem::exists(*path, unreachable)) return Tuning();
    SKIFF_ASSIGN(const std::string text, read_text_file(*path));
    std::istringstream lines(text);
    std::string line;
    if (!std::getline(lines, line) || line != tuning_version)
        return fail("{} starts with '{}', not '{}'", *path, printable(line), tuning_version);
    if (!std::getline(lines, line) || line != device_line(device)) return fail("{} is for another device", *path);
    Tuning tuning;
    while (std::getline(lines, line))
        if (const Status applied = apply_tuning_line(line, tuning); !applied) return applied.error().within(*path);
    return tuning;
}

Status store_tuning(const Device& device, const Tuning& tuning) {
    SKIFF_ASSIGN(const std::string path, tuning_path(device));
    std::string text = fmt::format("{}\n{}\n", tuning_version, device_line(device));
    for (const TuningParameter& parameter : tuning_parameters())
        if (const int value = tuning.*parameter.field) text += fmt::format("{} {}\n", parameter.name, value);
    std::error_code ignored;  // the write reports the cause
    std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
    return write_file(path, std::as_bytes(std::span(text)));
}

Status forget_tuning(const Device& device) {
    SKIFF_ASSIGN(const std::string path, tuning_path(device));
    std::error_code error;
    std::filesystem::remove(path, error);
    if (error) return fail("cannot remove {}: {}", path, error.message());
    return {};
}

}  // namespace skiff
