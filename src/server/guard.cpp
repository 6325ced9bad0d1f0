#include "server/guard.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>

#include <algorithm>

#include "base/strings.h"

namespace skiff::server {
namespace {

std::string_view without_scheme(std::string_view origin) {
    const size_t mark = origin.find("://");
    return mark == std::string_view::npos ? origin : origin.substr(mark + 3);
}

std::string without_port(std::string_view host) {
    return std::string(host.starts_with('[') ? host.substr(1, host.find(']') - 1) : host.substr(0, host.find(':')));
}

bool is_ip_address(const std::string& name) {
    in6_addr address = {};
    return inet_pton(AF_INET, name.c_str(), &address) == 1 || inet_pton(AF_INET6, name.c_str(), &address) == 1;
}

bool is_this_machine(const std::string& name) {
    return name == "localhost" || name.ends_with(".localhost") || name == "::1" ||
           (name.starts_with("127.") && is_ip_address(name));
}

bool origin_matches(std::string_view allowed, std::string_view origin) {
    if (allowed != "localhost") return allowed == "*" || allowed == origin;
    for (const char* desktop_app : {"app://", "tauri://", "vscode-file://", "vscode-webview://"})
        if (origin.starts_with(desktop_app)) return true;
    return is_this_machine(without_port(without_scheme(origin)));
}

}  // namespace

Status Guard::check_site(const HttpRequest& request) const {
    const std::string host = to_lower_ascii(request.header("host").value_or("localhost")), name = without_port(host);
    // A site can point its own name at this machine, and its pages then count as the server's. They still lack the key.
    const auto names_host = [&](const std::string& allowed) {
        return allowed == "*" || without_port(without_scheme(allowed)) == name;
    };
    if (on_loopback && keys.empty() && !is_this_machine(name) && !is_ip_address(name) &&
        std::ranges::none_of(origins, names_host))
        return fail("the host '{}' is not this machine: list it in --cors-origins, or set --api-key", printable(host));

    if (!request.header("origin")) return {};
    const std::string origin = to_lower_ascii(*request.header("origin"));
    const auto matches = [&](const std::string& allowed) { return origin_matches(allowed, origin); };
    if (without_scheme(origin) == host || std::ranges::any_of(origins, matches)) return {};
    return fail("pages of '{}' may not use this server: list that origin in --cors-origins", printable(origin));
}

Status Guard::check_key(const HttpRequest& request) const {
    if (keys.empty()) return {};
    constexpr std::string_view scheme = "bearer ";
    std::string_view bearer = request.header("authorization").value_or("");
    if (to_lower_ascii(bearer).starts_with(scheme)) bearer.remove_prefix(scheme.size());
    const std::string_view plain = request.header("x-api-key").value_or("");
    if (bearer.empty() && plain.empty()) return fail("an API key is needed, as a bearer token or in x-api-key");
    for (const std::string_view given : {bearer, plain}) {
        for (const std::string& key : keys)
            if (given.size() == key.size() && CRYPTO_memcmp(given.data(), key.data(), key.size()) == 0) return {};
    }
    return fail("the API key is wrong");
}

}  // namespace skiff::server
