// One request, as a route sees it.
#pragma once

#include "server/embedding_queue.h"
#include "server/http.h"
#include "server/json.h"
#include "server/scheduler.h"
#include "server/served_model.h"

namespace skiff::server {

// Each has its own shape of errors.
enum class Api { openai, anthropic, ollama, llama };

struct ApiError {
    int status = 400;
    std::string message;
    bool context_exceeded = false;
};

Json error_body(Api api, const ApiError& error);
HttpResponse error_response(Api api, const ApiError& error);
HttpResponse json_response(const Json& body, int status = 200);
ApiError queue_is_full();

// A server either generates or embeds.
struct Service {
    ServedModel model;
    Engine* engine = nullptr;  // only for tasks that the scheduler runs
    Scheduler* scheduler = nullptr;
    EmbeddingQueue* embeddings = nullptr;
};

struct Call {
    Call(const Service& served, std::shared_ptr<Exchange> opened, Api dialect, Json parsed)
        : service(served), model(served.model), exchange(std::move(opened)), api(dialect), json(std::move(parsed)) {}
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;

    // Both answer the request, and succeed.
    Status reply(const Json& answer) const;
    Status refuse(const ApiError& error) const;

    const Service& service;
    const ServedModel& model;
    std::shared_ptr<Exchange> exchange;
    Api api;
    Json json;
    Status fields;  // the first fault that `body` found
    Field body{json, fields};
};

// An error becomes a 400.
using RouteFunction = Status (*)(Call& call);

// Letters and digits after the prefix.
std::string random_id(std::string_view prefix);
int64_t unix_time();
std::string iso_time(int64_t unix_time);

}  // namespace skiff::server
