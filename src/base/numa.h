// Placing threads and memory on machines with several NUMA nodes. All of it is advice: where the system refuses, as
// containers often do, work only runs slower.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <thread>
#include <vector>

namespace skiff {

struct NumaNode {
    int id;
    std::vector<int> processors;
};

// The nodes of the processors that this thread may run on, with those alone, by id. `root` is as in host.h.
std::vector<NumaNode> numa_nodes(const std::string& root = "");

// A node's id for each thread. Nodes get runs of threads, in proportion to their processors.
std::vector<int> divide_threads(int threads, std::span<const NumaNode> nodes);

void keep_on_node(std::thread& thread, const NumaNode& node);

// Both are for memory that starts a page and is untouched, and leave it alone if the user chose a policy, as numactl
// does. The first cuts it into equal parts, one for each id. The second deals out its pages in turn.
void place_in_parts(std::span<std::byte> memory, std::span<const int> node_ids);
void interleave(std::span<std::byte> memory, std::span<const int> node_ids);

}  // namespace skiff
