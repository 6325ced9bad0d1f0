#include "remote/grpc/library.h"

#include "base/log.h"
#include "base/shared_library.h"

namespace skiff::remote {
namespace {

Result<Grpc> open_grpc() {
    const Result<SharedLibrary> library = SharedLibrary::open({SKIFF_GRPC_LIBRARY});
    if (!library) return library.error().within("workers need gRPC's library");
    Grpc grpc;
#define SKIFF_GRPC_BIND(name) SKIFF_TRY(library->bind(grpc.name, #name));
    SKIFF_GRPC_FUNCTIONS(SKIFF_GRPC_BIND)
#undef SKIFF_GRPC_BIND
    // Its own log would repeat our errors. Later versions lack the function.
    void (*set_logger)(void (*)(void*)) = nullptr;
    if (!log_enabled(LogLevel::debug) && library->bind(set_logger, "gpr_set_log_function")) set_logger([](void*) {});
    grpc.grpc_init();
    return grpc;
}

}  // namespace

const Result<Grpc>& grpc_library() {
    static const Result<Grpc> opened = open_grpc();
    return opened;
}

CompletionQueue::~CompletionQueue() {
    grpc_.grpc_completion_queue_shutdown(queue_);
    while (next({}).type != GRPC_QUEUE_SHUTDOWN) continue;
    grpc_.grpc_completion_queue_destroy(queue_);
}

grpc_event CompletionQueue::next(Patience patience) {
    const gpr_timespec deadline = patience ? grpc_.gpr_time_from_millis(patience->count(), GPR_TIMESPAN)
                                           : grpc_.gpr_inf_future(GPR_CLOCK_MONOTONIC);
    return grpc_.grpc_completion_queue_next(queue_, deadline, nullptr);
}

grpc_arg integer_setting(const char* name, int value) {
    return {GRPC_ARG_INTEGER, const_cast<char*>(name), {.integer = value}};
}

std::string_view view_of(const grpc_slice& slice) {
    return {reinterpret_cast<const char*>(GRPC_SLICE_START_PTR(slice)), GRPC_SLICE_LENGTH(slice)};
}

}  // namespace skiff::remote
