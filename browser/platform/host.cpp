// base/host.h and base/numa.h for a worker, which has one thread and cannot see the machine.
#include "base/host.h"

#include <emscripten/heap.h>
#include <malloc.h>

#include "base/numa.h"
#include "browser/platform/script.h"

namespace skiff {

int usable_cores(const std::string& /*root*/) { return 1; }

int64_t available_memory(const std::string& /*root*/) { return script::machine_bytes(); }

std::optional<int64_t> available_address_space() {
    const size_t never_used = emscripten_get_heap_max() - *emscripten_get_sbrk_ptr();
    return static_cast<int64_t>(never_used + mallinfo().fordblks);
}

std::string processor_name() { return "WebAssembly"; }

std::vector<NumaNode> numa_nodes(const std::string& /*root*/) { return {}; }
std::vector<int> divide_threads(int threads, std::span<const NumaNode> /*nodes*/) { return std::vector<int>(threads); }
void keep_on_node(std::thread& /*thread*/, const NumaNode& /*node*/) {}
void place_in_parts(std::span<std::byte> /*memory*/, std::span<const int> /*node_ids*/) {}

}  // namespace skiff
