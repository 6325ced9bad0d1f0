#include "remote/grpc/call.h"

namespace skiff::remote {

void StreamingCall::start(Batch& batch, std::span<const grpc_op> operations) {
    batch = {grpc.grpc_call_start_batch(call, operations.data(), operations.size(), &batch, nullptr) == GRPC_CALL_OK};
}

bool StreamingCall::wait(const Batch& batch, Patience patience) {
    while (batch.is_pending) {
        const grpc_event event = queue->next(patience);
        if (event.type != GRPC_OP_COMPLETE) return false;
        *static_cast<Batch*>(event.tag) = {false, event.success != 0};
    }
    return true;
}

// The cause arrives with the call's end, which follows a failed operation closely.
Error StreamingCall::close() {
    if (!status_) return status_.error();
    if (!wait(ending, std::chrono::milliseconds(200))) grpc.grpc_call_cancel(call, nullptr);
    wait(ending, {});
    status_ = reason_for_end();
    return status_.error();
}

Status StreamingCall::run(const grpc_op& operation, Patience patience) {
    SKIFF_TRY(status_);
    Batch batch;
    start(batch, {&operation, 1});
    if (wait(batch, patience)) return batch.succeeded ? Status() : close();
    grpc.grpc_call_cancel(call, nullptr);
    wait(batch, {});
    return status_ = fail("no answer came in {} s", patience->count() / 1000);
}

Status StreamingCall::send(std::span<const std::byte> message, Patience patience) {
    grpc_slice slice =
        grpc.grpc_slice_from_copied_buffer(reinterpret_cast<const char*>(message.data()), message.size());
    grpc_op operation = {GRPC_OP_SEND_MESSAGE};
    operation.data.send_message.send_message = grpc.grpc_raw_byte_buffer_create(&slice, 1);
    grpc.grpc_slice_unref(slice);
    Status sent = run(operation, patience);
    grpc.grpc_byte_buffer_destroy(operation.data.send_message.send_message);
    return sent;
}

Result<Bytes> StreamingCall::receive(Patience patience) {
    grpc_byte_buffer* buffer = nullptr;
    grpc_op operation = {GRPC_OP_RECV_MESSAGE};
    operation.data.recv_message.recv_message = &buffer;
    const Status received = run(operation, patience);
    const std::unique_ptr<grpc_byte_buffer, void (*)(grpc_byte_buffer*)> owned(buffer, grpc.grpc_byte_buffer_destroy);
    grpc_byte_buffer_reader reader;
    if (!received || !buffer || !grpc.grpc_byte_buffer_reader_init(&reader, buffer)) return close();
    Bytes message;
    message.reserve(grpc.grpc_byte_buffer_length(buffer));
    for (grpc_slice slice; grpc.grpc_byte_buffer_reader_next(&reader, &slice); grpc.grpc_slice_unref(slice)) {
        const std::string_view part = view_of(slice);
        const auto* first = reinterpret_cast<const std::byte*>(part.data());
        message.insert(message.end(), first, first + part.size());
    }
    grpc.grpc_byte_buffer_reader_destroy(&reader);
    return message;
}

Status StreamingCall::status() { return status_ && wait(ending, std::chrono::milliseconds(0)) ? close() : status_; }

std::string StreamingCall::peer() const {
    const std::unique_ptr<char, void (*)(void*)> name(grpc.grpc_call_get_peer(call), grpc.gpr_free);
    return name ? name.get() : "";
}

void StreamingCall::hang_up() {
    if (ending.is_pending) grpc.grpc_call_cancel(call, nullptr);
    wait(opening, {});
    wait(ending, {});
    grpc.grpc_call_unref(call);
}

}  // namespace skiff::remote
