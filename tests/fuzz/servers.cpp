#include "fuzz/servers.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "backends/builtin.h"
#include "engine/tiny_model.h"
#include "ggml_rpc/session.h"
#include "server/server.h"

namespace skiff::test {
namespace {

// Gives all that comes back.
std::string send_to(int port, std::string_view bytes, bool hangs_up) {
    const int descriptor = socket(AF_INET, SOCK_STREAM, 0);
    const sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    SKIFF_ASSERT(connect(descriptor, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
    send(descriptor, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (hangs_up) shutdown(descriptor, SHUT_WR);
    std::string reply;
    std::array<char, 1 << 14> chunk;
    // libFuzzer's timer interrupts calls that wait.
    for (ssize_t count = 0; (count = TEMP_FAILURE_RETRY(recv(descriptor, chunk.data(), chunk.size(), 0))) > 0;)
        reply.append(chunk.data(), count);
    close(descriptor);
    return reply;
}

class TinyServers {
public:
    TinyServers() {
        register_builtin_backends();
        const ModelFile file = TinyModel({.heads = 1, .key_value_heads = 1, .blocks = 1}).open();
        const Tokenizer tokenizer = byte_tokenizer();
        server::ModelSettings settings = {
            .name = "tiny",
            .chat_template = "{% for m in messages[-1:] %}{{ (m | tojson)[:20] }}{% endfor %}{# <tool_call> #}",
            .slot_folder = slots_.path()};
        settings.defaults.max_tokens = 2;
        const auto served = [&] { return must(server::ServedModel::create(file, tokenizer, settings)); };

        ContextOptions options = {.device = "cpu", .threads = 1, .context_tokens = 64, .sequences = 2};
        engine_.emplace(must(Context::load(file, options)), tokenizer);
        generating_->serve(served(), *engine_);
        const EmbeddingSettings embedding = must(EmbeddingSettings::read(file, Pooling::mean));
        embedding.prepare(options);
        embedding_->serve(served(), Embedder(must(Context::load(file, options)), tokenizer, embedding));
    }

    int port_for(std::string_view path) const {
        const bool embeds = path.find("embed") != std::string_view::npos || path.find("rank") != std::string_view::npos;
        return (embeds ? embedding_ : generating_)->http().port();
    }

private:
    static std::unique_ptr<server::Server> start() {
        return must(server::Server::start({.http = {.port = 0, .workers = 1}}));
    }

    TemporaryFolder slots_;
    std::optional<Engine> engine_;
    std::unique_ptr<server::Server> generating_ = start(), embedding_ = start();
};

}  // namespace

Status server_request(std::string_view input) {
    static const TinyServers servers;
    const std::string_view path = input.substr(0, input.find('\n')),
                           body = input.substr(std::min(path.size() + 1, input.size()));
    const std::string reply =
        send_to(servers.port_for(path),
                fmt::format("{} {} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{}",
                            body.empty() ? "GET" : "POST", path, body.size(), body),
                false);
    const std::string_view status = std::string_view(reply).substr(reply.find(' ') + 1, 3);
    // The dead ends of docs/constraints.md show only when an answer meets them.
    const bool is_excused = status == "501" || reply.find("the grammar allows none") != std::string::npos;
    if (status.empty() || (status[0] == '5' && !is_excused)) throw std::runtime_error("the server failed: " + reply);
    return status == "200" ? Status() : Error{reply};
}

Status ggml_session(std::string_view input) {
    register_builtin_backends();
    static const auto listener = must(ggml_rpc::Socket::listen("127.0.0.1", 0));
    static const int port = std::stoi(listener->address().substr(listener->address().find(':') + 1));
    const std::jthread client(send_to, port, input, true);
    std::unique_ptr<ggml_rpc::Socket> connection;
    while (!connection) connection = listener->accept(std::chrono::minutes(1));
    return serve_client(*connection, {.devices = {"cpu"}, .threads = 1, .memory_limit = 4 << 20});
}

}  // namespace skiff::test
