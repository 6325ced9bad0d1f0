#include "gguf/hf/pooling.h"

#include <algorithm>
#include <filesystem>

#include "base/strings.h"
#include "gguf/pooling.h"

namespace skiff::hf {
namespace {

namespace fs = std::filesystem;

// Older files have a flag for each mode, and newer ones its name.
struct Mode {
    const char* flag;
    std::string_view name;
    std::optional<Pooling> pooling;
};

constexpr Mode modes[] = {
    {"pooling_mode_mean_tokens", "mean", Pooling::mean},           {"pooling_mode_cls_token", "cls", Pooling::cls},
    {"pooling_mode_lasttoken", "lasttoken", Pooling::last},        {"pooling_mode_max_tokens", "max"},
    {"pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"}, {"pooling_mode_weightedmean_tokens", "weightedmean"},
};

Result<Pooling> read_pooling(const std::string& path) {
    SKIFF_ASSIGN(const Config config, Config::read(path));
    const std::string name = config.text("pooling_mode", "");
    std::vector<Mode> chosen;
    for (const Mode& mode : modes)
        if (name.empty() ? config.flag(mode.flag, false) : name == mode.name) chosen.push_back(mode);
    if (chosen.size() != 1)
        config.report(fail("there should be one known pooling mode, but there are {}", chosen.size()));
    else if (!chosen[0].pooling)
        config.report(fail("the pooling mode {} is not supported", chosen[0].name));
    SKIFF_TRY(config.status());
    return *chosen[0].pooling;
}

Status describe_modules(const fs::path& list, Description& model) {
    SKIFF_ASSIGN(const std::vector<Config> modules, Config::read_list(list));
    bool normalizes = false;
    for (const Config& module : modules) {
        const std::string type = module.text("type"), kind = type.substr(type.rfind('.') + 1);
        const std::string path = module.text("path");
        if (kind != "Transformer" && kind != "Pooling" && kind != "Normalize") module.refuse("type");
        if (path.find('/') != std::string::npos || path == "..") module.refuse("path");
        SKIFF_TRY(module.status());
        normalizes |= kind == "Normalize";
        if (kind != "Pooling") continue;
        SKIFF_ASSIGN(const Pooling pooling, read_pooling(list.parent_path() / path / "config.json"));
        model.set("pooling_type", static_cast<uint32_t>(pooling));
        model.may_lack_output = true;
    }
    model.set("pooling_normalize", normalizes);
    return {};
}

void describe_classifier(const Config& config, Description& model) {
    const Config names = config.section("id2label");
    std::vector<std::string> labels;
    for (std::string id = "0"; names.has(id.c_str()); id = std::to_string(labels.size()))
        labels.push_back(names.text(id.c_str()));
    if (!labels.empty()) model.set("classifier.output_labels", labels);
    model.set("pooling_type", static_cast<uint32_t>(Pooling::rank));
    model.may_lack_output = true;
}

}  // namespace

Status describe_pooling(const std::string& folder, const Config& config, Description& model) {
    for (const std::string& name : config.texts("architectures")) {
        if (name.ends_with("ForSequenceClassification")) describe_classifier(config, model);
        // Its head has the same names, and would pass for one that scores whole texts.
        if (name.ends_with("ForTokenClassification")) config.report(fail("{} is not supported", printable(name)));
        if (name.ends_with("Model") && !name.ends_with("LMHeadModel")) model.may_lack_output = true;
    }
    SKIFF_TRY(config.status());
    const fs::path list = fs::path(folder) / "modules.json";
    std::error_code ignored;
    return fs::exists(list, ignored) ? describe_modules(list, model) : Status();
}

}  // namespace skiff::hf
