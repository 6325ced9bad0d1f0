// gRPC's C interface, opened at run time so that Skiff starts without it.
#pragma once

#include <grpc/byte_buffer.h>
#include <grpc/byte_buffer_reader.h>
#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#include <grpc/support/alloc.h>
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

#include "remote/link.h"

// clang-format off
#define SKIFF_GRPC_FUNCTIONS(F) \
    F(gpr_free) F(gpr_inf_future) F(gpr_time_from_millis) F(grpc_init) \
    F(grpc_slice_from_copied_buffer) F(grpc_slice_from_static_string) F(grpc_slice_unref) \
    F(grpc_raw_byte_buffer_create) F(grpc_byte_buffer_destroy) F(grpc_byte_buffer_length) \
    F(grpc_byte_buffer_reader_init) F(grpc_byte_buffer_reader_next) F(grpc_byte_buffer_reader_destroy) \
    F(grpc_metadata_array_destroy) F(grpc_call_details_init) F(grpc_call_details_destroy) \
    F(grpc_completion_queue_create_for_next) F(grpc_completion_queue_next) F(grpc_completion_queue_shutdown) \
    F(grpc_completion_queue_destroy) \
    F(grpc_call_start_batch) F(grpc_call_cancel) F(grpc_call_get_peer) F(grpc_call_unref) \
    F(grpc_insecure_credentials_create) F(grpc_ssl_credentials_create) F(grpc_channel_credentials_release) \
    F(grpc_channel_create) F(grpc_channel_create_call) F(grpc_channel_destroy) \
    F(grpc_insecure_server_credentials_create) F(grpc_ssl_server_credentials_create) \
    F(grpc_server_credentials_release) F(grpc_server_create) F(grpc_server_register_completion_queue) \
    F(grpc_server_add_http2_port) F(grpc_server_start) F(grpc_server_request_call) \
    F(grpc_server_shutdown_and_notify) F(grpc_server_cancel_all_calls) F(grpc_server_destroy)
// clang-format on

namespace skiff::remote {

struct Grpc {
#define SKIFF_GRPC_MEMBER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
    SKIFF_GRPC_FUNCTIONS(SKIFF_GRPC_MEMBER)
#undef SKIFF_GRPC_MEMBER
};

// Opened and started at the first call.
const Result<Grpc>& grpc_library();

// Where the ends of operations arrive. Waiting on any queue also does the work of the process's sockets.
class CompletionQueue {
public:
    explicit CompletionQueue(const Grpc& grpc)
        : grpc_(grpc), queue_(grpc.grpc_completion_queue_create_for_next(nullptr)) {}
    CompletionQueue(const CompletionQueue&) = delete;
    CompletionQueue& operator=(const CompletionQueue&) = delete;
    ~CompletionQueue();

    grpc_completion_queue* get() const { return queue_; }
    grpc_event next(Patience patience);

private:
    const Grpc& grpc_;
    grpc_completion_queue* queue_;
};

grpc_arg integer_setting(const char* name, int value);
std::string_view view_of(const grpc_slice& slice);

constexpr const char* session_method = "/skiff.Worker/Session";

}  // namespace skiff::remote
