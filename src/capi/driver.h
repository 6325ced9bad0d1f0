// The thread that steps a model's engine. Readers on other threads take its events.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "capi/boundary.h"
#include "engine/engine.h"

namespace skiff::capi {

using Deadline = std::optional<std::chrono::steady_clock::time_point>;

// No call waits for a step, but for take() and the destructor.
class Driver {
public:
    // One request's way to its reader. The driver's mutex guards it.
    class Channel {
        friend Driver;
        Request request_;
        bool cancelled_ = false;
        std::deque<Event> events_;
        std::condition_variable arrived_;
    };

    Driver(std::unique_ptr<Context> context, Tokenizer tokenizer);
    Driver(const Driver&) = delete;
    Driver& operator=(const Driver&) = delete;
    ~Driver();

    // What Engine::submit() would refuse, so that the caller hears of it at once.
    Status check(const Request& request) const;
    std::shared_ptr<Channel> start(Request request);
    void cancel(Channel& channel);
    // Not after the request's last event.
    Outcome take(Channel& channel, Deadline deadline, Event& event);

private:
    bool is_wanted() const;
    void submit_arrivals();
    void deliver(std::vector<Event> events);
    void run();

    Engine engine_;

    std::mutex mutex_;
    std::condition_variable wake_;
    std::vector<std::shared_ptr<Channel>> arrivals_;
    std::map<RequestId, std::shared_ptr<Channel>> submitted_;
    Outcome health_;  // after an exception the engine may be halfway through a change, and runs no more
    bool stopping_ = false;

    std::thread thread_;
};

}  // namespace skiff::capi
