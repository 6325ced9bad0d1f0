#include "formats/file_order.h"

#include <new>

#include "base/byte_order.h"
#include "base/strings.h"

namespace skiff {
namespace {

bool orders_differ(Format format) { return is_big_endian && (format == Format::f32 || format == Format::i32); }

}  // namespace

void swap_file_order(Format format, std::span<std::byte> bytes) {
    if (orders_differ(format)) swap_if_big_endian(bytes, info(format).block_bytes);
}

Result<SharedBytes> with_file_order_swapped(Format format, const SharedBytes& bytes) {
    if (!orders_differ(format)) return bytes;
    const size_t size = bytes.bytes.size();
    const std::shared_ptr<std::byte[]> copy(new (std::nothrow) std::byte[size]);
    if (!copy) return fail("out of memory: changing a tensor's byte order needs {}", format_bytes(size));
    std::ranges::copy(bytes.bytes, copy.get());
    bytes.release();
    swap_file_order(format, {copy.get(), size});
    return SharedBytes{{copy.get(), size}, copy};
}

}  // namespace skiff
