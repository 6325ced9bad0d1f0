#include "server/call.h"

#include <ctime>
#include <random>

namespace skiff::server {
namespace {

const char* error_type(Api api, const ApiError& error) {
    const bool anthropic = api == Api::anthropic;
    if (error.context_exceeded && api == Api::llama) return "exceed_context_size_error";
    switch (error.status) {
        case 401: return "authentication_error";
        case 403: return "permission_error";
        case 404: return "not_found_error";
        case 413: return anthropic ? "request_too_large" : "invalid_request_error";
        case 429: return "rate_limit_error";
        case 500: return anthropic ? "api_error" : "server_error";
        case 501: return anthropic ? "api_error" : "not_supported_error";
        case 503: return anthropic ? "overloaded_error" : "unavailable_error";
        default: return "invalid_request_error";
    }
}

Json openai_code(const ApiError& error) {
    if (error.context_exceeded) return "context_length_exceeded";
    if (error.status == 401) return "invalid_api_key";
    if (error.status == 429) return "rate_limit_exceeded";
    return nullptr;
}

}  // namespace

Json error_body(Api api, const ApiError& error) {
    if (api == Api::ollama) return {{"error", error.message}};
    Json details = {{"type", error_type(api, error)}, {"message", error.message}};
    if (api == Api::anthropic) return {{"type", "error"}, {"error", details}};
    if (api == Api::openai) details["param"] = nullptr;
    details["code"] = api == Api::openai ? openai_code(error) : Json(error.status);
    return {{"error", details}};
}

HttpResponse json_response(const Json& body, int status) {
    return {status, "application/json; charset=utf-8", compact_json(body)};
}

HttpResponse error_response(Api api, const ApiError& error) {
    HttpResponse response = json_response(error_body(api, error), error.status);
    if (error.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
    if (error.status == 429 || error.status == 503) response.headers.emplace_back("Retry-After", "1");
    if (error.status == 501) response.headers.emplace_back("X-Should-Retry", "false");
    return response;
}

ApiError queue_is_full() { return {429, "the queue is full: try again later, or raise --max-queue"}; }

Status Call::reply(const Json& answer) const {
    exchange->respond(json_response(answer));
    return {};
}

Status Call::refuse(const ApiError& error) const {
    exchange->respond(error_response(api, error));
    return {};
}

std::string random_id(std::string_view prefix) {
    thread_local std::mt19937_64 random(uint64_t{std::random_device()()} << 32 | std::random_device()());
    return fmt::format("{}{:016x}{:016x}", prefix, random(), random());
}

int64_t unix_time() { return std::time(nullptr); }

std::string iso_time(int64_t unix_time) {
    const std::time_t time = unix_time;
    std::tm parts = {};
    std::array<char, 32> text = {};
    return {text.data(), std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&time, &parts))};
}

}  // namespace skiff::server
