#include <pwd.h>
#include <unistd.h>

#include "base/log.h"
#include "base/strings.h"
#include "base/text_file.h"
#include "hub/hub.h"

namespace skiff {
namespace {

std::optional<std::string> first_set(std::initializer_list<const char*> names) {
    for (const char* name : names) {
        if (auto value = environment(name)) return value;
    }
    return std::nullopt;
}

bool is_true(const std::optional<std::string>& value) {
    const std::string word = to_lower_ascii(value.value_or(""));
    return word == "1" || word == "on" || word == "yes" || word == "true";
}

std::string expand_home(const std::string& path) {
    if (path != "~" && !path.starts_with("~/")) return path;
    if (const auto home = environment("HOME")) return *home + path.substr(1);
    const passwd* user = getpwuid(getuid());
    return user ? user->pw_dir + path.substr(1) : path;
}

std::string find_token(const std::string& home) {
    if (is_true(environment("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return "";
    if (const auto token = first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})) return std::string(trim(*token));
    const std::string path = expand_home(environment("HF_TOKEN_PATH").value_or(home + "/token"));
    if (access(path.c_str(), F_OK) != 0) return "";
    const Result<std::string> saved = read_text_file(path);
    if (!saved) log_message(LogLevel::warning, "the Hugging Face token is not used: {}", saved.error().message);
    return saved ? std::string(trim(*saved)) : "";
}

}  // namespace

HubOptions HubOptions::from_environment() {
    const std::string home =
        environment("HF_HOME").value_or(environment("XDG_CACHE_HOME").value_or("~/.cache") + "/huggingface");
    return {.endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co"),
            .cache = expand_home(first_set({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}).value_or(home + "/hub")),
            .token = find_token(home),
            .ca_file = first_set({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}).value_or(""),
            .ca_folder = environment("SSL_CERT_DIR").value_or(""),
            .offline = is_true(first_set({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})),
            .show_progress = !is_true(environment("HF_HUB_DISABLE_PROGRESS_BARS"))};
}

}  // namespace skiff
