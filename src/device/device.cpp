#include "device/device.h"

#include <cstring>
#include <new>

#include "base/strings.h"

namespace skiff {
namespace {

class HeapBuffer : public HostBuffer {
public:
    explicit HeapBuffer(int64_t size) : data_(new(std::nothrow) std::byte[size]), size_(size) {}
    std::span<std::byte> bytes() override { return {data_.get(), data_ ? size_ : 0}; }

private:
    std::unique_ptr<std::byte[]> data_;
    size_t size_;
};

}  // namespace

Result<std::unique_ptr<HostBuffer>> Device::allocate_host(int64_t bytes) {
    auto buffer = std::make_unique<HeapBuffer>(bytes);
    if (std::ssize(buffer->bytes()) != bytes) return fail("out of memory: cannot allocate {}", format_bytes(bytes));
    return buffer;
}

int64_t Device::bytes_for(const TensorType& type, const Bounds& bounds) const {
    SKIFF_ASSERT(type.layout == Layout::plain);
    return stored_bytes(type.format, type.elements(bounds));
}

void Device::export_page(const TensorType& type, const std::byte* page, std::byte* plain) const {
    SKIFF_ASSERT(type.layout == Layout::plain);
    std::memcpy(plain, page, stored_bytes(type.format, type.inner_elements()));
}

void Device::import_page(const TensorType& type, const std::byte* plain, std::byte* page) const {
    SKIFF_ASSERT(type.layout == Layout::plain);
    std::memcpy(page, plain, stored_bytes(type.format, type.inner_elements()));
}

}  // namespace skiff
