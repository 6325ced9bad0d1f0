#include "base/numa.h"

#include <linux/mempolicy.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/host.h"
#include "base/numeric.h"
#include "base/result.h"

namespace skiff {
namespace {

// The kernel's masks of processors and of nodes.
class BitMask {
public:
    explicit BitMask(std::span<const int> members) : words_(std::ranges::max(members) / word_bits + 1) {
        for (const int member : members) words_[member / word_bits] |= 1UL << member % word_bits;
    }
    const unsigned long* data() const { return words_.data(); }
    size_t bytes() const { return words_.size() * sizeof(long); }

private:
    static constexpr int word_bits = 8 * sizeof(long);
    std::vector<unsigned long> words_;
};

void set_policy(std::span<std::byte> memory, int policy, std::span<const int> node_ids) {
    int users = MPOL_DEFAULT;
    if (syscall(SYS_get_mempolicy, &users, nullptr, 0UL, nullptr, 0UL) != 0 || users != MPOL_DEFAULT) return;
    const BitMask mask(node_ids);
    // The kernel reads one bit fewer than it is told.
    syscall(SYS_mbind, memory.data(), memory.size(), policy, mask.data(), 8 * mask.bytes() + 1, 0U);
}

// A processor's folder has a link such as "node1".
int node_of(int processor, const std::string& root) {
    std::error_code ignored;
    const std::string folder = fmt::format("{}/sys/devices/system/cpu/cpu{}", root, processor);
    for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
        const std::string name = entry.path().filename();
        if (name.starts_with("node")) return static_cast<int>(std::strtol(&name[4], nullptr, 10));
    }
    return 0;
}

}  // namespace

std::vector<NumaNode> numa_nodes(const std::string& root) {
    std::map<int, std::vector<int>> by_id;
    for (const int processor : allowed_processors()) by_id[node_of(processor, root)].push_back(processor);
    std::vector<NumaNode> nodes;
    nodes.reserve(by_id.size());
    for (auto& [id, processors] : by_id) nodes.push_back({id, std::move(processors)});
    return nodes;
}

std::vector<int> divide_threads(int threads, std::span<const NumaNode> nodes) {
    std::vector<int> by_processor, by_thread(threads);
    for (const NumaNode& node : nodes) by_processor.insert(by_processor.end(), node.processors.size(), node.id);
    for (size_t thread = 0; thread < by_thread.size(); thread++)
        by_thread[thread] = by_processor[thread * by_processor.size() / threads];
    return by_thread;
}

void keep_on_node(std::thread& thread, const NumaNode& node) {
    const BitMask mask(node.processors);
    pthread_setaffinity_np(thread.native_handle(), mask.bytes(), reinterpret_cast<const cpu_set_t*>(mask.data()));
}

void place_in_parts(std::span<std::byte> memory, std::span<const int> node_ids) {
    const auto start_of = [&](size_t part) {
        return std::min<size_t>(round_up(memory.size() * part / node_ids.size(), sysconf(_SC_PAGESIZE)), memory.size());
    };
    for (size_t first = 0, end = 0; first < node_ids.size(); first = end) {
        while (end < node_ids.size() && node_ids[end] == node_ids[first]) end++;
        set_policy(memory.subspan(start_of(first), start_of(end) - start_of(first)), MPOL_PREFERRED,
                   node_ids.subspan(first, 1));
    }
}

void interleave(std::span<std::byte> memory, std::span<const int> node_ids) {
    if (!node_ids.empty()) set_policy(memory, MPOL_INTERLEAVE, node_ids);
}

}  // namespace skiff
