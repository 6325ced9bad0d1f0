// The CPU's buffers on the heap, since WebAssembly cannot map memory.
#include <algorithm>
#include <cstdlib>

#include "backends/cpu/memory.h"
#include "base/host.h"
#include "base/numeric.h"
#include "base/strings.h"

namespace skiff::cpu {

// What is not committed stays untouched, so the system need not back it.
class Memory::Mapping : public CpuBuffer {
public:
    Mapping(std::byte* data, int64_t size) : CpuBuffer(data), size_(size) {}
    Mapping(const Mapping&) = delete;
    Mapping& operator=(const Mapping&) = delete;
    ~Mapping() override { std::free(data()); }

    // Kernels may count on zeros, as fresh pages have them.
    Status commit(int64_t bytes) override {
        if (bytes > size_) return fail("cannot commit {} of a {} buffer", format_bytes(bytes), format_bytes(size_));
        const int64_t end = std::max(committed_, round_up(bytes, tensor_alignment));
        std::fill(data() + committed_, data() + end, std::byte{});
        committed_ = end;
        return {};
    }

private:
    int64_t size_;
    int64_t committed_ = 0;
};

int64_t Memory::available() const { return std::min(available_memory(), *available_address_space()); }

Result<std::unique_ptr<Buffer>> Memory::reserve(int64_t bytes) {
    const int64_t size = round_up(std::max<int64_t>(bytes, 1), tensor_alignment);
    void* data = size <= PTRDIFF_MAX ? std::aligned_alloc(tensor_alignment, size) : nullptr;
    if (!data) return fail("out of memory: the browser refused WebAssembly another {}", format_bytes(size));
    return std::make_unique<Mapping>(static_cast<std::byte*>(data), size);
}

}  // namespace skiff::cpu
