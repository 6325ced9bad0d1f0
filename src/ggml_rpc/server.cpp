#include "ggml_rpc/server.h"

#include "ggml_rpc/session.h"

namespace skiff::ggml_rpc {

Result<std::unique_ptr<Server>> Server::start(const std::string& host, int port, SessionOptions options) {
    if (is_big_endian) return fail("ggml's protocol is served only on little-endian machines");
    SKIFF_ASSIGN(std::unique_ptr<Socket> listener, Socket::listen(host, port));
    return std::unique_ptr<Server>(new Server(std::move(listener), std::move(options)));
}

void Server::attend(std::chrono::milliseconds time) {
    const std::shared_ptr<Socket> socket = listener_->accept(time);
    visits_.forget_ended();
    if (!socket) return;
    visits_.admit(
        socket->address(), [this, socket] { return serve_client(*socket, options_); },
        [socket] { socket->interrupt(); });
}

}  // namespace skiff::ggml_rpc
