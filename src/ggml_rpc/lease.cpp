#include "ggml_rpc/lease.h"

#include "base/strings.h"

namespace skiff::ggml_rpc {

Result<std::unique_ptr<Lease>> Lease::open(std::string_view name, const DeviceOptions& options, int64_t limit) {
    SKIFF_ASSIGN(std::unique_ptr<Device> device, open_device(name, options));
    SKIFF_ASSIGN(std::unique_ptr<Stream> stream, device->create_stream());
    return std::unique_ptr<Lease>(new Lease(std::move(device), std::move(stream), limit));
}

Status Lease::check_room(int64_t bytes) const {
    if (bytes <= limit_ - held_bytes_) return {};
    return fail("out of memory: {} more are needed on the device, and the worker's --mem leaves {}",
                format_bytes(bytes), format_bytes(limit_ - held_bytes_));
}

Result<LeasedBuffer> Lease::hold(Result<std::unique_ptr<Buffer>> buffer, int64_t bytes) {
    SKIFF_TRY(buffer);
    held_bytes_ += bytes;
    return LeasedBuffer(buffer->release(), [this, bytes](Buffer* dropped) {
        static_cast<void>(finish());  // a lost device fails the next launch too
        delete dropped;
        held_bytes_ -= bytes;
    });
}

Result<LeasedBuffer> Lease::allocate(int64_t bytes) {
    SKIFF_TRY(check_room(bytes));
    return hold(device_->allocate(bytes), bytes);
}

Result<LeasedBuffer> Lease::reserve(int64_t bytes) {
    SKIFF_TRY(check_room(bytes));
    return hold(device_->reserve(bytes), bytes);
}

Result<LeasedBuffer> Lease::load(const TensorType& type, const SharedBytes& source) {
    const int64_t bytes = device_->bytes_for(type, {});
    SKIFF_TRY(check_room(bytes));
    sent_bytes_ += std::ssize(source.bytes);
    return hold(device_->load(type, source), bytes);
}

Status Lease::upload(BufferRef destination, SharedBytes source) {
    constexpr int64_t max_upload_bytes = 64 << 20;
    if (upload_bytes_ > max_upload_bytes) SKIFF_TRY(finish());
    upload_bytes_ += std::ssize(source.bytes);
    sent_bytes_ += std::ssize(source.bytes);
    return stream_->write(destination, uploads_.emplace_back(std::move(source)).bytes);
}

Status Lease::finish() {
    Status finished = stream_->finish();
    uploads_.clear();
    upload_bytes_ = 0;
    return finished;
}

}  // namespace skiff::ggml_rpc
