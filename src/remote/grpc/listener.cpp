#include <array>
#include <utility>

#include "remote/grpc/call.h"

namespace skiff::remote {
namespace {

// A client that answers no ping for this long loses its memory on the worker.
constexpr int client_ping_interval_ms = 10'000, client_patience_ms = 20'000;

class WorkerLink final : public StreamingCall {
public:
    WorkerLink(const Grpc& library, std::unique_ptr<CompletionQueue> own_queue, grpc_call* accepted)
        : StreamingCall(library, std::move(own_queue)) {
        call = accepted;
        const grpc_op headers = {GRPC_OP_SEND_INITIAL_METADATA};
        start(opening, {&headers, 1});
        grpc_op end = {GRPC_OP_RECV_CLOSE_ON_SERVER};
        end.data.recv_close_on_server.cancelled = &was_cancelled_;
        start(ending, {&end, 1});
    }

    // Ending in good order lets the last message arrive.
    ~WorkerLink() override {
        const grpc_op farewell = {GRPC_OP_SEND_STATUS_FROM_SERVER};
        if (run(farewell, greeting_patience)) wait(ending, greeting_patience);
        hang_up();
    }

private:
    Error reason_for_end() const override { return {"the connection has ended"}; }

    int was_cancelled_ = 0;
};

class GrpcListener final : public Listener {
public:
    explicit GrpcListener(const Grpc& grpc) : grpc_(grpc), arrivals_(grpc) {
        std::array settings = {
            integer_setting(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, max_message_bytes),
            integer_setting(GRPC_ARG_ALLOW_REUSEPORT, 0),
            integer_setting(GRPC_ARG_KEEPALIVE_TIME_MS, client_ping_interval_ms),
            integer_setting(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, client_patience_ms),
            integer_setting(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
            integer_setting(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0),  // clients ping often, to notice a loss soon
        };
        const grpc_channel_args arguments = {settings.size(), settings.data()};
        server_ = grpc.grpc_server_create(&arguments, nullptr);
        grpc.grpc_server_register_completion_queue(server_, arrivals_.get(), nullptr);
    }

    ~GrpcListener() override {
        close();
        grpc_.grpc_server_destroy(server_);
    }

    bool listen(const std::string& address, const TlsIdentity& identity) {
        grpc_ssl_pem_key_cert_pair pair = {identity.key.c_str(), identity.certificate.c_str()};
        grpc_server_credentials* credentials =
            identity.certificate.empty() ? grpc_.grpc_insecure_server_credentials_create()
                                         : grpc_.grpc_ssl_server_credentials_create(nullptr, &pair, 1, 0, nullptr);
        port_ = grpc_.grpc_server_add_http2_port(server_, address.c_str(), credentials);
        grpc_.grpc_server_credentials_release(credentials);
        if (port_ > 0) grpc_.grpc_server_start(server_);
        return is_open_ = port_ > 0;
    }

    int port() const override { return port_; }

    std::unique_ptr<Link> accept(std::chrono::milliseconds patience) override {
        if (!is_open_) return nullptr;
        if (!next_queue_) {
            next_queue_ = std::make_unique<CompletionQueue>(grpc_);
            grpc_.grpc_call_details_init(&details_);
            headers_ = {};
            const grpc_call_error error = grpc_.grpc_server_request_call(
                server_, &next_call_, &details_, &headers_, next_queue_->get(), arrivals_.get(), &next_queue_);
            SKIFF_ASSERT(error == GRPC_CALL_OK);
        }
        const grpc_event event = arrivals_.next(patience);
        return event.type == GRPC_OP_COMPLETE ? take_arrival(event) : nullptr;
    }

    void close() override {
        if (!std::exchange(is_open_, false)) return;
        grpc_.grpc_server_shutdown_and_notify(server_, arrivals_.get(), this);
        grpc_.grpc_server_cancel_all_calls(server_);
        for (bool is_down = false; !is_down || next_queue_;) {
            const grpc_event event = arrivals_.next({});
            if (event.tag == this)
                is_down = true;
            else
                take_arrival(event);
        }
    }

private:
    std::unique_ptr<Link> take_arrival(const grpc_event& event) {
        const bool is_session = event.success && view_of(details_.method) == session_method;
        grpc_.grpc_call_details_destroy(&details_);
        grpc_.grpc_metadata_array_destroy(&headers_);
        std::unique_ptr<CompletionQueue> queue = std::move(next_queue_);
        if (is_session) return std::make_unique<WorkerLink>(grpc_, std::move(queue), next_call_);
        if (event.success) grpc_.grpc_call_unref(next_call_);  // which cancels it
        return nullptr;
    }

    const Grpc& grpc_;
    CompletionQueue arrivals_;
    grpc_server* server_ = nullptr;
    int port_ = 0;
    bool is_open_ = false;

    // Of the call that has been asked for, if there is a queue.
    std::unique_ptr<CompletionQueue> next_queue_;
    grpc_call* next_call_ = nullptr;
    grpc_call_details details_ = {};
    grpc_metadata_array headers_ = {};
};

}  // namespace

Result<std::unique_ptr<Listener>> open_listener(const std::string& address, const TlsIdentity& identity) {
    SKIFF_TRY(grpc_library());
    auto listener = std::make_unique<GrpcListener>(*grpc_library());
    if (listener->listen(address, identity)) return listener;
    return fail("cannot listen on {}: the port is taken, or the address is not this machine's{}", address,
                identity.certificate.empty() ? "" : ", or the certificate and its key are not a pair in PEM");
}

}  // namespace skiff::remote
