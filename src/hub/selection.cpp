#include "hub/selection.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/strings.h"
#include "base/text_file.h"

namespace skiff::hub {
namespace {

using Names = std::set<std::string>;
constexpr size_t none = std::string::npos;

// The usual choice first, then the other types that Skiff runs, roughly by size.
constexpr std::string_view default_quants[] = {"q4_k_m", "q4_k_s", "q4_0", "q5_k_m", "q5_k_s",
                                               "q6_k",   "q8_0",   "f16",  "bf16",   "f32"};

constexpr const char* companion_files[] = {"config.json",           "generation_config.json",  "tokenizer.json",
                                           "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                                           "chat_template.jinja",   "chat_template.json"};
constexpr const char* older_tokenizer_files[] = {"tokenizer.model", "vocab.json", "merges.txt"};
constexpr const char* single_weights = "model.safetensors";
constexpr const char* shard_index = "model.safetensors.index.json";

// One model: STEM.gguf, or STEM-00001-of-0000N.gguf and its other parts.
struct Gguf {
    std::string stem;
    std::string extension;
    int parts = 0;  // 0: the name has no part number

    std::string name(int part) const {
        return parts == 0 ? stem + extension : fmt::format("{}-{:05}-of-{:05}{}", stem, part, parts, extension);
    }
    bool operator==(const Gguf&) const = default;
};

bool is_digit(char c) { return c >= '0' && c <= '9'; }

std::optional<Gguf> parse_gguf_name(const std::string& name) {
    if (!to_lower_ascii(name).ends_with(".gguf")) return std::nullopt;
    Gguf gguf = {name.substr(0, name.rfind('.')), name.substr(name.rfind('.'))};
    std::string outline = gguf.stem;
    std::ranges::replace_if(outline, is_digit, '0');
    if (constexpr std::string_view suffix = "-00000-of-00000"; outline.ends_with(suffix)) {
        const char* end = gguf.stem.data() + gguf.stem.size();
        std::from_chars(end - 5, end, gguf.parts);
        if (gguf.parts > 0) gguf.stem.resize(gguf.stem.size() - suffix.size());
    }
    return gguf;
}

bool starts_word(std::string_view text, size_t at) {
    return at == 0 || std::string_view("-./_").find(text[at - 1]) != none;
}

// An underscore may precede a quant but not follow it: Q4_K is not Q4_K_M.
size_t end_of_quant(std::string_view text, size_t at) { return std::min(text.size(), text.find_first_of("-./", at)); }

bool has_quant(const Gguf& gguf, std::string_view quant) {
    const std::string stem = to_lower_ascii(gguf.stem);
    for (size_t at = stem.find(quant); at != none; at = stem.find(quant, at + 1)) {
        if (starts_word(stem, at) && end_of_quant(stem, at + quant.size()) == at + quant.size()) return true;
    }
    return false;
}

// What a user would write after the colon, or "" if the name shows no type.
std::string quant_label(const Gguf& gguf) {
    const std::string stem = to_lower_ascii(gguf.stem);
    for (size_t at = stem.size(); at-- > 0;) {
        for (const std::string_view kind : {"q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"}) {
            if (starts_word(stem, at) && stem.compare(at, kind.size(), kind) == 0 && is_digit(stem[at + kind.size()]))
                return gguf.stem.substr(at, end_of_quant(stem, at) - at);
        }
    }
    return "";
}

// Vision projectors and importance matrices are GGUF files too.
bool is_model(const Gguf& gguf) {
    const std::string stem = to_lower_ascii(gguf.stem);
    return stem.find("mmproj") == none && (stem.find("imatrix") == none || !quant_label(gguf).empty());
}

// Shortest name first, so that Q4_K_M prefers m-Q4_K_M.gguf to m-UD-Q4_K_M.gguf.
std::vector<Gguf> gguf_models(const Names& names) {
    std::vector<Gguf> models;
    for (const std::string& name : names) {
        const auto gguf = parse_gguf_name(name);
        if (gguf && is_model(*gguf) && (models.empty() || models.back() != *gguf)) models.push_back(*gguf);
    }
    std::ranges::stable_sort(models, {}, [](const Gguf& gguf) { return gguf.stem.size(); });
    return models;
}

std::string describe_choices(const std::vector<Gguf>& models) {
    Names labels;
    for (const Gguf& gguf : models) labels.insert(quant_label(gguf).empty() ? gguf.stem : quant_label(gguf));
    std::string list;
    for (const std::string& label : labels) list += (list.empty() ? "" : ", ") + printable(label);
    return list;
}

Result<Gguf> choose_gguf(const std::vector<Gguf>& models, const std::string& quant) {
    const auto with_quant = [&](std::string_view wanted) {
        return std::ranges::find_if(models, [&](const Gguf& gguf) { return has_quant(gguf, wanted); });
    };
    if (quant.empty()) {
        for (const std::string_view wanted : default_quants) {
            if (const auto found = with_quant(wanted); found != models.end()) return *found;
        }
        return models.front();
    }
    if (const auto found = with_quant(to_lower_ascii(quant)); found != models.end()) return *found;
    return fail("there is no {} file; available: {}", printable(quant), describe_choices(models));
}

Status take_all(const Names& wanted, const Names& names, const FileSource& source) {
    for (const std::string& name : wanted) {
        if (!names.contains(name)) return fail("{} is missing", printable(name));
    }
    for (const std::string& name : wanted) SKIFF_TRY(source(name));
    return {};
}

Result<std::string> gather_gguf(const Gguf& gguf, const Names& names, const FileSource& source) {
    Names parts;
    for (int part = 1; part <= std::max(gguf.parts, 1); part++) parts.insert(gguf.name(part));
    SKIFF_TRY(take_all(parts, names, source));
    return gguf.name(1);
}

// The index decides, because some repositories hold a second copy of the weights under other names.
Result<Names> shard_names(const FileSource& source) {
    SKIFF_ASSIGN(const std::string path, source(shard_index));
    SKIFF_ASSIGN(const std::string text, read_text_file(path));
    const nlohmann::json index = nlohmann::json::parse(text, nullptr, false);
    const auto weight_map = index.find("weight_map");
    if (weight_map == index.end() || weight_map->empty()) return fail("{} has no weight_map", shard_index);
    Names shards;
    for (const nlohmann::json& shard : *weight_map) {
        if (!shard.is_string()) return fail("{} has a malformed weight_map", shard_index);
        shards.insert(shard.get<std::string>());
    }
    return shards;
}

// sentence-transformers lists its modules, and keeps each one's settings in a folder of its own.
Status gather_modules(const Names& names, const FileSource& source) {
    if (!names.contains("modules.json")) return {};
    for (const std::string& name : names) {
        const bool of_module = name.ends_with("/config.json") && is_digit(name[0]);
        if (of_module || name == "modules.json" || name == "sentence_bert_config.json") SKIFF_TRY(source(name));
    }
    return {};
}

// The weights come last, so that a snapshot that has them is complete.
Status gather_folder(const Names& names, const FileSource& source) {
    if (!names.contains("config.json")) return fail("config.json is missing");
    for (const char* name : companion_files) {
        if (names.contains(name)) SKIFF_TRY(source(name));
    }
    for (const char* name : older_tokenizer_files) {
        if (names.contains(name) && !names.contains("tokenizer.json")) SKIFF_TRY(source(name));
    }
    SKIFF_TRY(gather_modules(names, source));
    if (names.contains(single_weights)) return take_all({single_weights}, names, source);
    SKIFF_ASSIGN(const Names shards, shard_names(source));
    return take_all(shards, names, source);
}

bool is_name_part(std::string_view part) {
    const auto allowed = [](char c) {
        return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '-' || c == '_' || c == '.';
    };
    return !part.empty() && part.size() <= 96 && part != "." && std::ranges::all_of(part, allowed) &&
           part.find("..") == none && part.find("--") == none;
}

}  // namespace

Result<Request> parse_request(std::string_view name, const std::string& file) {
    const size_t colon = name.find(':');
    const std::string_view repository = name.substr(0, colon), quant = colon == none ? "" : name.substr(colon + 1);
    const size_t slash = repository.find('/');
    const bool valid = is_name_part(repository.substr(0, slash)) &&
                       (slash == none || is_name_part(repository.substr(slash + 1))) &&
                       (colon == none || (!quant.empty() && !quant.starts_with('/')));
    if (!valid)
        return fail("\"{}\" is not a Hugging Face model; write OWNER/NAME or OWNER/NAME:QUANT", printable(name));
    return Request{std::string(repository), to_lower_ascii(quant) == "latest" ? "" : std::string(quant), file};
}

Result<std::string> gather_model(const Request& request, const Names& names, const FileSource& source) {
    if (!request.file.empty()) {
        const auto gguf = parse_gguf_name(request.file);
        if (!gguf) return fail("{} is not the name of a GGUF file", printable(request.file));
        return gather_gguf(*gguf, names, source);
    }
    if (const std::vector<Gguf> models = gguf_models(names); !models.empty()) {
        SKIFF_ASSIGN(const Gguf gguf, choose_gguf(models, request.quant));
        return gather_gguf(gguf, names, source);
    }
    if (!names.contains(single_weights) && !names.contains(shard_index))
        return fail("there is neither a GGUF model nor {}", single_weights);
    if (!request.quant.empty())
        return fail("there are safetensors but no GGUF files; leave out \":{}\"", printable(request.quant));
    SKIFF_TRY(gather_folder(names, source));
    return "";
}

}  // namespace skiff::hub
