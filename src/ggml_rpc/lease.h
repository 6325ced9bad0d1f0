// One client's use of a device: its stream, and the memory that it holds there.
#pragma once

#include <vector>

#include "device/registry.h"

namespace skiff::ggml_rpc {

// Dropping it waits for the stream. It must not outlive its lease.
using LeasedBuffer = std::shared_ptr<Buffer>;

class Lease {
public:
    static Result<std::unique_ptr<Lease>> open(std::string_view name, const DeviceOptions& options, int64_t limit);

    Device& device() const { return *device_; }
    Stream& stream() const { return *stream_; }

    Result<LeasedBuffer> allocate(int64_t bytes);
    Result<LeasedBuffer> reserve(int64_t bytes);
    Result<LeasedBuffer> load(const TensorType& type, const SharedBytes& source);
    // Keeps the bytes for as long as the stream needs them.
    Status upload(BufferRef destination, SharedBytes source);
    Status finish();

    int64_t sent_bytes() const { return sent_bytes_; }  // by load() and upload()

private:
    Lease(std::unique_ptr<Device> device, std::unique_ptr<Stream> stream, int64_t limit)
        : device_(std::move(device)), stream_(std::move(stream)), limit_(limit) {}
    Status check_room(int64_t bytes) const;
    Result<LeasedBuffer> hold(Result<std::unique_ptr<Buffer>> buffer, int64_t bytes);

    std::unique_ptr<Device> device_;
    std::vector<SharedBytes> uploads_;
    std::unique_ptr<Stream> stream_;
    int64_t limit_, held_bytes_ = 0, upload_bytes_ = 0, sent_bytes_ = 0;
};

}  // namespace skiff::ggml_rpc
