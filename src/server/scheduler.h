// The thread that owns the engine. Other threads hand it work, and hear back through an executor.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/engine.h"

namespace skiff::server {

struct EngineLoad {
    std::vector<RequestProgress> running;
    int64_t used_tokens = 0;  // the room of the pages that requests hold
    int64_t preemptions = 0;
    SpillCounts spill;
};

// What the scheduler needs of an Engine, so that its threads can be tested without a model.
class Generator {
public:
    virtual ~Generator() = default;

    virtual Result<RequestId> submit(Request request) = 0;
    virtual void cancel(RequestId request) = 0;
    virtual std::vector<Event> step() = 0;
    virtual bool idle() const = 0;
    virtual EngineLoad load() const = 0;
};

// llama-server's name for one of the places of running requests. Here they all share one cache.
struct SlotStatus {
    bool busy = false;
    RequestId request = -1;  // the present or the last
    int64_t prompt_tokens = 0, held_tokens = 0, generated_tokens = 0;
};

struct Statistics {
    EngineLoad load;
    std::vector<SlotStatus> slots;
    int64_t waiting = 0;
    // These are totals. The prompts' tokens are those that were computed, and the seconds are summed over requests.
    int64_t steps = 0, finished = 0, cancelled = 0, refused = 0;
    int64_t prompt_tokens = 0, cached_tokens = 0, generated_tokens = 0;
    double prompt_seconds = 0, generation_seconds = 0;
};

class Scheduler {
public:
    using Task = std::function<void()>;
    using Ticket = int64_t;
    static constexpr int any_slot = -1;

    // Called through the executor, in order.
    class Listener {
    public:
        virtual ~Listener() = default;
        // After an error nothing follows.
        virtual void started(Ticket ticket, const Status& status) = 0;
        virtual void received(size_t choice, Event event, int slot) = 0;
    };

    // The executor gets one task for each step. It must run them in order, on one thread.
    Scheduler(Generator& generator, int64_t slots, int64_t queue, std::function<void(Task)> executor);
    Scheduler(const Scheduler&) = delete;
    Scheduler& operator=(const Scheduler&) = delete;
    // Runs the tasks at hand, and cancels what is left.
    ~Scheduler();

    int64_t capacity() const { return capacity_; }
    // Takes all the choices, or with a full queue none. `slot` is where their tokens are to be remembered.
    std::optional<Ticket> submit(std::vector<Request> choices, int slot, std::shared_ptr<Listener> listener);
    // Takes effect before the next step.
    void cancel(Ticket ticket);
    Statistics statistics() const;

    // Runs a task between two steps. It may use the generator and slot_tokens().
    void run(Task task);
    // Of the last request that ended in the slot.
    std::vector<Token>& slot_tokens(int slot) { return slot_tokens_[slot]; }

private:
    struct Choice {
        Ticket ticket;
        size_t index;
        std::shared_ptr<Listener> listener;
        std::vector<Token> tokens;
        int wanted_slot;
        int slot = any_slot;
    };
    struct Delivery {
        std::shared_ptr<Listener> listener;
        size_t choice;
        Event event;
        int slot;
    };

    void work();
    void start(Ticket ticket, std::vector<Request> choices, int slot, const std::shared_ptr<Listener>& listener);
    void step();
    void seat(RequestId request, Choice& choice);
    void count(const Completion& completion);
    void publish(int64_t ended);

    Generator& generator_;
    int64_t capacity_;
    std::function<void(Task)> executor_;

    // The thread's own.
    std::map<RequestId, Choice> choices_;
    std::vector<std::vector<Token>> slot_tokens_;
    Statistics statistics_;

    mutable std::mutex mutex_;
    std::condition_variable wake_;
    std::vector<Task> tasks_;
    Statistics published_;
    int64_t open_choices_ = 0, refused_ = 0;
    Ticket next_ticket_ = 1;
    bool stopping_ = false;

    std::thread thread_;
};

}  // namespace skiff::server
