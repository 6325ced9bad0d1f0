#include "check/record.h"

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "base/files.h"
#include "base/strings.h"
#include "base/text_file.h"

namespace skiff::checks {
namespace {

constexpr std::string_view record_header =
    "skiff-check 1\nbackend\tstate\tdevice\tcases\tpassed\tfailed\tunsupported\n";

Result<std::string> records_so_far(const std::string& path) {
    std::error_code ignored;  // writing reports the cause
    if (!std::filesystem::is_regular_file(path, ignored)) return std::string(record_header);
    SKIFF_ASSIGN(std::string text, read_text_file(path));
    if (text.empty()) return std::string(record_header);
    if (!text.starts_with(record_header)) return fail("{} is not a record of checks in version 1", path);
    return text.ends_with('\n') ? text : text + "\n";
}

}  // namespace

bool is_software(const Device& device, std::string_view name) {
    int index = 0;
    std::from_chars(name.data() + std::min(name.size(), device.backend().size()), name.data() + name.size(), index);
    const Backend& backend = *std::ranges::find(backends(), device.backend(), &Backend::name);
    return backend.is_software && backend.is_software(index);
}

Status check_record_file(const std::string& path) {
    SKIFF_TRY(records_so_far(path));
    SKIFF_TRY(AtomicFile::create(path));
    return {};
}

Status append_record(const std::string& path, const Record& record) {
    constexpr size_t longest_field = 1000;
    SKIFF_ASSIGN(std::string text, records_so_far(path));
    text += fmt::format("{}\t{}\t{}\t{}\t{}\t{}\t{}\n", record.backend, record.is_software ? "software" : "hardware",
                        printable(record.device, longest_field), printable(record.cases, longest_field),
                        record.tally.passed, record.tally.failed, record.tally.unsupported);
    return write_file(path, std::as_bytes(std::span(text)));
}

}  // namespace skiff::checks
