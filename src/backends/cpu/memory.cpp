#include "backends/cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/host.h"
#include "base/numa.h"
#include "base/numeric.h"
#include "base/strings.h"

namespace skiff::cpu {
namespace {

constexpr int64_t max_credit = 64 << 20;
constexpr int64_t max_mapping = int64_t{1} << 56;

int64_t whole_pages(int64_t bytes) { return round_up(std::max<int64_t>(bytes, 1), sysconf(_SC_PAGESIZE)); }

Error out_of_memory(int64_t needed, int64_t available) {
    return fail("out of memory: {} needed, {} available", format_bytes(needed), format_bytes(available));
}

// Addresses with no memory behind them yet. The kernel uses a huge page only where all of it is accessible, so asking
// for them never takes more than was committed.
Result<std::byte*> map_addresses(int64_t bytes) {
    const int64_t slack = bytes >= huge_page ? huge_page : 0;
    void* mapped = mmap(nullptr, bytes + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) {
        if (const auto left = available_address_space())
            return fail("{} under the limit on address space (ulimit -v)", out_of_memory(bytes + slack, *left).message);
        return out_of_memory(bytes, available_memory());
    }
    auto* start = static_cast<std::byte*>(mapped);
    if (slack == 0) return start;
    const int64_t lead = -reinterpret_cast<uintptr_t>(start) % huge_page;
    if (lead > 0) munmap(start, lead);
    munmap(start + lead + bytes, slack - lead);
    madvise(start + lead, bytes, MADV_HUGEPAGE);
    return start + lead;
}

}  // namespace

class Memory::Mapping : public CpuBuffer {
public:
    Mapping(Memory& memory, std::byte* data, int64_t size) : CpuBuffer(data), memory_(memory), size_(size) {}
    Mapping(const Mapping&) = delete;
    Mapping& operator=(const Mapping&) = delete;
    ~Mapping() override {
        munmap(data(), size_);
        memory_.release(committed_);
    }

    Status commit(int64_t bytes) override {
        if (bytes <= committed_) return {};
        if (bytes > size_) return fail("cannot commit {} of a {} buffer", format_bytes(bytes), format_bytes(size_));
        const int64_t more = whole_pages(bytes) - committed_;
        SKIFF_TRY(memory_.promise(more));
        if (mprotect(data() + committed_, more, PROT_READ | PROT_WRITE) != 0) {
            memory_.release(more);
            return fail("out of memory: the system refused {}: {}", format_bytes(more), std::strerror(errno));
        }
        committed_ += more;
        return {};
    }

private:
    Memory& memory_;
    int64_t size_;
    int64_t committed_ = 0;
};

// The system does not know of promised pages until they are touched.
int64_t Memory::unpromised() const {
    const int64_t untouched = std::max<int64_t>(0, promised_ - resident_private_memory());
    return std::max<int64_t>(0, available_memory() - untouched);
}

int64_t Memory::available() const {
    const std::lock_guard lock(mutex_);
    return std::min(unpromised(), available_address_space().value_or(INT64_MAX));
}

Status Memory::promise(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (bytes > credit_) {
        const int64_t left = unpromised();
        if (bytes > left) return out_of_memory(bytes, left);
        credit_ = bytes + std::min(max_credit, (left - bytes) / 16);
    }
    credit_ -= bytes;
    promised_ += bytes;
    return {};
}

void Memory::release(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    promised_ -= bytes;
}

Result<std::unique_ptr<Buffer>> Memory::reserve(int64_t bytes) {
    SKIFF_ASSERT(bytes >= 0);
    if (bytes > max_mapping) return out_of_memory(bytes, available());
    SKIFF_ASSIGN(std::byte* const data, map_addresses(whole_pages(bytes)));
    interleave({data, static_cast<size_t>(whole_pages(bytes))}, node_ids_);
    return std::make_unique<Mapping>(*this, data, whole_pages(bytes));
}

}  // namespace skiff::cpu
