#include "cli/environment.h"

#include <cctype>

#include "base/strings.h"

namespace skiff::cli {
namespace {

std::string variable_for(std::string_view flag) {
    constexpr std::pair<std::string_view, const char*> irregular[] = {
        {"--api-key", "LLAMA_API_KEY"},
        {"--batch-size", "LLAMA_ARG_BATCH"},
        {"--ubatch-size", "LLAMA_ARG_UBATCH"},
        {"--parallel", "LLAMA_ARG_N_PARALLEL"},
        {"--reasoning-format", "LLAMA_ARG_THINK"},
        {"--hf-repo-draft", "LLAMA_ARG_SPEC_DRAFT_HF_REPO"},
        {"--cache-type-k-draft", "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K"},
        {"--cache-type-v-draft", "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V"}};
    for (const auto& [name, variable] : irregular)
        if (name == flag) return variable;
    std::string variable = "LLAMA_ARG_";
    for (const char letter : flag.substr(2)) variable += letter == '-' ? '_' : static_cast<char>(std::toupper(letter));
    return variable;
}

// A toggle is set if its variable is `wanted`.
Status set_from(const Flag& flag, const std::string& variable, bool wanted) {
    const std::optional<std::string> value = environment(variable.c_str());
    if (!value) return {};
    if (flag.kind == Flag::Kind::toggle) {
        const Result<std::optional<bool>> on = parse_switch(*value);
        if (!on) return on.error().within(variable);
        if (*on != wanted) return {};
    }
    if (const Status status = flag.set(*value); !status) return status.error().within(variable);
    return {};
}

}  // namespace

Status read_environment(const Flags& flags) {
    for (const Flag& flag : flags.all()) {
        for (const std::string& name : flag.names) {
            if (!name.starts_with("--")) continue;
            SKIFF_TRY(set_from(flag, variable_for(name), true));
            if (name.starts_with("--no-")) SKIFF_TRY(set_from(flag, variable_for("--" + name.substr(5)), false));
        }
    }
    return {};
}

}  // namespace skiff::cli
