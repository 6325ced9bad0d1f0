#include "capi/driver.h"

namespace skiff::capi {
namespace {

// Enough that a reader's pauses leave the device busy, and few enough that a forgotten stream costs little.
constexpr size_t read_ahead_events = 32;

}  // namespace

Driver::Driver(std::unique_ptr<Context> context, Tokenizer tokenizer)
    : engine_(std::move(context), std::move(tokenizer)), thread_([this] { run(); }) {}

Driver::~Driver() {
    {
        const std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
}

Status Driver::check(const Request& request) const {
    if (request.prompt.empty()) return fail("the prompt is empty");
    if (const Status fits = engine_.context().check_tokens(request.prompt); !fits)
        return fits.error().within("the prompt");
    return request.sampling.validate();
}

std::shared_ptr<Driver::Channel> Driver::start(Request request) {
    auto channel = std::make_shared<Channel>();
    channel->request_ = std::move(request);
    const std::lock_guard lock(mutex_);
    arrivals_.push_back(channel);
    wake_.notify_one();
    return channel;
}

void Driver::cancel(Channel& channel) {
    const std::lock_guard lock(mutex_);
    channel.cancelled_ = true;
    wake_.notify_one();
}

Outcome Driver::take(Channel& channel, Deadline deadline, Event& event) {
    std::unique_lock lock(mutex_);
    const auto is_settled = [&] { return !channel.events_.empty() || !health_; };
    if (!deadline)
        channel.arrived_.wait(lock, is_settled);
    else if (!channel.arrived_.wait_until(lock, *deadline, is_settled))
        return {fail("no piece has come yet"), SKIFF_ERROR_TIMEOUT};
    if (channel.events_.empty()) return health_;
    if (channel.events_.size() == read_ahead_events) wake_.notify_one();
    event = std::move(channel.events_.front());
    channel.events_.pop_front();
    return {};
}

// A step serves all requests, so one that is not being read still moves on with the others, and makes room for them.
bool Driver::is_wanted() const {
    return !arrivals_.empty() || std::ranges::any_of(submitted_, [](const auto& entry) {
        return entry.second->cancelled_ || entry.second->events_.size() < read_ahead_events;
    });
}

void Driver::submit_arrivals() {
    for (const std::shared_ptr<Channel>& channel : arrivals_) {
        if (const Result<RequestId> request = engine_.submit(std::move(channel->request_))) {
            submitted_.emplace(*request, channel);
        } else {
            channel->events_.push_back({.completion = Completion{.status = request.error()}});
            channel->arrived_.notify_one();
        }
    }
    arrivals_.clear();
}

void Driver::deliver(std::vector<Event> events) {
    for (Event& event : events) {
        const auto entry = submitted_.find(event.request);
        const bool last = event.completion.has_value();
        entry->second->events_.push_back(std::move(event));
        entry->second->arrived_.notify_one();
        if (last) submitted_.erase(entry);
    }
}

void Driver::run() {
    std::unique_lock lock(mutex_);
    try {
        while (true) {
            wake_.wait(lock, [this] { return stopping_ || is_wanted(); });
            if (stopping_) return;
            submit_arrivals();
            for (const auto& [request, channel] : submitted_)
                if (channel->cancelled_) engine_.cancel(request);
            lock.unlock();
            std::vector<Event> events = engine_.step();
            lock.lock();
            deliver(std::move(events));
        }
    } catch (...) {
        if (!lock) lock.lock();
        health_ = describe_exception();
        for (const auto& channel : arrivals_) channel->arrived_.notify_one();
        for (const auto& [request, channel] : submitted_) channel->arrived_.notify_one();
    }
}

}  // namespace skiff::capi
