#include "gguf/hf/folder.h"

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "base/log.h"
#include "base/strings.h"
#include "gguf/hf/convert.h"
#include "gguf/hf/experts.h"
#include "gguf/hf/pooling.h"
#include "gguf/hf/prediction_head.h"

namespace skiff::hf {
namespace {

namespace fs = std::filesystem;

struct Match {
    const TensorRule* rule;
    int64_t layer;  // -1 outside the layers
    std::string target;
    std::string part;  // of a block's experts
};

std::optional<Match> match_rule(const TensorRule& rule, std::string_view name) {
    Match match = {&rule, -1, std::string(rule.target)};
    std::string source(rule.source);
    if (const size_t mark = source.find('#'); mark != std::string::npos) {
        uint32_t layer = 0;
        std::from_chars(name.data() + std::min(mark, name.size()), name.data() + name.size(), layer);
        match.layer = layer;
        source.replace(mark, 1, std::to_string(layer));
        if (rule.transform != Transform::drop) match.target.replace(match.target.find('#'), 1, std::to_string(layer));
    }
    if (!name.starts_with(source)) return std::nullopt;
    std::string_view suffix = name.substr(source.size());
    // The first BERT files keep TensorFlow's names for a norm's weights.
    if (suffix == ".gamma") suffix = ".weight";
    if (suffix == ".beta") suffix = ".bias";
    if (is_for_experts(rule.transform) && suffix.starts_with('.')) match.part = suffix.substr(1);
    if (is_for_experts(rule.transform)) return match.part.empty() ? std::nullopt : std::optional(match);
    if (!suffix.empty() && suffix != ".weight" && suffix != ".bias") return std::nullopt;
    match.target += suffix;
    return match;
}

std::optional<Match> find_rule(const Family& family, std::string_view name) {
    if (name.starts_with(family.prefix)) name.remove_prefix(family.prefix.size());
    for (const auto rules : {family.rules, family.extra_rules}) {
        for (const TensorRule& rule : rules) {
            if (auto match = match_rule(rule, name)) return match;
        }
    }
    return std::nullopt;
}

Result<Family> find_family(const Config& config, const std::string& folder) {
    const std::string type = config.text("model_type");
    SKIFF_TRY(config.status());
    std::string known;
    for (const Family& family : families()) {
        if (family.model_type == type) return family;
        known.append(known.empty() ? "" : ", ").append(family.model_type);
    }
    return fail("{}: unknown model_type \"{}\"; Skiff reads folders of {}", folder, printable(type), known);
}

// Their language model lies under text_config, and needs nothing of the other parts to run on text.
bool is_multimodal(const Config& config) {
    constexpr std::string_view types[] = {"gemma3",  "gemma4",      "gemma4_unified", "mistral3",
                                          "qwen3_5", "qwen3_5_moe", "qwen4_exp"};
    return std::ranges::count(types, config.text("model_type")) > 0;
}

// Under the names that they would have alone.
RawTensors language_tensors(const RawTensors& all) {
    constexpr std::string_view mark = "language_model.";
    RawTensors kept;
    for (const auto& [name, raw] : all) {
        if (const size_t at = name.find(mark); at != std::string::npos)
            kept[std::string(name).erase(at, mark.size())] = raw;
        else if (name.starts_with("lm_head.") || name.starts_with("mtp.") || name.starts_with("model.mtp."))
            kept[name] = raw;
    }
    return kept;
}

// GGUF shows tied embeddings by having no output.weight, so a lost one must not pass for tying.
Status settle_output(Description& model) {
    std::vector<StoredTensor>& tensors = model.tensors;
    const bool tied = model.tied_embeddings;
    const auto output = std::ranges::find(tensors, "output.weight", &StoredTensor::name);
    const auto embedding = std::ranges::find(tensors, "token_embd.weight", &StoredTensor::name);
    if (!tied && output == tensors.end()) {
        if (!model.may_lack_output) return fail("lm_head.weight is missing, and tie_word_embeddings is not set");
        model.set("has_output", false);
    }
    // safetensors keeps either one of two tied tensors.
    if (tied && output != tensors.end() && embedding == tensors.end()) output->name = "token_embd.weight";
    return {};
}

// Adds all of them to the model, or none.
Status convert_layers(const Family& family, const RawTensors& raw_tensors, uint32_t layers, Description& model) {
    std::multimap<int64_t, StoredTensor> by_layer;
    std::map<std::string, std::pair<Match, RawTensors>> experts;  // by the name that they lie under
    for (const auto& [name, raw] : raw_tensors) {
        const auto covers = [&source = name](const std::string& prefix) { return source.starts_with(prefix); };
        if (std::ranges::any_of(model.unused_prefixes, covers)) continue;
        const std::optional<Match> match = find_rule(family, name);
        if (!match) return fail("tensor {} is no part of a {} language model", printable(name), family.model_type);
        if (match->rule->transform == Transform::drop) continue;
        if (match->layer >= layers)
            return fail("tensor {} lies beyond the {} layers of config.json", name, model.layers);
        if (!match->part.empty()) {
            auto& [common, parts] = experts[name.substr(0, name.size() - match->part.size() - 1)];
            common = *match;
            parts[match->part] = raw;
            continue;
        }
        SKIFF_ASSIGN(StoredTensor tensor,
                     convert_tensor(name, raw, match->target, match->rule->transform, model.head_size));
        if (model.rearrange) {
            SKIFF_ASSIGN(tensor, model.rearrange(tensor));
        }
        std::vector<StoredTensor> parts;
        if (model.divide) {
            SKIFF_ASSIGN(parts, model.divide(tensor));
        }
        if (parts.empty()) parts.push_back(std::move(tensor));
        for (StoredTensor& part : parts) by_layer.emplace(match->layer, std::move(part));
    }
    for (const auto& [source, block] : experts) {
        const auto& [match, parts] = block;
        SKIFF_ASSIGN(std::vector<StoredTensor> stacked,
                     convert_experts(source, parts, match.target, match.rule->transform));
        for (StoredTensor& tensor : stacked) by_layer.emplace(match.layer, std::move(tensor));
    }
    for (auto& [layer, tensor] : by_layer) model.tensors.push_back(std::move(tensor));
    return {};
}

// The model runs without its head, so a fault there does not stop it.
void add_head(const Family& family, RawTensors head, const HeadPlace& place, Description& model) {
    Status status = join_projection(head, place, model.layers);
    if (status) status = convert_layers(family, head, model.layers + 1, model);
    if (status)
        describe_head(place, model);
    else
        log_message(LogLevel::warning, "the prediction head is left out: {}", status.error().message);
}

Status add_tensors(const Family& family, RawTensors raw_tensors, Description& model) {
    if (model.take_special) SKIFF_TRY(model.take_special(raw_tensors, model));
    const std::optional<HeadPlace> place = model.head;
    RawTensors head = place ? take_head(raw_tensors, *place, family.prefix, model.layers) : RawTensors();
    SKIFF_TRY(convert_layers(family, raw_tensors, model.layers, model));
    if (place && !head.empty()) add_head(family, std::move(head), *place, model);
    return settle_output(model);
}

// In the download cache the folder is models--OWNER--NAME/snapshots/COMMIT.
std::string model_name(const std::string& folder) {
    std::error_code ignored;
    const fs::path path = fs::canonical(folder, ignored);
    const std::string repository = path.parent_path().parent_path().filename();
    const bool in_cache = path.parent_path().filename() == "snapshots" && repository.starts_with("models--");
    return in_cache ? repository.substr(repository.rfind("--") + 2) : path.filename().string();
}

Error explain_missing_config(const std::string& folder) {
    std::error_code error;
    for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
        if (at->path().extension() == ".gguf")
            return fail("{} is a folder without config.json; name a GGUF file in it, such as {}", folder,
                        at->path().string());
    }
    return fail("{} is a folder without config.json, so not a Hugging Face model", folder);
}

}  // namespace

Result<gguf::Contents> read_folder(const std::string& folder) {
    const std::string config_path = fs::path(folder) / "config.json";
    if (std::error_code error; !fs::exists(config_path, error) && !error) return explain_missing_config(folder);
    SKIFF_ASSIGN(const Config whole, Config::read(config_path));
    const Config config = is_multimodal(whole) ? whole.section("text_config") : whole;
    SKIFF_ASSIGN(const Family family, find_family(config, folder));

    Description model = {.architecture = family.architecture};
    model.metadata.set("general.architecture", family.architecture);
    model.metadata.set("general.name", model_name(folder));
    for (const char* key : {"quantization_config", "quantization"}) {
        if (!whole.has(key) ||
            (family.model_type == "gpt_oss" && whole.section(key).text("quant_method", "") == "mxfp4"))
            continue;
        config.report(fail("{} is not supported; use a GGUF, or the unquantized model", key));
    }
    family.describe(config, model);
    model.tied_embeddings = model.tied_embeddings || whole.flag("tie_word_embeddings", false);
    SKIFF_TRY(config.status());
    SKIFF_TRY(describe_pooling(folder, config, model));

    SKIFF_ASSIGN(RawTensors raw_tensors, read_safetensors(folder));
    if (is_multimodal(whole)) raw_tensors = language_tensors(raw_tensors);
    if (const Status added = add_tensors(family, std::move(raw_tensors), model); !added)
        return added.error().within(folder);
    return gguf::Contents{std::move(model.metadata), std::move(model.tensors)};
}

}  // namespace skiff::hf
