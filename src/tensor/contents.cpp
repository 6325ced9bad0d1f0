#include "tensor/contents.h"

#include <unistd.h>

#include <algorithm>

namespace skiff::tensor {

Status Type::check() const {
    constexpr size_t max_rank = 64;
    constexpr int64_t max_elements = int64_t{1} << 44;
    if (format != Format::i32 && !can_decode(format))
        return fail("a tensor cannot have the type {}", info(format).name);
    if (sizes.size() > max_rank) return fail("a tensor cannot have {} axes, only {}", sizes.size(), max_rank);
    for (const int64_t size : sizes)
        if (size < 0) return fail("an axis cannot have the size {}", size);
    if (arrays::count_of(sizes) > max_elements) return fail("the shape has more elements than memory has addresses");
    if (const int block = info(format).block_elements; (sizes.empty() ? 1 : sizes.back()) % block != 0)
        return fail("the rows of {} are not whole blocks of {}", to_string(*this), block);
    return {};
}

std::string to_string(const Type& type) { return std::string(info(type.format).name) + arrays::to_string(type.sizes); }

Status OpenDevice::check_process() const {
    return process == getpid() ? Status() : fail("the device was opened before fork(), and only the parent can use it");
}

Result<std::shared_ptr<Buffer>> OpenDevice::adopt(Result<std::unique_ptr<Buffer>> buffer) {
    SKIFF_TRY(buffer);
    return std::shared_ptr<Buffer>(buffer->release(), [self = shared_from_this()](Buffer* unused) {
        const std::lock_guard lock(self->mutex);
        delete unused;
    });
}

SharedBytes allocate_aligned(int64_t bytes) {
    static constexpr std::align_val_t alignment{256};  // as DLPack asks
    const std::shared_ptr<void> memory(operator new(bytes, alignment),
                                       [](void* data) { operator delete(data, alignment); });
    return {{static_cast<const std::byte*>(memory.get()), static_cast<size_t>(bytes)}, memory};
}

Result<SharedBytes> Contents::on_host() {
    const std::lock_guard lock(mutex_);
    return host_bytes();
}

// A file's bytes are copied too, since they may be unaligned, and a write to them would be a fault.
Result<SharedBytes> Contents::host_bytes() {
    if (host_) return *host_;
    const SharedBytes fresh = allocate_aligned(type_.bytes());
    const std::span memory(const_cast<std::byte*>(fresh.bytes.data()), fresh.bytes.size());
    if (load_) {
        SKIFF_ASSIGN(const SharedBytes stored, load_());
        std::ranges::copy(stored.bytes, memory.begin());
    } else {
        OpenDevice& holder = *copies_[0].device;
        SKIFF_TRY(holder.check_process());
        const std::lock_guard lock(holder.mutex);
        SKIFF_TRY(holder.stream->read(memory, {copies_[0].buffer.get()}));
        SKIFF_TRY(holder.stream->finish());
    }
    return host_.emplace(fresh);
}

Result<std::shared_ptr<Buffer>> Contents::on_device(const std::shared_ptr<OpenDevice>& device, Layout layout) {
    const std::lock_guard lock(mutex_);
    for (const DeviceCopy& copy : copies_)
        if (copy.device == device && copy.layout == layout) return copy.buffer;
    SKIFF_ASSIGN(const SharedBytes bytes, load_ ? load_() : host_bytes());
    const std::lock_guard device_lock(device->mutex);
    SKIFF_ASSIGN(auto buffer, device->adopt(device->device->load(type_.in_graph(layout), bytes)));
    if (!is_borrowed()) copies_.push_back({device, layout, buffer});
    return buffer;
}

}  // namespace skiff::tensor
