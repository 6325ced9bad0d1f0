#include <array>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/strings.h"
#include "remote/grpc/call.h"

namespace skiff::remote {
namespace {

// Together they bound how long a silent worker goes unnoticed.
constexpr int ping_interval_ms = 1000, ping_patience_ms = 4000;

// gRPC reads its sockets only while some thread waits on a queue. Without this one, pings would go unanswered between
// steps. It waits only briefly, or each reply would have to wake it before the thread that wants the reply.
class PingTender {
public:
    explicit PingTender(const Grpc& grpc)
        : queue_(grpc), thread_([this](const std::stop_token& stop) { tend(stop); }) {}

private:
    void tend(const std::stop_token& stop) {
        std::mutex mutex;
        std::condition_variable_any never;
        std::unique_lock lock(mutex);
        while (!never.wait_for(lock, stop, std::chrono::milliseconds(200), [&] { return stop.stop_requested(); }))
            queue_.next(std::chrono::milliseconds(1));
    }

    CompletionQueue queue_;
    std::jthread thread_;
};

class ClientLink final : public StreamingCall {
public:
    ClientLink(const Grpc& library, grpc_channel* channel)
        : StreamingCall(library, std::make_unique<CompletionQueue>(library)), channel_(channel), tender_(library) {
        call = grpc.grpc_channel_create_call(channel, nullptr, GRPC_PROPAGATE_DEFAULTS, queue->get(),
                                             grpc.grpc_slice_from_static_string(session_method), nullptr,
                                             grpc.gpr_inf_future(GPR_CLOCK_MONOTONIC), nullptr);
        std::array<grpc_op, 2> headers = {{{GRPC_OP_SEND_INITIAL_METADATA}, {GRPC_OP_RECV_INITIAL_METADATA}}};
        headers[1].data.recv_initial_metadata.recv_initial_metadata = &headers_;
        start(opening, headers);
        grpc_op end = {GRPC_OP_RECV_STATUS_ON_CLIENT};
        end.data.recv_status_on_client = {&trailers_, &code_, &details_, nullptr};
        start(ending, {&end, 1});
    }

    ~ClientLink() override {
        hang_up();
        grpc.grpc_slice_unref(details_);
        grpc.grpc_metadata_array_destroy(&headers_);
        grpc.grpc_metadata_array_destroy(&trailers_);
        grpc.grpc_channel_destroy(channel_);
    }

private:
    Error reason_for_end() const override {
        constexpr size_t longest = 300;
        const std::string_view details = view_of(details_);
        return {details.empty() ? "it closed the connection" : printable(details, longest)};
    }

    grpc_channel* channel_;
    grpc_metadata_array headers_ = {}, trailers_ = {};
    grpc_status_code code_ = GRPC_STATUS_OK;
    grpc_slice details_ = {};
    PingTender tender_;
};

}  // namespace

Result<std::unique_ptr<Link>> open_link(const std::string& address, const std::string& authority) {
    SKIFF_TRY(grpc_library());
    const Grpc& grpc = *grpc_library();
    std::array settings = {
        integer_setting(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, max_message_bytes),
        integer_setting(GRPC_ARG_KEEPALIVE_TIME_MS, ping_interval_ms),
        integer_setting(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, ping_patience_ms),
        integer_setting("grpc.http2.ping_timeout_ms", ping_patience_ms),  // what later versions go by
        integer_setting(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
        integer_setting(GRPC_ARG_ENABLE_RETRIES, 0),
        integer_setting(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        // A connection of its own, which does not wait out the failures of earlier ones.
        integer_setting(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1),
    };
    const grpc_channel_args arguments = {settings.size(), settings.data()};
    grpc_channel_credentials* credentials =
        authority.empty() ? grpc.grpc_insecure_credentials_create()
                          : grpc.grpc_ssl_credentials_create(authority.c_str(), nullptr, nullptr, nullptr);
    grpc_channel* channel = grpc.grpc_channel_create(("dns:///" + address).c_str(), credentials, &arguments);
    grpc.grpc_channel_credentials_release(credentials);
    return std::make_unique<ClientLink>(grpc, channel);
}

}  // namespace skiff::remote
