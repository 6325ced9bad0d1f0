// The module's one export. A request is a JSON object with a "method". Its answer is any rows of logits, and then an
// object with a "value" or an "error".
#include "base/strings.h"
#include "browser/engine/session.h"
#include "browser/platform/script.h"
#include "device/registry.h"

namespace skiff {

Backend cpu_backend();
Backend webgpu_backend();

namespace browser {
namespace {

std::unique_ptr<Session> session;

Result<Json> load(const Field& request, const Status& fields) {
    register_backend(cpu_backend());
    register_backend(webgpu_backend());
    const LazyFile source = {static_cast<uint64_t>(request["size"].integer(0, 0)), script::read_file};
    SKIFF_ASSIGN(const ModelFile file, ModelFile::open_lazy(printable(request["name"].text()), source));
    SKIFF_ASSIGN(session, Session::load(file, request, fields));
    return session->describe();
}

Status send_row(size_t /*chunk*/, std::span<float> logits) {
    script::send(std::as_bytes(logits));
    return {};
}

Result<Json> carry_out(const std::string& text) {
    SKIFF_ASSIGN(const Json json, server::parse_object(text, "the request"));
    Status fields;
    const Field request(json, fields);
    const std::string method = request["method"].text();
    if (method == "load") return load(request, fields);
    SKIFF_ASSERT(session);
    if (method == "step") return session->step();
    if (method == "tokenize") {
        const std::string given = request["text"].required().text();
        SKIFF_TRY(fields);
        SKIFF_ASSIGN(const std::vector<Token> tokens, session->tokenize(given));
        return Json(tokens);
    }
    if (method == "logits") {
        SKIFF_TRY(session->logits(request["tokens"], fields, send_row));
    } else if (method == "start") {
        SKIFF_TRY(session->start(request, fields));
    } else {
        SKIFF_ASSERT(method == "cancel");
        session->cancel();
    }
    return Json();
}

void send_json(const Json& json) {
    const std::string text = compact_json(json);
    script::send(std::as_bytes(std::span(text)));
}

}  // namespace

// After an exception the engine may be halfway through a change, so that error is "fatal".
extern "C" void answer_request() {
    try {
        const Result<Json> result = carry_out(script::take_request());
        send_json(result ? Json{{"value", *result}} : Json{{"error", result.error().message}});
    } catch (const std::bad_alloc&) {
        send_json({{"error", "out of memory: the browser gives WebAssembly no more"}, {"fatal", true}});
    } catch (const std::exception& error) {
        send_json({{"error", fmt::format("internal error: {}", error.what())}, {"fatal", true}});
    }
}

}  // namespace browser
}  // namespace skiff
