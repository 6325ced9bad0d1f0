// The clients of a server, each on a thread of its own.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <string>
#include <system_error>
#include <thread>

#include "base/log.h"
#include "base/result.h"

namespace skiff::remote {

class Visits {
public:
    Visits() = default;
    Visits(const Visits&) = delete;
    Visits& operator=(const Visits&) = delete;
    // Hangs up on every client, and then waits for their threads.
    ~Visits() {
        for (const Visit& visit : visits_)
            if (visit.hang_up) visit.hang_up();
    }

    void forget_ended() {
        visits_.remove_if([](const Visit& visit) { return visit.is_over.load(); });
    }

    // Calls serve(), which gives a Status, on a new thread, and then `hang_up`. What goes wrong is logged.
    template <class Serve>
    void admit(const std::string& peer, Serve serve, std::function<void()> hang_up = {}) {
        if (visits_.size() == max_visits) {
            log_message(LogLevel::warning, "{} is turned away: there are {} clients already", peer, max_visits);
            return;
        }
        Visit& visit = visits_.emplace_back();
        visit.hang_up = std::move(hang_up);
        try {
            visit.thread =
                std::jthread([&visit, peer, serve = std::move(serve)]() mutable { host(visit, peer, serve); });
        } catch (const std::system_error& error) {
            log_message(LogLevel::warning, "no thread for a client: {}", error.what());
            visits_.pop_back();
        }
    }

private:
    static constexpr size_t max_visits = 256;

    struct Visit {
        std::function<void()> hang_up;
        std::atomic<bool> is_over = false;
        std::jthread thread;
    };

    template <class Serve>
    static void host(Visit& visit, const std::string& peer, Serve& serve) {
        // The standard library throws when memory or threads run out, which should cost only this client its session.
        try {
            if (const Status served = serve(); !served)
                log_message(LogLevel::warning, "the client at {}: {}", peer, served.error().message);
        } catch (const std::exception& error) {
            log_message(LogLevel::warning, "the client at {}: {}", peer, error.what());
        }
        if (visit.hang_up) visit.hang_up();
        visit.is_over = true;
    }

    std::list<Visit> visits_;
};

}  // namespace skiff::remote
