#include <algorithm>

#include "gguf/layout.h"
#include "gguf/reader.h"

namespace skiff::gguf {

std::optional<Error> diagnose_failed_download(std::span<const std::byte> bytes) {
    if (bytes.empty()) return fail("the file is empty");
    std::string_view start = as_text(bytes).substr(0, 512);
    if (std::ranges::count(start, '\0') == 512)
        return fail("the file starts with zeros, as an unfinished download does");
    // Binary formats have zero bytes early on, and may start with any character.
    if (start.find('\0') != std::string_view::npos) return std::nullopt;
    if (start.starts_with("version https://git-lfs"))
        return fail("this is a Git LFS pointer, not the file that it points to; run `git lfs pull`");
    start.remove_prefix(std::min(start.size(), start.find_first_not_of(" \t\r\n\xef\xbb\xbf")));
    if (start.starts_with('<'))
        return fail("this is a web page, not a model; on Hugging Face, download from /resolve/ and not /blob/");
    return std::nullopt;
}

Error diagnose_not_gguf(std::span<const std::byte> bytes) {
    if (auto error = diagnose_failed_download(bytes)) return *error;
    const std::string_view text = as_text(bytes), start = text.substr(0, 4);
    if (magic.starts_with(text)) return fail("the file is cut short: it ends inside its header");
    if (start == "lmgg" || start == "fmgg" || start == "tjgg" || start == "algg")
        return fail("this is an old GGML file, from before GGUF; get a GGUF of the model");
    if (text.size() > 8 && text.substr(4, 5) == std::string_view("\0\0\0\0{", 5))
        return fail("this is a safetensors file; name the folder that holds it and its config.json");
    const bool zip = start == "PK\3\4";
    const bool pickle = start.size() == 4 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
    if (pickle || (zip && text.substr(0, 512).find(".pkl") != std::string_view::npos))
        return fail("this is a PyTorch pickle, which Skiff does not load; use the model's safetensors or a GGUF");
    if (zip || start.starts_with("\x1f\x8b")) return fail("this is a compressed archive; unpack it first");
    if (start.starts_with('{')) return fail("this is JSON, not a model: {}", printable(text, 60));
    return fail("this is not a GGUF file: it starts with \"{}\"", printable(text, 32));
}

}  // namespace skiff::gguf
