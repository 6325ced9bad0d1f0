#pragma once

#include <memory>
#include <mutex>

#include "base/mapped_file.h"
#include "device/memory.h"

namespace skiff::cpu {

class CpuBuffer : public Buffer {
public:
    explicit CpuBuffer(std::byte* data, bool is_shared = false) : data_(data), is_shared_(is_shared) {}
    std::byte* data() const { return data_; }
    // Whether these are the very bytes that were given to load(). They are plain, whatever the layout says.
    bool is_shared() const { return is_shared_; }

private:
    std::byte* data_;
    bool is_shared_;
};

class SharedBuffer : public CpuBuffer {
public:
    explicit SharedBuffer(SharedBytes source)
        : CpuBuffer(const_cast<std::byte*>(source.bytes.data()), true), source_(std::move(source)) {}

private:
    SharedBytes source_;
};

// Null for a null reference.
inline std::byte* address(BufferRef place) {
    return place.buffer ? static_cast<CpuBuffer*>(place.buffer)->data() + place.offset : nullptr;
}

// The source of a device's buffers. The kernel grants more memory than it has and kills the process that touches it,
// so this keeps count and refuses in time.
class Memory {
public:
    // Buffers are interleaved over these nodes, if there are any.
    explicit Memory(std::span<const int> node_ids) : node_ids_(node_ids) {}

    int64_t available() const;
    Result<std::unique_ptr<Buffer>> reserve(int64_t bytes);
    Result<std::unique_ptr<Buffer>> allocate(int64_t bytes) {
        SKIFF_ASSIGN(auto buffer, reserve(bytes));
        SKIFF_TRY(buffer->commit(bytes));
        return buffer;
    }
    static std::unique_ptr<Buffer> share(SharedBytes source) {
        return std::make_unique<SharedBuffer>(std::move(source));
    }

private:
    class Mapping;

    Status promise(int64_t bytes);
    void release(int64_t bytes);
    int64_t unpromised() const;

    std::span<const int> node_ids_;
    mutable std::mutex mutex_;
    int64_t promised_ = 0;
    int64_t credit_ = 0;  // may be promised without asking the system again
};

}  // namespace skiff::cpu
