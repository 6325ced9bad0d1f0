#include "gguf/hf/json_file.h"

#include <nlohmann/json.hpp>

#include "base/text_file.h"
#include "gguf/layout.h"
#include "gguf/reader.h"

namespace skiff::hf {
namespace {

using Kind = nlohmann::json::value_t;

// Python writes a bare Infinity, which is not JSON. This gives it the form that transformers 5 writes.
std::string with_tagged_infinities(std::string_view text) {
    constexpr std::string_view word = "Infinity";
    std::string result;
    size_t copied = 0;
    bool in_string = false;
    for (size_t at = 0; at < text.size(); at++) {
        if (text[at] == '"') in_string = !in_string;
        if (text[at] == '\\') at++;
        if (in_string || at >= text.size() || !text.substr(at).starts_with(word)) continue;
        const size_t start = at > copied && text[at - 1] == '-' ? at - 1 : at, end = at + word.size();
        result.append(text.substr(copied, start - copied));
        result += fmt::format(R"({{"__float__": "{}"}})", text.substr(start, end - start));
        copied = end;
    }
    return result.append(text.substr(copied));
}

Result<nlohmann::json> parse_json(std::span<const std::byte> text, Kind kind) {
    // The largest real shard indexes have about half as much.
    constexpr size_t max_bytes = 48 << 20;
    if (text.size() > max_bytes) return fail("{} is too much JSON", format_bytes(text.size()));
    if (auto error = gguf::diagnose_failed_download(text)) return *error;
    SKIFF_ASSIGN(const std::string utf8, decode_text(gguf::as_text(text)));
    try {
        nlohmann::json parsed = nlohmann::json::parse(with_tagged_infinities(utf8));
        if (parsed.type() != kind) return fail("it should be a JSON {}", kind == Kind::object ? "object" : "list");
        return parsed;
    } catch (const nlohmann::json::exception& error) {
        const std::string_view what = error.what();
        return fail("invalid JSON: {}", printable(what.substr(what.find(' ') + 1), 160));
    }
}

Result<nlohmann::json> read_json(const std::string& path, Kind kind) {
    SKIFF_ASSIGN(const auto file, MappedFile::open(path));
    auto parsed = parse_json(file->bytes(), kind);
    if (!parsed) return parsed.error().within(path);
    return parsed;
}

}  // namespace

Result<nlohmann::json> parse_json_object(std::span<const std::byte> text) { return parse_json(text, Kind::object); }
Result<nlohmann::json> read_json_object(const std::string& path) { return read_json(path, Kind::object); }
Result<nlohmann::json> read_json_list(const std::string& path) { return read_json(path, Kind::array); }

}  // namespace skiff::hf
