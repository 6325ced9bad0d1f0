#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/numa.h"
#include "base/result.h"

namespace skiff {

struct ItemRun {
    int64_t first, count;
};

// Runs loops on several threads, the caller's among them.
//
// Each thread starts on a run of items of its own and then takes what others have not reached. A loop ends when its
// items are done, not when every thread has shown up, so a slow or descheduled thread delays only the item it holds.
// Idle threads spin briefly, then sleep.
class ThreadPool {
public:
    static constexpr int max_threads = 1024;

    // 0 threads means usable_cores(). With several nodes, each worker stays on one; the caller is left free.
    static Result<std::unique_ptr<ThreadPool>> create(int threads = 0, std::span<const NumaNode> nodes = numa_nodes());
    ThreadPool(const ThreadPool&) = delete;
    ThreadPool& operator=(const ThreadPool&) = delete;
    ~ThreadPool();

    int size() const { return static_cast<int>(shares_.size()); }

    // For each thread, or empty on one node.
    std::span<const int> node_ids() const { return node_ids_; }

    // Calls body(item, thread) for each item below `count`, and returns when all are done. No two calls of one loop
    // run at once with the same `thread`, which is below size(). The body must not use the pool, and may
    // throw only std::bad_alloc. That reaches the caller once no call is running, and some items may be left undone.
    template <class Body>
    void for_each(int64_t count, const Body& body) {
        for_runs(count, 1, [&](ItemRun run, int thread) { body(run.first, thread); });
    }

    // The same for body(run, thread), with up to `longest` items at once. Runs shrink as the items do, so that threads
    // seldom stop to claim one and still end together.
    template <class Body>
    void for_runs(int64_t count, int64_t longest, const Body& body) {
        const auto call = [](const void* erased, ItemRun run, int thread) {
            (*static_cast<const Body*>(erased))(run, thread);
        };
        run(count, {call, &body, longest});
    }

private:
    static constexpr int cache_line = 128;  // with its neighbour, which processors fetch along

    struct Job {
        void (*call)(const void* body, ItemRun run, int thread);
        const void* body;
        int64_t longest;
        void call_in_runs(ItemRun all, int thread) const;
    };

    // The unclaimed items of one thread: the next in the low half, the end in the high half.
    struct alignas(cache_line) Share {
        std::atomic<uint64_t> range = 0;
        bool claim(int64_t longest, ItemRun& run);
    };

    // A counter that threads can wait on. Changing it costs a system call only if one of them went to sleep.
    struct alignas(cache_line) Signal {
        std::atomic<int32_t> value = 0;
        std::atomic<bool> has_sleepers = false;
        std::mutex mutex;
        std::condition_variable changed;
        void wait_for_change(int32_t seen);
        void wake();
    };

    explicit ThreadPool(int threads) : shares_(threads) {}
    void run(int64_t count, Job job);
    void work(int thread);
    int helped(int thread, int step) const;
    void serve(int thread);

    Signal generation_;
    Signal unfinished_;
    Job job_ = {};
    std::atomic<int64_t> longest_ = 1;  // the job's, for threads that hold no item yet
    std::atomic<bool> stopping_ = false;
    std::atomic<bool> out_of_memory_ = false;  // in this loop
    std::vector<Share> shares_;
    std::vector<int> node_ids_;
    std::vector<std::thread> workers_;
    std::mutex caller_;
};

}  // namespace skiff
