// Who may use the server: keys, and the sites whose pages a browser may let in.
#pragma once

#include <string>
#include <vector>

#include "server/http.h"

namespace skiff::server {

struct Guard {
    std::vector<std::string> keys;
    // Besides the server's own. "localhost" stands for this machine's pages and apps, and "*" for all.
    std::vector<std::string> origins = {"localhost"};
    bool on_loopback = true;

    Status check_site(const HttpRequest& request) const;
    Status check_key(const HttpRequest& request) const;
};

}  // namespace skiff::server
