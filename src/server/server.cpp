#include "server/server.h"

#include <atomic>

#include "base/strings.h"
#include "server/api/routes.h"
#include "server/page.h"

namespace skiff::server {
namespace {

enum class Needs { nothing, key, engine, embedder };  // the last two need the key too

struct Route {
    std::string_view method;
    std::string_view path;  // one that ends in a slash takes any ending
    Api api;
    Needs needs;
    RouteFunction function;
};

// Those under /v1 also answer without it, as in llama-server, unless that is another route.
constexpr Route routes[] = {
    {"POST", "/v1/chat/completions", Api::openai, Needs::engine, openai_chat},
    {"POST", "/v1/completions", Api::openai, Needs::engine, openai_completion},
    {"POST", "/v1/responses", Api::openai, Needs::engine, openai_response},
    {"POST", "/v1/embeddings", Api::openai, Needs::embedder, openai_embeddings},
    {"GET", "/v1/models", Api::openai, Needs::key, openai_models},
    {"GET", "/v1/models/", Api::openai, Needs::key, openai_model},

    {"POST", "/v1/messages", Api::anthropic, Needs::engine, anthropic_message},
    {"POST", "/v1/messages/count_tokens", Api::anthropic, Needs::engine, anthropic_count_tokens},

    {"POST", "/api/chat", Api::ollama, Needs::engine, ollama_chat},
    {"POST", "/api/generate", Api::ollama, Needs::engine, ollama_generate},
    {"POST", "/api/embed", Api::ollama, Needs::embedder, ollama_embed},
    {"POST", "/api/embeddings", Api::ollama, Needs::embedder, ollama_embedding},
    {"GET", "/api/tags", Api::ollama, Needs::key, ollama_tags},
    {"GET", "/api/ps", Api::ollama, Needs::key, ollama_tags},
    {"POST", "/api/show", Api::ollama, Needs::key, ollama_show},
    {"GET", "/api/version", Api::ollama, Needs::key, ollama_version},

    {"POST", "/completion", Api::llama, Needs::engine, llama_completion},
    {"POST", "/completions", Api::llama, Needs::engine, llama_completion},
    {"POST", "/infill", Api::llama, Needs::engine, llama_infill},
    {"POST", "/tokenize", Api::llama, Needs::key, llama_tokenize},
    {"POST", "/detokenize", Api::llama, Needs::key, llama_detokenize},
    {"POST", "/apply-template", Api::llama, Needs::key, llama_apply_template},
    {"POST", "/embedding", Api::llama, Needs::embedder, llama_embedding},
    {"POST", "/embeddings", Api::llama, Needs::embedder, llama_embedding},
    {"POST", "/v1/rerank", Api::llama, Needs::embedder, llama_rerank},
    {"POST", "/v1/reranking", Api::llama, Needs::embedder, llama_rerank},
    {"GET", "/v1/health", Api::llama, Needs::nothing, show_health},
    {"GET", "/props", Api::llama, Needs::key, show_properties},
    {"GET", "/metrics", Api::llama, Needs::key, show_metrics},
    {"GET", "/slots", Api::llama, Needs::engine, show_slots},
    {"POST", "/slots/", Api::llama, Needs::engine, change_slot},
};

const Route* find_route(const std::string& path) {
    for (const std::string& tried : {path, "/v1" + path}) {
        for (const Route& route : routes)
            if (route.path.ends_with('/') ? tried.starts_with(route.path) : tried == route.path) return &route;
    }
    return nullptr;
}

Api api_of(const HttpRequest& request) {
    if (request.header("anthropic-version")) return Api::anthropic;
    if (const Route* route = find_route(request.path)) return route->api;
    return request.path.starts_with("/api/") ? Api::ollama : Api::openai;
}

std::optional<HttpResponse> page_response(std::string_view path) {
    const std::string_view name = path == "/" ? "index.html" : path.substr(path.starts_with('/') ? 1 : 0);
    const auto file = std::ranges::find(page_files(), name, &PageFile::name);
    if (file == page_files().end()) return std::nullopt;
    const char* type = name.ends_with(".js") ? "javascript" : name.ends_with(".css") ? "css" : "html";
    // The page builds no HTML from text. This keeps it so, and keeps other sites from framing it.
    const char* policy =
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
    return HttpResponse{200, fmt::format("text/{}; charset=utf-8", type), std::string(file->text),
                        Headers{{"Content-Security-Policy", policy}, {"Referrer-Policy", "no-referrer"}}};
}

HttpResponse preflight_response(const HttpRequest& request) {
    return {.status = 204,
            .headers = {{"Access-Control-Allow-Methods", "GET, POST"},
                        {"Access-Control-Allow-Headers",
                         std::string(request.header("access-control-request-headers").value_or("*"))},
                        {"Access-Control-Max-Age", "600"}}};
}

class EngineGenerator : public Generator {
public:
    explicit EngineGenerator(Engine& engine) : engine_(engine) {}

    Result<RequestId> submit(Request request) override { return engine_.submit(std::move(request)); }
    void cancel(RequestId request) override { engine_.cancel(request); }
    std::vector<Event> step() override { return engine_.step(); }
    bool idle() const override { return engine_.idle(); }
    EngineLoad load() const override {
        return {engine_.progress(), engine_.context().cache().used_pages() * page_tokens, engine_.preemptions(),
                engine_.spill_counts()};
    }

private:
    Engine& engine_;
};

class RoutingServer : public Server, public HttpHandler {
public:
    RoutingServer(ServerOptions options, std::unique_ptr<HttpServer> http)
        : options_(std::move(options)), http_(std::move(http)) {
        options_.guard.on_loopback = http_->on_loopback();
        http_->start(*this);
    }
    RoutingServer(const RoutingServer&) = delete;
    RoutingServer& operator=(const RoutingServer&) = delete;
    ~RoutingServer() override { http_->drain(); }

    const HttpServer& http() const override { return *http_; }

    void serve(ServedModel model, Engine& engine) override {
        prepare(std::move(model), engine.context());
        scheduler_.emplace(generator_.emplace(engine), engine.context().options().sequences, options_.queue,
                           [http = http_.get()](Scheduler::Task task) { http->post(std::move(task)); });
        service_->engine = &engine;
        service_->scheduler = &*scheduler_;
        ready_ = true;
    }

    void serve(ServedModel model, Embedder embedder) override {
        prepare(std::move(model), embedder.context());
        service_->embeddings = &embeddings_.emplace(std::move(embedder), options_.queue + 1);
        ready_ = true;
    }

    std::optional<HttpResponse> screen(const HttpRequest& request) override {
        if (const Status site = options_.guard.check_site(request); !site)
            return refusal(request, 403, site.error().message);
        if (request.method == "OPTIONS") return preflight_response(request);
        if (request.method == "GET" && options_.chat_page) {
            if (std::optional<HttpResponse> file = page_response(request.path)) return file;
        }
        const Route* route = find_route(request.path);
        if (!route) return refusal(request, 404, fmt::format("there is no route {}", printable(request.path)));
        if (const Status key = options_.guard.check_key(request); !key && route->needs != Needs::nothing)
            return refusal(request, 401, key.error().message);
        if (request.method != route->method) {
            HttpResponse response = refusal(request, 405, fmt::format("this route takes {}", route->method));
            response.headers.emplace_back("Allow", route->method);
            return response;
        }
        if (request.header("content-encoding").value_or("identity") != "identity")
            return refusal(request, 415, "compressed requests are not supported");
        if (!ready_) return refusal(request, 503, "the model is loading");
        if (route->needs == Needs::engine && !scheduler_)
            return refusal(request, 501, "this server embeds or scores texts, and generates none");
        if (route->needs == Needs::embedder && !embeddings_)
            return refusal(request, 501, "this server generates text: start one with --embeddings or --reranking");
        return std::nullopt;
    }

    void handle(std::shared_ptr<Exchange> exchange) override {
        const HttpRequest& request = exchange->request();
        const Route& route = *find_route(request.path);
        Result<Json> json = request.body.empty() ? Json::object() : parse_object(request.body, "the request");
        if (!json) return exchange->respond(refusal(request, 400, json.error().message));
        Call call(*service_, exchange, route.api, *std::move(json));
        if (const Status status = route.function(call); !status)
            exchange->respond(refusal(request, 400, (call.fields ? status : call.fields).error().message));
    }

    HttpResponse refusal(const HttpRequest& request, int status, std::string message) override {
        return error_response(api_of(request), {status, std::move(message)});
    }

    Headers common_headers(const HttpRequest& request) override {
        Headers headers = {{"Cache-Control", "no-store"}, {"X-Content-Type-Options", "nosniff"}};
        if (const auto origin = request.header("origin"); origin && options_.guard.check_site(request))
            headers.emplace_back("Access-Control-Allow-Origin", *origin);
        return headers;
    }

private:
    void prepare(ServedModel model, const Context& context) {
        model.info = context.model();
        model.options = context.options();
        model.loaded_at = unix_time();
        service_.emplace(Service{std::move(model)});
    }

    ServerOptions options_;
    std::optional<Service> service_;
    std::unique_ptr<HttpServer> http_;  // outlives the two threads, which post to it
    std::optional<EngineGenerator> generator_;
    std::optional<Scheduler> scheduler_;
    std::optional<EmbeddingQueue> embeddings_;
    std::atomic<bool> ready_ = false;
};

}  // namespace

Result<std::unique_ptr<Server>> Server::start(const ServerOptions& options) {
    SKIFF_ASSIGN(std::unique_ptr<HttpServer> http, HttpServer::listen(options.http));
    return std::unique_ptr<Server>(std::make_unique<RoutingServer>(options, std::move(http)));
}

}  // namespace skiff::server
