#include "gguf/hf/json_file.h"

#include <nlohmann/json.hpp>

#include "gguf/layout.h"
#include "gguf/reader.h"

namespace skiff::hf {

Result<nlohmann::json> parse_json_object(std::span<const std::byte> text) {
    // The largest real shard indexes have about half as much.
    constexpr size_t max_bytes = 48 << 20;
    if (text.size() > max_bytes) return fail("{} is too much JSON", format_bytes(text.size()));
    if (auto error = gguf::diagnose_failed_download(text)) return *error;
    try {
        nlohmann::json parsed = nlohmann::json::parse(gguf::as_text(text));
        if (!parsed.is_object()) return fail("it should be a JSON object");
        return parsed;
    } catch (const nlohmann::json::exception& error) {
        const std::string_view what = error.what();
        return fail("invalid JSON: {}", printable(what.substr(what.find(' ') + 1), 160));
    }
}

Result<nlohmann::json> read_json_object(const std::string& path) {
    SKIFF_ASSIGN(const auto file, MappedFile::open(path));
    auto parsed = parse_json_object(file->bytes());
    if (!parsed) return parsed.error().within(path);
    return parsed;
}

}  // namespace skiff::hf
