#include "base/strings.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <charconv>
#include <cstdlib>

namespace skiff {
namespace {

// The length of the UTF-8 character that starts `text`, or 0 if it is malformed or a control character.
size_t visible_length(std::string_view text) {
    const auto lead = static_cast<uint8_t>(text[0]);
    if (lead < 0x80) return lead >= 0x20 && lead != 0x7f;
    const size_t length = std::countl_one(lead);
    if (lead < 0xc2 || lead > 0xf4 || length > text.size()) return 0;
    uint32_t code = lead & 0x7f >> length;
    for (const char next : text.substr(1, length - 1)) {
        if ((next & 0xc0) != 0x80) return 0;
        code = code << 6 | (next & 0x3f);
    }
    const uint32_t lowest = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
    return code >= lowest && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? length : 0;
}

}  // namespace

std::string_view trim(std::string_view text) {
    constexpr std::string_view space = " \t\r\n";
    text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
    return text.substr(0, text.find_last_not_of(space) + 1);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
    std::vector<std::string_view> parts;
    for (size_t begin = 0; begin <= text.size();) {
        const size_t end = std::min(text.find(separator, begin), text.size());
        parts.push_back(trim(text.substr(begin, end - begin)));
        begin = end + 1;
    }
    return parts;
}

std::string to_lower_ascii(std::string_view text) {
    std::string lower(text);
    for (char& c : lower)
        if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
    return lower;
}

std::string printable(std::string_view text, size_t max_bytes) {
    std::string shown;
    for (size_t at = 0; at < text.size();) {
        if (at >= max_bytes) return shown + "...";
        const size_t length = visible_length(text.substr(at));
        if (length > 0)
            shown += text.substr(at, length);
        else
            shown += text[at] == '\n' ? "\\n" : fmt::format("\\x{:02x}", static_cast<uint8_t>(text[at]));
        at += std::max<size_t>(length, 1);
    }
    return shown;
}

std::optional<double> parse_double(std::string_view text) {
    double number = 0;
#ifdef __cpp_lib_to_chars
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
#else  // Emscripten's library has it only for integers. strtod() would also take space, a plus and hexadecimals.
    const std::string ended(text);
    if (text.empty() || text[0] == '+' || text.find_first_of("xX \t\n\v\f\r") != text.npos) return std::nullopt;
    char* end = nullptr;
    errno = 0;
    number = std::strtod(ended.c_str(), &end);
    if (errno != 0 || end != ended.c_str() + ended.size()) return std::nullopt;
#endif
    return number;
}

std::string format_bytes(int64_t bytes) {
    if (bytes < 1024) return fmt::format("{} B", bytes);
    constexpr std::array units = {"KiB", "MiB", "GiB", "TiB"};
    double amount = static_cast<double>(bytes) / 1024;
    size_t unit = 0;
    for (; amount >= 1024 && unit + 1 < units.size(); unit++) amount /= 1024;
    return fmt::format("{:.2f} {}", amount, units[unit]);
}

std::optional<std::string> environment(const char* name) {
    const char* value = std::getenv(name);
    if (!value || !*value) return std::nullopt;
    return value;
}

}  // namespace skiff
