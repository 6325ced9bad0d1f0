#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "device/device.h"

namespace skiff::capi {

// A device for work outside a model. A program has a cache for each layer, and they share its threads and its scratch.
class SharedDevice {
public:
    // The one that is open under this name and with these threads, or else a new one.
    static Result<std::shared_ptr<SharedDevice>> open(const std::string& name, int threads);

    // Hold it for every use of what follows, and for freeing the device's buffers and plans.
    [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

    Device& device() { return *device_; }
    Stream& stream() { return *stream_; }
    // At least `bytes`, which other users overwrite. Plans keep addresses, so it lasts as long as the device. Those of
    // different roles do not overlap.
    Result<BufferRef> scratch(int role, int64_t bytes);

private:
    std::mutex mutex_;
    std::unique_ptr<Device> device_;
    std::map<std::pair<int, int64_t>, std::unique_ptr<Buffer>> scratch_;  // by role and size
    std::unique_ptr<Stream> stream_;
};

}  // namespace skiff::capi
