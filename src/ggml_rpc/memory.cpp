#include "ggml_rpc/memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/host.h"
#include "base/strings.h"

namespace skiff::ggml_rpc {
namespace {

// Under this limit no sum or product of a tensor's sizes and strides overflows.
constexpr int64_t max_reach = int64_t{1} << 44;
constexpr size_t max_blocks = 4096;

}  // namespace

Result<Tensor> measure(const WireTensor& wire) {
    const FormatInfo* block = find_format(wire.type);
    if (!block) return fail("type {} is unknown", wire.type);
    Tensor tensor = {block->format};
    std::ranges::copy(wire.sizes, tensor.sizes.begin());
    std::ranges::copy(wire.strides, tensor.strides.begin());
    int64_t elements = 1;
    for (int axis = 0; axis < 4; axis++) {
        elements = checked_multiply(elements, std::max<int64_t>(tensor.sizes[axis], 1)).value_or(INT64_MAX);
        const int64_t reach = checked_multiply(tensor.sizes[axis], tensor.strides[axis]).value_or(INT64_MAX);
        if (std::max(elements, reach) > max_reach) return fail("{} is too large", to_string(tensor));
    }
    if (tensor.width() % block->block_elements != 0 || (is_quantized(tensor.format) && !tensor.has_dense_rows()))
        return fail("the rows of {} are not whole blocks, side by side", to_string(tensor));
    return tensor;
}

void ClientMemory::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

Result<uint64_t> ClientMemory::allocate(uint32_t device, uint64_t bytes) {
    if (blocks_.size() == max_blocks) return fail("the client has {} buffers already", max_blocks);
    if (const int64_t left = room(device); bytes > static_cast<uint64_t>(left))
        return fail("out of memory: a buffer of {} bytes is asked for, and {} are left", bytes, format_bytes(left));
    if (next_address_ > INT64_MAX - bytes) return fail("the client has used up its addresses");
    // Mapped, because most of a buffer for intermediate results is never touched.
    const auto mapped_bytes = static_cast<size_t>(round_up(static_cast<int64_t>(bytes) + 1, buffer_alignment));
    void* data = mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return fail("out of memory: the system refused a buffer of {} bytes", bytes);
    const uint64_t handle = next_address_;
    next_address_ += mapped_bytes;
    blocks_.emplace(handle,
                    Block{device, static_cast<int64_t>(bytes), {static_cast<std::byte*>(data), {mapped_bytes}}});
    return handle;
}

Result<const ClientMemory::Block*> ClientMemory::find(uint64_t handle) const {
    const auto found = blocks_.find(handle);
    if (found == blocks_.end()) return fail("buffer {:#x} is stale, or was never allocated", handle);
    return &found->second;
}

int64_t ClientMemory::used(uint32_t device) const {
    int64_t bytes = 0;
    for (const auto& [handle, block] : blocks_) bytes += block.device == device ? block.size : 0;
    return bytes;
}

int64_t ClientMemory::room(uint32_t device) const {
    return std::max<int64_t>(0, std::min(limit_ - used(device), available_memory()));
}

Result<Tensor> ClientMemory::locate(const WireTensor& wire) const {
    const auto named = [&](const Error& error) {
        return error.within(fmt::format("tensor '{}'", printable(wire.name)));
    };
    Result<Tensor> tensor = measure(wire);
    if (!tensor) return named(tensor.error());
    if (tensor->elements() == 0) return tensor;
    const Result<const Block*> block = find(wire.buffer);
    if (!block) return named(block.error());

    const uint64_t offset = wire.address - wire.buffer, size = (*block)->size;
    // Strides may overlap, and so the number of elements needs a bound of its own.
    const uint64_t extent = tensor->extent(), dense_bytes = tensor->rows() * tensor->row_bytes();
    if (offset > size || extent > size - offset || dense_bytes > size)
        return named(fail("{} at offset {} does not lie within its buffer of {} bytes", to_string(*tensor),
                          static_cast<int64_t>(offset), size));
    tensor->buffer = wire.buffer;
    tensor->address = wire.address;
    tensor->data = (*block)->data.get() + offset;
    return tensor;
}

}  // namespace skiff::ggml_rpc
