#include "server/scheduler.h"

#include <algorithm>
#include <utility>

namespace skiff::server {

Scheduler::Scheduler(Generator& generator, int64_t slots, int64_t queue, std::function<void(Task)> executor)
    : generator_(generator),
      capacity_(slots + queue),
      executor_(std::move(executor)),
      slot_tokens_(slots),
      statistics_{.load = generator.load(), .slots = std::vector<SlotStatus>(slots)},
      published_(statistics_),
      thread_([this] { work(); }) {}

Scheduler::~Scheduler() {
    {
        const std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
}

std::optional<Scheduler::Ticket> Scheduler::submit(std::vector<Request> choices, int slot,
                                                   std::shared_ptr<Listener> listener) {
    const std::lock_guard lock(mutex_);
    if (open_choices_ + std::ssize(choices) > capacity_) {
        refused_++;
        return std::nullopt;
    }
    open_choices_ += std::ssize(choices);
    const Ticket ticket = next_ticket_++;
    tasks_.emplace_back([this, ticket, slot, choices = std::move(choices), listener = std::move(listener)]() mutable {
        start(ticket, std::move(choices), slot, listener);
    });
    wake_.notify_one();
    return ticket;
}

void Scheduler::cancel(Ticket ticket) {
    run([this, ticket] {
        for (const auto& [request, choice] : choices_)
            if (choice.ticket == ticket) generator_.cancel(request);
    });
}

void Scheduler::run(Task task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    wake_.notify_one();
}

Statistics Scheduler::statistics() const {
    const std::lock_guard lock(mutex_);
    Statistics statistics = published_;
    statistics.waiting = open_choices_ - std::ssize(statistics.load.running);
    statistics.refused = refused_;
    return statistics;
}

void Scheduler::work() {
    for (bool stopping = false; !stopping;) {
        std::vector<Task> tasks;
        {
            std::unique_lock lock(mutex_);
            wake_.wait(lock, [this] { return stopping_ || !tasks_.empty() || !generator_.idle(); });
            tasks.swap(tasks_);
            stopping = stopping_;
        }
        for (const Task& task : tasks) task();
        if (stopping)
            for (const auto& [request, choice] : choices_) generator_.cancel(request);
        step();
    }
}

void Scheduler::start(Ticket ticket, std::vector<Request> choices, int slot,
                      const std::shared_ptr<Listener>& listener) {
    Status status;
    std::vector<RequestId> started;
    for (size_t index = 0; status && index < choices.size(); index++) {
        std::vector<Token> tokens = choices[index].prompt;
        const Result<RequestId> request = generator_.submit(std::move(choices[index]));
        if (!request) {
            status = request.error();
            continue;
        }
        started.push_back(*request);
        choices_.emplace(*request, Choice{ticket, index, listener, std::move(tokens), slot});
    }
    if (!status) {
        for (const RequestId request : started) {
            generator_.cancel(request);
            choices_.erase(request);
        }
        publish(std::ssize(choices));
    }
    executor_([listener, ticket, status] { listener->started(ticket, status); });
}

// A request that was preempted keeps its slot, so there may be none for the one that runs in its place.
void Scheduler::seat(RequestId request, Choice& choice) {
    std::vector<SlotStatus>& slots = statistics_.slots;
    if (choice.slot != any_slot) return;
    const auto slot = choice.wanted_slot != any_slot && !slots[choice.wanted_slot].busy
                          ? slots.begin() + choice.wanted_slot
                          : std::ranges::find(slots, false, &SlotStatus::busy);
    if (slot == slots.end()) return;
    *slot = {.busy = true, .request = request, .prompt_tokens = std::ssize(choice.tokens)};
    choice.slot = static_cast<int>(slot - slots.begin());
}

void Scheduler::step() {
    std::vector<Event> events;
    if (!generator_.idle()) {
        events = generator_.step();
        statistics_.steps++;
    }
    std::vector<Delivery> deliveries;
    int64_t ended = 0;
    for (Event& event : events) {
        const auto found = choices_.find(event.request);
        if (found == choices_.end()) continue;
        Choice& choice = found->second;
        if (event.token) {
            seat(event.request, choice);
            choice.tokens.push_back(*event.token);
            statistics_.generated_tokens++;
            if (choice.slot != any_slot) statistics_.slots[choice.slot].generated_tokens++;
        }
        const bool last = event.completion.has_value();
        if (last && !event.token && event.completion->reason != FinishReason::cancelled) seat(event.request, choice);
        if (last) count(*event.completion);
        const int slot = choice.wanted_slot != any_slot ? choice.wanted_slot : choice.slot;
        deliveries.push_back({choice.listener, choice.index, std::move(event), slot});
        if (!last) continue;
        if (choice.slot != any_slot) statistics_.slots[choice.slot].busy = false;
        if (slot != any_slot) slot_tokens_[slot] = std::move(choice.tokens);
        choices_.erase(found);
        ended++;
    }
    // First, so that a client which has its answer finds it counted, and its place free.
    publish(ended);
    if (deliveries.empty()) return;
    executor_([deliveries = std::move(deliveries)]() mutable {
        for (Delivery& one : deliveries) one.listener->received(one.choice, std::move(one.event), one.slot);
    });
}

void Scheduler::count(const Completion& completion) {
    (completion.reason == FinishReason::cancelled ? statistics_.cancelled : statistics_.finished)++;
    if (completion.prompt_seconds == 0) return;  // it never got through its prompt
    statistics_.prompt_tokens += completion.prompt_tokens - completion.cached_tokens;
    statistics_.cached_tokens += completion.cached_tokens;
    statistics_.prompt_seconds += completion.prompt_seconds;
    statistics_.generation_seconds += completion.generation_seconds;
}

void Scheduler::publish(int64_t ended) {
    statistics_.load = generator_.load();
    for (const RequestProgress& progress : statistics_.load.running) {
        Choice& choice = choices_.at(progress.request);
        seat(progress.request, choice);
        if (choice.slot != any_slot) statistics_.slots[choice.slot].held_tokens = progress.held_tokens;
    }
    const std::lock_guard lock(mutex_);
    open_choices_ -= ended;
    published_ = statistics_;
}

}  // namespace skiff::server
