// The thread that owns an Embedder. The inputs of waiting requests share its steps.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "engine/embedder.h"

namespace skiff::server {

class EmbeddingQueue {
public:
    using Rows = std::vector<std::vector<float>>;

    struct Order {
        std::vector<JoinedTexts> inputs;         // at least one; each has passed Embedder::check()
        std::function<void(Result<Rows>)> done;  // called on the queue's thread, unless the order is abandoned
        std::shared_ptr<std::atomic<bool>> abandoned = std::make_shared<std::atomic<bool>>(false);
        Rows rows;
    };

    EmbeddingQueue(Embedder embedder, int64_t capacity);
    EmbeddingQueue(const EmbeddingQueue&) = delete;
    EmbeddingQueue& operator=(const EmbeddingQueue&) = delete;
    ~EmbeddingQueue();

    const Embedder& embedder() const { return embedder_; }
    // False if the queue is full.
    bool submit(Order order);
    int64_t open_orders() const { return open_orders_; }
    int64_t embedded_tokens() const { return embedded_tokens_; }

private:
    void work();
    void step();

    Embedder embedder_;
    int64_t capacity_;
    std::deque<Order> orders_;  // the thread's own
    std::atomic<int64_t> open_orders_ = 0, embedded_tokens_ = 0;

    std::mutex mutex_;
    std::condition_variable wake_;
    std::vector<Order> arrived_;
    bool stopping_ = false;

    std::thread thread_;
};

}  // namespace skiff::server
