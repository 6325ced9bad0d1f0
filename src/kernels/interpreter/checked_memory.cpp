#include "kernels/interpreter/checked_memory.h"

namespace skiff::kl {

CheckedMemory::CheckedMemory(std::string name, Space space, std::span<std::byte> bytes)
    : name_(std::move(name)),
      space_(space),
      bytes_(bytes),
      pages_(space == Space::input ? 0 : bytes.size() / 2 / page_cells + 1) {}

bool CheckedMemory::write_half(Actor actor, uint64_t position, uint16_t bits) {
    if (position / 2 >= bytes_.size() / 4) return report("an access out of bounds", position / 2);
    if (const char* fault = touch(*cells_at(position), actor, true)) return report(fault, position / 2);
    store_unaligned(&bytes_[2 * position], bits);
    return true;
}

bool CheckedMemory::report(const char* fault, uint64_t position) {
    fault_ = fault;
    fault_position_ = position;
    return false;
}

}  // namespace skiff::kl
