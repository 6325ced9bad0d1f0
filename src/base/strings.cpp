#include "base/strings.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstdlib>

#include "base/utf8.h"

namespace skiff {
namespace {

bool is_control(char32_t code) {
    const bool reorders_text = (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
    return code < 0x20 || (code >= 0x7F && code < 0xA0) || reorders_text;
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
        const Utf8Character character = first_character(text.substr(at));
        const size_t length = character.valid() && !is_control(character.code_point) ? character.size : 0;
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
