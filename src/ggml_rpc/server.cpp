#include "ggml_rpc/server.h"

#include "base/log.h"
#include "ggml_rpc/session.h"

namespace skiff::ggml_rpc {

Result<std::unique_ptr<Server>> Server::start(const std::string& host, int port, SessionOptions options) {
    if (is_big_endian) return fail("ggml's protocol is served only on little-endian machines");
    SKIFF_ASSIGN(std::unique_ptr<Socket> listener, Socket::listen(host, port));
    return std::unique_ptr<Server>(new Server(std::move(listener), std::move(options)));
}

Server::~Server() {
    for (const Visit& visit : visits_) visit.socket->interrupt();
}

void Server::host(Visit& visit) const {
    Status served;
    // The standard library throws when memory or threads run out, which should cost only this client its session.
    try {
        served = serve_client(*visit.socket, options_);
    } catch (const std::exception& error) {
        served = Error{error.what()};
    }
    if (!served)
        log_message(LogLevel::warning, "the client at {}: {}", visit.socket->address(), served.error().message);
    visit.socket->interrupt();
    visit.is_over = true;
}

void Server::attend(std::chrono::milliseconds time) {
    constexpr size_t max_visits = 256;
    std::unique_ptr<Socket> socket = listener_->accept(time);
    visits_.remove_if([](const Visit& visit) { return visit.is_over.load(); });
    if (!socket) return;
    if (visits_.size() == max_visits) {
        log_message(LogLevel::warning, "{} is turned away: there are {} clients already", socket->address(),
                    max_visits);
        return;
    }
    Visit& visit = visits_.emplace_back();
    visit.socket = std::move(socket);
    try {
        visit.thread = std::jthread([this, &visit] { host(visit); });
    } catch (const std::system_error& error) {
        log_message(LogLevel::warning, "no thread for a client: {}", error.what());
        visits_.pop_back();
    }
}

}  // namespace skiff::ggml_rpc
