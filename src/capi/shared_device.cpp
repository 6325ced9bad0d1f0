#include "capi/shared_device.h"

#include <unistd.h>

#include <bit>
#include <tuple>

#include "base/strings.h"
#include "device/registry.h"

namespace skiff::capi {

Result<std::shared_ptr<SharedDevice>> SharedDevice::open(const std::string& name, int threads) {
    static std::mutex mutex;
    // By process too, since a child of fork() lacks its parent's threads.
    static std::map<std::tuple<pid_t, std::string, int>, std::weak_ptr<SharedDevice>> opened;

    const std::lock_guard lock(mutex);
    std::erase_if(opened, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<SharedDevice>& known = opened[{getpid(), to_lower_ascii(name), threads}];
    if (auto shared = known.lock()) return shared;
    auto shared = std::make_shared<SharedDevice>();
    SKIFF_ASSIGN(shared->device_, open_device(name, {.threads = threads}));
    SKIFF_ASSIGN(shared->stream_, shared->device_->create_stream());
    known = shared;
    return shared;
}

Result<BufferRef> SharedDevice::scratch(int role, int64_t bytes) {
    // The largest is then more than all the others of its role together.
    const auto size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max(bytes, tensor_alignment))));
    std::unique_ptr<Buffer>& buffer = scratch_[{role, size}];
    if (!buffer) {
        SKIFF_ASSIGN(buffer, device_->allocate(size));
    }
    return BufferRef{buffer.get()};
}

}  // namespace skiff::capi
