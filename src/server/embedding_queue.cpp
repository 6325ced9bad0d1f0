#include "server/embedding_queue.h"

#include <utility>

namespace skiff::server {

EmbeddingQueue::EmbeddingQueue(Embedder embedder, int64_t capacity)
    : embedder_(std::move(embedder)), capacity_(capacity), thread_([this] { work(); }) {}

EmbeddingQueue::~EmbeddingQueue() {
    {
        const std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
}

bool EmbeddingQueue::submit(Order order) {
    const std::lock_guard lock(mutex_);
    if (open_orders_ >= capacity_) return false;
    open_orders_++;
    arrived_.push_back(std::move(order));
    wake_.notify_one();
    return true;
}

void EmbeddingQueue::work() {
    while (true) {
        {
            std::unique_lock lock(mutex_);
            wake_.wait(lock, [this] { return stopping_ || !arrived_.empty() || !orders_.empty(); });
            if (stopping_) return;
            for (Order& order : std::exchange(arrived_, {})) orders_.push_back(std::move(order));
        }
        open_orders_ -= std::erase_if(orders_, [](const Order& order) { return order.abandoned->load(); });
        if (!orders_.empty()) step();
    }
}

// An order that is not done goes to the back, so that a large one holds up no other.
void EmbeddingQueue::step() {
    const ContextOptions& options = embedder_.context().options();
    std::vector<JoinedTexts> batch;
    std::vector<size_t> shares;  // by order
    int64_t tokens = 0;
    bool full = false;
    for (auto order = orders_.begin(); order != orders_.end() && !full; ++order) {
        size_t& share = shares.emplace_back();
        for (const JoinedTexts& input : std::span(order->inputs).subspan(order->rows.size())) {
            full = !batch.empty() && (std::ssize(batch) == options.sequences ||
                                      tokens + std::ssize(input.tokens) > options.micro_batch_tokens);
            if (full) break;
            batch.push_back(input);
            tokens += std::ssize(input.tokens);
            share++;
        }
    }
    if (shares.back() == 0) shares.pop_back();

    Result<Rows> rows = embedder_.embed(batch);
    if (rows) embedded_tokens_ += tokens;
    size_t next = 0;
    for (const size_t share : shares) {
        Order order = std::move(orders_.front());
        orders_.pop_front();
        for (size_t i = 0; rows && i < share; i++) order.rows.push_back(std::move((*rows)[next++]));
        if (rows && order.rows.size() < order.inputs.size()) {
            orders_.push_back(std::move(order));
            continue;
        }
        open_orders_--;
        order.done(rows ? Result<Rows>(std::move(order.rows)) : rows.error());
    }
}

}  // namespace skiff::server
