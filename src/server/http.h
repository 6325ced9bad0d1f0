// An HTTP/1.1 server with streamed responses. Boost.Beast stays behind this interface, since it compiles slowly.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/result.h"

namespace skiff::server {

constexpr size_t max_header_bytes = 32 << 10;
constexpr size_t max_body_bytes = 32 << 20;

using Headers = std::vector<std::pair<std::string, std::string>>;

struct HttpRequest {
    std::string method;  // GET stands for HEAD too
    std::string path;
    std::string query;  // after the question mark
    Headers headers;    // the names in lower case
    std::string body;

    std::optional<std::string_view> header(std::string_view name) const {
        for (const auto& [key, value] : headers)
            if (key == name) return value;
        return std::nullopt;
    }
};

struct HttpResponse {
    int status = 200;
    std::string content_type;
    std::string body;
    Headers headers;
};

// One request and the way back to its client. Any thread may use it. Once the client has left, output is dropped.
class Exchange {
public:
    virtual ~Exchange() = default;

    virtual const HttpRequest& request() const = 0;

    virtual void respond(HttpResponse response) = 0;
    // Or a stream, whose first part is the response's body. Long silences are broken by `heartbeat`, unless it is
    // empty.
    virtual void begin(HttpResponse response, std::string heartbeat) = 0;
    virtual void write(std::string part) = 0;
    virtual void end() = 0;

    // Calls this on the network thread if the client leaves, or has left, before the response is complete.
    virtual void on_abandon(std::function<void()> callback) = 0;
};

// All but handle() run on the network thread.
class HttpHandler {
public:
    virtual ~HttpHandler() = default;

    // Sees a request before its body is read, and may answer it at once.
    virtual std::optional<HttpResponse> screen(const HttpRequest& request) = 0;
    // Runs on a worker if there is a body, and must otherwise be quick. It may answer later.
    virtual void handle(std::shared_ptr<Exchange> exchange) = 0;
    // Words one of the server's own refusals. The request may be incomplete.
    virtual HttpResponse refusal(const HttpRequest& request, int status, std::string message) = 0;
    // Those that every response to the request carries.
    virtual Headers common_headers(const HttpRequest& request) = 0;
};

struct HttpOptions {
    std::string host = "127.0.0.1";
    int port = 8080;  // 0 takes any free one
    // For a whole request to arrive, and for a client to take more of a response.
    int timeout_seconds = 600;
    int workers = 4;
    // Of the requests that are arriving or being answered.
    size_t max_total_body_bytes = 1 << 30;
};

class HttpServer {
public:
    // Listens, but takes no connection before start().
    static Result<std::unique_ptr<HttpServer>> listen(const HttpOptions& options);
    virtual ~HttpServer() = default;

    virtual int port() const = 0;
    virtual std::string url() const = 0;
    virtual bool on_loopback() const = 0;

    virtual void start(HttpHandler& handler) = 0;
    // Runs tasks on the network thread, in order. After drain() they are dropped.
    virtual void post(std::function<void()> task) = 0;
    // Takes no more requests, and returns when those that have begun are answered. The handler is then no longer used.
    virtual void drain() = 0;
};

}  // namespace skiff::server
