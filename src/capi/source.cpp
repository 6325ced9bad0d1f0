#include "capi/source.h"

#include <filesystem>

#include "base/strings.h"
#include "hub/hub.h"

namespace skiff::capi {
namespace {

// A mistyped path should be reported as that, and not be sent to the hub.
bool names_a_repository(const std::string& source) {
    std::error_code ignored;
    const std::string name = to_lower_ascii(source.substr(0, source.find(':')));
    return !std::filesystem::exists(source, ignored) && std::ranges::count(name, '/') == 1 &&
           name.find_first_of("/.~") != 0 && !name.ends_with('/') && !name.ends_with(".gguf") &&
           !name.ends_with(".safetensors");
}

}  // namespace

Result<std::string> locate_source(const std::string& source, bool offline, StopCheck& should_stop) {
    if (!names_a_repository(source)) return source;
    HubOptions options = HubOptions::from_environment();
    options.offline |= offline;
    options.should_stop = std::ref(should_stop);
    return fetch_model(source, options);
}

}  // namespace skiff::capi
