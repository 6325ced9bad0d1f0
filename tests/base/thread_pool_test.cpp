#include "base/thread_pool.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "base/files.h"
#include "base/host.h"
#include "support/test_support.h"

namespace skiff {
namespace {

using test::fails_with;
using test::must;

TEST(ThreadPool, RunsEachItemOnceWithAThreadIndexOfItsOwn) {
    for (const int threads : {1, 2, 5}) {
        const auto pool = must(ThreadPool::create(threads));
        std::vector<std::atomic<int>> inside(threads);
        for (int count = 0; count < 200; count++) {
            std::vector<int> runs(count);
            pool->for_each(count, [&](int64_t item, int thread) {
                EXPECT_EQ(inside.at(thread)++, 0);
                runs.at(item)++;
                inside.at(thread)--;
            });
            EXPECT_EQ(std::ranges::count(runs, 1), count);
        }
    }
}

TEST(ThreadPool, RunsCoverEachItemOnceAndKeepToTheirLength) {
    for (const int threads : {1, 3}) {
        const auto pool = must(ThreadPool::create(threads));
        for (int round = 0; round < 300; round++) {
            const int64_t count = round * 7 % 200, longest = 1 + round % 3 * 9;
            std::vector<std::atomic<int>> visits(count);
            pool->for_runs(count, longest, [&](ItemRun run, int) {
                EXPECT_TRUE(run.count >= 1 && run.count <= longest) << run.count;
                for (int64_t i = 0; i < run.count; i++) visits.at(run.first + i)++;
            });
            EXPECT_EQ(std::count(visits.begin(), visits.end(), 1), count);
        }
    }
}

// This hangs unless the worker wakes and takes the stalled caller's items as well as its own.
TEST(ThreadPool, ASleepingWorkerTakesOverFromAStalledThread) {
    const auto pool = must(ThreadPool::create(2));
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    std::atomic<int> started = 0, done = 0;
    pool->for_each(50, [&](int64_t, int) {
        if (started++ == 0)
            while (done < 49) std::this_thread::yield();
        done++;
    });
    EXPECT_EQ(done, 50);
}

TEST(ThreadPool, TheCallerWaitsForASlowWorker) {
    const auto pool = must(ThreadPool::create(2));
    std::atomic<bool> worker_started = false, worker_done = false;
    pool->for_each(2, [&](int64_t, int thread) {
        if (thread == 0) {
            while (!worker_started) std::this_thread::yield();
        } else {
            worker_started = true;
            std::this_thread::sleep_for(std::chrono::milliseconds(5));
            worker_done = true;
        }
    });
    EXPECT_TRUE(worker_done);
}

TEST(ThreadPool, CallersOnSeveralThreadsTakeTurns) {
    const auto pool = must(ThreadPool::create(3));
    std::atomic<int64_t> sum = 0;
    const auto add = [&] {
        for (int round = 0; round < 100; round++) pool->for_each(10, [&](int64_t item, int) { sum += item; });
    };
    std::thread other(add);
    add();
    other.join();
    EXPECT_EQ(sum, 2 * 100 * 45);
}

// A worker that never slept would hang this.
TEST(ThreadPool, IdleWorkersSleep) {
    const auto pool = must(ThreadPool::create(2));
    std::atomic<pid_t> worker = 0;
    pool->for_each(2, [&](int64_t, int thread) {
        if (thread == 1) worker = gettid();
        while (worker == 0) std::this_thread::yield();
    });
    const auto state = [&] {
        const std::string fields = must(read_file(fmt::format("/proc/self/task/{}/stat", worker.load())));
        return fields.at(fields.rfind(')') + 2);
    };
    while (state() != 'S') std::this_thread::yield();
}

TEST(ThreadPool, FollowsTheAffinityMask) {
    std::thread([] {
        cpu_set_t one = {};
        CPU_SET(allowed_processors().back(), &one);
        ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
        EXPECT_EQ(must(ThreadPool::create())->size(), 1);
    }).join();
}

TEST(ThreadPool, ChecksItsSize) {
    EXPECT_EQ(must(ThreadPool::create())->size(), usable_cores());
    EXPECT_TRUE(fails_with(ThreadPool::create(-1), "cannot use -1 threads"));
    EXPECT_TRUE(fails_with(ThreadPool::create(100000), "give 1 to 1024"));
}

}  // namespace
}  // namespace skiff
