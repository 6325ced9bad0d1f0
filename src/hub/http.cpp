#include "hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <thread>

#include "base/log.h"
#include "base/strings.h"

namespace skiff::hub {
namespace {

constexpr int max_redirects = 10;
constexpr int max_failures = 5;
constexpr int max_retry_after_seconds = 60;
constexpr long connect_seconds = 10, stall_seconds = 60;

using Url = std::unique_ptr<CURLU, decltype(&curl_url_cleanup)>;

std::string url_part(const Url& url, CURLUPart which) {
    char* text = nullptr;
    if (curl_url_get(url.get(), which, &text, which == CURLUPART_PORT ? CURLU_DEFAULT_PORT : 0) != CURLUE_OK) return "";
    std::string part = text;
    curl_free(text);
    return part;
}

// "https://host:443". Messages show this much of an address, since the rest may hold a signature.
Result<std::string> origin_of(const std::string& address) {
    const Url url(curl_url(), curl_url_cleanup);
    const bool parsed = curl_url_set(url.get(), CURLUPART_URL, address.c_str(), 0) == CURLUE_OK;
    const std::string scheme = url_part(url, CURLUPART_SCHEME);
    if (!parsed || (scheme != "http" && scheme != "https"))
        return fail("\"{}\" is not an http or https address", printable(address.substr(0, address.find('?'))));
    return fmt::format("{}://{}:{}", scheme, to_lower_ascii(url_part(url, CURLUPART_HOST)),
                       url_part(url, CURLUPART_PORT));
}

bool is_success(long status) { return status / 100 == 2; }

bool is_transient(CURLcode code) {
    constexpr std::array codes = {CURLE_COULDNT_CONNECT, CURLE_COULDNT_RESOLVE_HOST, CURLE_OPERATION_TIMEDOUT,
                                  CURLE_PARTIAL_FILE,    CURLE_GOT_NOTHING,          CURLE_SEND_ERROR,
                                  CURLE_RECV_ERROR,      CURLE_SSL_CONNECT_ERROR,    CURLE_HTTP2,
                                  CURLE_HTTP2_STREAM};
    return std::ranges::find(codes, code) != codes.end();
}

struct Transfer {
    CURL* handle;
    const BodySink& sink;
    Response response;
    size_t ignored_bytes = 0;
};

size_t on_header(char* data, size_t, size_t size, void* context) {
    Transfer& transfer = *static_cast<Transfer*>(context);
    std::string_view line(data, size);
    line = line.substr(0, line.find_last_not_of(" \t\r\n") + 1);
    if (line.starts_with("HTTP/")) transfer.response.headers.clear();
    if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
        const size_t value = std::min(line.size(), line.find_first_not_of(" \t", colon + 1));
        std::string& field = transfer.response.headers[to_lower_ascii(line.substr(0, colon))];
        field.append(field.empty() ? "" : ", ").append(line.substr(value));
    }
    curl_easy_getinfo(transfer.handle, CURLINFO_RESPONSE_CODE, &transfer.response.status);
    return size;
}

size_t on_body(char* data, size_t, size_t size, void* context) {
    Transfer& transfer = *static_cast<Transfer*>(context);
    if (!is_success(transfer.response.status)) return (transfer.ignored_bytes += size) < 1 << 20 ? size : 0;
    const Status taken = transfer.sink(transfer.response, {data, size});
    if (!taken) transfer.response.failure = taken.error();
    return taken ? size : 0;
}

int on_progress(void* options, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return static_cast<const HubOptions*>(options)->stopped();
}

}  // namespace

std::string Response::header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
}

Result<HttpClient> HttpClient::create(const HubOptions& options) {
    static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
    HttpClient client;
    client.options_ = options;
    while (client.options_.endpoint.ends_with('/')) client.options_.endpoint.pop_back();
    const auto origin = origin_of(client.endpoint());
    if (!origin) return origin.error().within("HF_ENDPOINT");
    client.origin_ = *origin;
    if (std::ranges::any_of(options.token, [](unsigned char c) { return c <= ' ' || c > '~'; }))
        return fail("the Hugging Face token has a space or another character that no token has; check HF_TOKEN");
    if (started == CURLE_OK) client.handle_.reset(curl_easy_init(), curl_easy_cleanup);
    if (!client.handle_) return fail("libcurl failed to start");
    return client;
}

Response HttpClient::get_one_hop(const std::string& url, bool with_token, int64_t first_byte, const BodySink& sink) {
    CURL* handle = handle_.get();
    Transfer transfer = {handle, sink, {.url = url}};
    const std::string authorization = "Authorization: Bearer " + options_.token;
    const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(
        with_token ? curl_slist_append(nullptr, authorization.c_str()) : nullptr, curl_slist_free_all);
    std::array<char, CURL_ERROR_SIZE> detail = {};

    curl_easy_reset(handle);  // keeps open connections
    curl_easy_setopt(handle, CURLOPT_URL, url.c_str());
    curl_easy_setopt(handle, CURLOPT_USERAGENT, "skiff");
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers.get());
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, connect_seconds);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, stall_seconds);
    curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, detail.data());
    curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(handle, CURLOPT_HEADERDATA, &transfer);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer);
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(handle, CURLOPT_XFERINFODATA, &options_);
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    if (first_byte > 0) curl_easy_setopt(handle, CURLOPT_RANGE, fmt::format("{}-", first_byte).c_str());
    if (!options_.ca_file.empty()) curl_easy_setopt(handle, CURLOPT_CAINFO, options_.ca_file.c_str());
    if (!options_.ca_folder.empty()) curl_easy_setopt(handle, CURLOPT_CAPATH, options_.ca_folder.c_str());
    const CURLcode code = curl_easy_perform(handle);
    curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, nullptr);

    Response& response = transfer.response;
    // A refusal counts even when its body is cut. libcurl gives a redirect's target only if all of it arrived.
    if (code != CURLE_OK && !response.failure && response.status < 400) {
        response.failure = fail("the connection to {} failed: {}", *origin_of(url),
                                printable(detail[0] ? detail.data() : curl_easy_strerror(code), detail.size()));
        response.transient = is_transient(code);
    }
    return response;
}

// Redirects are followed here, not by libcurl, so that one visible rule decides who sees the token.
Response HttpClient::get(const std::string& url, int64_t first_byte, const BodySink& sink) {
    std::string address = url;
    for (int hop = 0; hop <= max_redirects; hop++) {
        const auto origin = origin_of(address);
        if (!origin) return {.failure = origin.error().within("the server sent us elsewhere")};
        if (origin_.starts_with("https:") && !origin->starts_with("https:"))
            return {.failure = fail("the server sent us to {}, which is not encrypted", *origin)};
        const bool to_hub = *origin == origin_;
        Response response = get_one_hop(address, to_hub && !options_.token.empty(), first_byte, sink);
        if (response.failure || is_success(response.status)) return response;

        char* target = nullptr;
        curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &target);
        if (!target) {
            response.failure = explain_status(response, to_hub);
            response.transient = response.status == 408 || response.status == 429 || response.status >= 500;
            return response;
        }
        address = target;
    }
    return {.failure = fail("the server redirected more than {} times", max_redirects)};
}

Error HttpClient::explain_status(const Response& response, bool from_hub) const {
    std::string message = fmt::format("{} answered HTTP {}", *origin_of(response.url), response.status);
    if (const std::string reason = response.header("x-error-message"); !reason.empty())
        message += fmt::format(" ({})", printable(reason, 300));
    if (!from_hub) return {message};
    if (response.status == 401 && options_.token.empty())
        return fail("{}: check the name; if the model is private or gated, set HF_TOKEN", message);
    if (response.status == 401) return fail("{}: check the name, and that the token (HF_TOKEN) is valid", message);
    if (response.status == 403)
        return fail(
            "{}: if the model is gated, ask for access on its page, and set HF_TOKEN to a token that may read it",
            message);
    if (response.status == 404)
        return fail("{}: check the name; if the model is private, set HF_TOKEN to a token that may read it", message);
    if (response.status == 429) return fail("{}: too many requests; wait, or set HF_TOKEN for a higher limit", message);
    return {message};
}

bool HttpClient::wait_to_retry(const Response& response, int failures) const {
    if (!response.transient || failures >= max_failures) return false;
    const std::string asked = response.header("retry-after");
    int asked_seconds = 0;
    std::from_chars(asked.data(), asked.data() + asked.size(), asked_seconds);
    if (asked_seconds > max_retry_after_seconds) return false;
    log_message(LogLevel::warning, "{}; trying again", response.failure->message);
    std::chrono::milliseconds left = std::max<std::chrono::milliseconds>(
        options_.first_retry_delay * (1 << (failures - 1)), std::chrono::seconds(asked_seconds));
    for (; left.count() > 0; left -= stop_check_period) {
        if (options_.stopped()) return false;
        std::this_thread::sleep_for(std::min(left, stop_check_period));
    }
    return true;
}

std::string escape_url_path(std::string_view path) {
    std::string escaped;
    for (const char c : path) {
        const bool plain = (c >= '-' && c <= '9') || (c >= 'A' && c <= 'Z') || (c >= 'a' && c <= 'z') || c == '_';
        escaped += plain ? std::string(1, c) : fmt::format("%{:02X}", static_cast<uint8_t>(c));
    }
    return escaped;
}

std::string next_page(const Response& response) {
    const std::string links = response.header("link");
    const size_t relation = std::min(links.find("rel=\"next\""), links.find("rel=next"));
    const size_t open = links.rfind('<', relation), close = links.find('>', open);
    if (relation == std::string::npos || close == std::string::npos) return "";
    const std::string target = links.substr(open + 1, close - open - 1);
    const Url url(curl_url(), curl_url_cleanup);
    const bool resolved = curl_url_set(url.get(), CURLUPART_URL, response.url.c_str(), 0) == CURLUE_OK &&
                          curl_url_set(url.get(), CURLUPART_URL, target.c_str(), 0) == CURLUE_OK;
    return resolved ? url_part(url, CURLUPART_URL) : target;
}

}  // namespace skiff::hub
