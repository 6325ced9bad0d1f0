#include "base/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <new>
#include <system_error>

#include "base/host.h"

namespace skiff {
namespace {

// Long enough to bridge the serial parts of a step, which take less than waking a thread does.
constexpr std::chrono::microseconds spin_time(200);

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
}

}  // namespace

bool ThreadPool::Share::claim(int64_t longest, ItemRun& run) {
    for (uint64_t seen = range.load(std::memory_order_relaxed);;) {
        const int64_t first = static_cast<uint32_t>(seen), left = static_cast<int64_t>(seen >> 32) - first;
        if (left == 0) return false;
        run = {first, std::min(longest, (left + 1) / 2)};
        if (range.compare_exchange_weak(seen, seen + run.count, std::memory_order_acquire)) return true;
    }
}

void ThreadPool::Job::call_in_runs(ItemRun all, int thread) const {
    for (int64_t done = 0; done < all.count; done += longest)
        call(body, {all.first + done, std::min(longest, all.count - done)}, thread);
}

void ThreadPool::Signal::wait_for_change(int32_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + spin_time;
    do {
        for (int spin = 0; spin < 32; spin++, relax())
            if (value.load() != seen) return;
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] {
        has_sleepers = true;
        return value.load() != seen;
    });
}

void ThreadPool::Signal::wake() {
    if (!has_sleepers) return;
    {
        const std::lock_guard lock(mutex);
        has_sleepers = false;
    }
    changed.notify_all();
}

Result<std::unique_ptr<ThreadPool>> ThreadPool::create(int threads, std::span<const NumaNode> nodes) {
    if (threads < 0 || threads > max_threads) return fail("cannot use {} threads: give 1 to {}", threads, max_threads);
    std::unique_ptr<ThreadPool> pool(new ThreadPool(threads > 0 ? threads : std::min(usable_cores(), max_threads)));
    if (nodes.size() > 1 && pool->size() > 1) pool->node_ids_ = divide_threads(pool->size(), nodes);
    try {
        for (int thread = 1; thread < pool->size(); thread++)
            pool->workers_.emplace_back(&ThreadPool::serve, pool.get(), thread);
    } catch (const std::system_error& error) {
        return fail("cannot start {} threads: {}", pool->size(), error.what());
    }
    for (size_t thread = 1; thread < pool->node_ids_.size(); thread++)
        keep_on_node(pool->workers_[thread - 1], *std::ranges::find(nodes, pool->node_ids_[thread], &NumaNode::id));
    return pool;
}

ThreadPool::~ThreadPool() {
    stopping_ = true;
    generation_.value++;
    generation_.wake();
    for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int64_t count, Job job) {
    if (count <= 1 || size() == 1) {
        job.call_in_runs({0, count}, 0);
        return;
    }
    SKIFF_ASSERT(count <= INT32_MAX);
    const std::lock_guard lock(caller_);
    job_ = job;
    longest_.store(job.longest, std::memory_order_relaxed);
    unfinished_.value = static_cast<int32_t>(count);
    for (int thread = 0; thread < size(); thread++) {
        const uint64_t begin = count * thread / size(), end = count * (thread + 1) / size();
        shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
    }
    generation_.value++;
    generation_.wake();
    work(0);
    while (const int32_t left = unfinished_.value.load()) unfinished_.wait_for_change(left);
    if (out_of_memory_) {
        out_of_memory_ = false;
        throw std::bad_alloc();
    }
}

// Whose items a thread takes at each step: its own, then those of its node, whose memory is near, then the rest.
int ThreadPool::helped(int thread, int step) const {
    if (node_ids_.empty()) return (thread + step) % size();
    const auto [begin, end] = std::equal_range(node_ids_.begin(), node_ids_.end(), node_ids_[thread]);
    const auto first = static_cast<int>(begin - node_ids_.begin()), count = static_cast<int>(end - begin);
    return step < count ? first + (thread - first + step) % count : (first + step) % size();
}

// A thread may come late and find a newer loop. That is safe: it reads the job only while it holds an item, and the
// job cuts up a run that was claimed at an older loop's length.
void ThreadPool::work(int thread) {
    int32_t done = 0;
    for (int step = 0; step < size(); step++) {
        Share& share = shares_[helped(thread, step)];
        for (ItemRun run = {}; share.claim(longest_.load(std::memory_order_relaxed), run);
             done += static_cast<int32_t>(run.count)) {
            try {
                job_.call_in_runs(run, thread);
            } catch (const std::bad_alloc&) {
                out_of_memory_ = true;
            }
        }
    }
    if (done == 0) return;
    unfinished_.value -= done;
    unfinished_.wake();
}

void ThreadPool::serve(int thread) {
    for (;;) {
        const int32_t seen = generation_.value.load();
        if (stopping_) return;
        work(thread);
        generation_.wait_for_change(seen);
    }
}

}  // namespace skiff
