// GET requests to the hub and to wherever it redirects them.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "hub/hub.h"

namespace skiff::hub {

constexpr std::chrono::milliseconds stop_check_period{50};  // of HubOptions::should_stop, while waiting

struct Response {
    std::string url;  // after redirects
    long status = 0;
    std::map<std::string, std::string> headers;  // names in lower case
    std::optional<Error> failure;                // set unless a 2xx answer arrived whole
    bool transient = false;                      // trying again may help

    std::string header(const std::string& name) const;
};

// Takes the body of a 2xx answer piece by piece. An error ends the transfer.
using BodySink = std::function<Status(const Response&, std::string_view)>;

// The token goes only to the endpoint's own scheme, host and port.
class HttpClient {
public:
    static Result<HttpClient> create(const HubOptions& options);

    const std::string& endpoint() const { return options_.endpoint; }

    // One attempt, which follows redirects. A `first_byte` above 0 asks for a range.
    Response get(const std::string& url, int64_t first_byte, const BodySink& sink);

    // Waits after the n-th failure in a row and returns true, or returns false if it is time to give up.
    bool wait_to_retry(const Response& response, int failures) const;

private:
    Response get_one_hop(const std::string& url, bool with_token, int64_t first_byte, const BodySink& sink);
    Error explain_status(const Response& response, bool from_hub) const;

    HubOptions options_;
    std::string origin_;
    std::shared_ptr<void> handle_;
};

std::string escape_url_path(std::string_view path);

// The address of the next page in a Link header, or "" on the last page.
std::string next_page(const Response& response);

}  // namespace skiff::hub
