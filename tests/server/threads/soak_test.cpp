// The network thread, the workers and the scheduler under many clients, with a generator that needs no model.
#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <random>

#include "server/http.h"
#include "server/scheduler.h"

namespace skiff::server {
namespace {

constexpr int64_t slot_count = 4, queue_length = 8;
constexpr size_t room_for_bodies = 64 << 10;

// Counts up from the prompt's token.
class Counter : public Generator {
public:
    Result<RequestId> submit(Request request) override {
        if (request.prompt[0] < 0) return fail("a bad prompt");
        jobs_[++last_id_] = {request.prompt[0], request.max_tokens};
        return last_id_;
    }

    void cancel(RequestId request) override {
        if (jobs_.erase(request) > 0) events_.push_back({request, {}, "", Completion{FinishReason::cancelled}});
    }

    std::vector<Event> step() override {
        std::this_thread::sleep_for(std::chrono::microseconds(200));  // a model's work
        for (const RequestProgress& running : load().running) {
            auto& [next, left] = jobs_[running.request];
            events_.push_back({running.request, next++});
            if (--left != 0) continue;
            events_.back().completion = Completion{FinishReason::max_tokens};
            jobs_.erase(running.request);
        }
        return std::exchange(events_, {});
    }

    bool idle() const override { return jobs_.empty() && events_.empty(); }

    EngineLoad load() const override {
        EngineLoad load;
        for (auto job = jobs_.begin(); job != jobs_.end() && std::ssize(load.running) < slot_count; ++job)
            load.running.push_back({job->first});
        return load;
    }

private:
    std::map<RequestId, std::pair<Token, int64_t>> jobs_;
    std::vector<Event> events_;
    RequestId last_id_ = 0;
};

class CountStream : public Scheduler::Listener {
public:
    explicit CountStream(std::shared_ptr<Exchange> exchange) : exchange_(std::move(exchange)) {}

    void started(Scheduler::Ticket /*ticket*/, const Status& status) override {
        status ? exchange_->begin({}, "") : exchange_->respond({400});
    }
    void received(size_t /*choice*/, Event event, int /*slot*/) override {
        if (event.token) exchange_->write(fmt::format("{} ", *event.token));
        if (event.completion) exchange_->end();
    }

private:
    std::shared_ptr<Exchange> exchange_;
};

// A request's body is "FIRST COUNT".
class Soak : public testing::Test, public HttpHandler {
protected:
    Soak() { http->start(*this); }
    ~Soak() override { http->drain(); }

    std::optional<HttpResponse> screen(const HttpRequest& /*request*/) override { return std::nullopt; }
    HttpResponse refusal(const HttpRequest& /*request*/, int status, std::string /*message*/) override {
        return {status};
    }
    Headers common_headers(const HttpRequest& /*request*/) override { return {}; }

    void handle(std::shared_ptr<Exchange> exchange) override {
        const std::string& body = exchange->request().body;
        const Request request = {.prompt = {std::stoi(body)}, .max_tokens = std::stoi(body.substr(body.find(' ')))};
        const auto ticket = scheduler.submit({request}, Scheduler::any_slot, std::make_shared<CountStream>(exchange));
        if (!ticket) return exchange->respond({429});
        exchange->on_abandon([this, ticket] { scheduler.cancel(*ticket); });
        EXPECT_GE(scheduler.statistics().waiting, 0);
    }

    int send_request(int first, int count, size_t padding) const {
        const int client = socket(AF_INET, SOCK_STREAM, 0);
        const sockaddr_in address = {AF_INET, htons(http->port()), {htonl(INADDR_LOOPBACK)}};
        EXPECT_EQ(connect(client, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
        const std::string body = fmt::format("{} {}", first, count) + std::string(padding, ' ');
        const std::string request = fmt::format("POST / HTTP/1.0\r\nContent-Length: {}\r\n\r\n{}", body.size(), body);
        EXPECT_EQ(send(client, request.data(), request.size(), MSG_NOSIGNAL), std::ssize(request));
        return client;
    }

    // Leaves once it has `wanted` bytes.
    std::string ask(int first, int count, size_t wanted = SIZE_MAX, size_t padding = 0) const {
        const int client = send_request(first, count, padding);
        std::string response;
        std::array<char, 256> part = {};
        for (ssize_t size = 1; size > 0 && response.size() < wanted;) {
            size = recv(client, part.data(), part.size(), 0);
            response.append(part.data(), std::max<ssize_t>(size, 0));
        }
        close(client);
        return response;
    }

    static void expect_count(const std::string& response, int first, int count) {
        std::string wanted = "\r\n\r\n";
        for (int i = 0; i < count; i++) wanted += fmt::format("{} ", first + i);
        EXPECT_TRUE(response.starts_with("HTTP/1.1 200") && response.ends_with(wanted)) << response;
    }

    std::unique_ptr<HttpServer> http = *HttpServer::listen({.port = 0, .max_total_body_bytes = room_for_bodies});
    Counter counter;
    Scheduler scheduler{counter, slot_count, queue_length,
                        [this](Scheduler::Task task) { http->post(std::move(task)); }};
};

TEST_F(Soak, EveryClientThatStaysGetsItsOwnWholeAnswer) {
    constexpr int client_count = 16, answers_each = 15;
    const auto visit = [this](unsigned seed) {
        std::mt19937 random(seed);
        for (int answers = 0; answers < answers_each;) {
            const int first = static_cast<int>(random() % 100000), count = static_cast<int>(1 + random() % 20);
            if (random() % 3 == 0) ask(first, -1, random() % 2 * 100);  // endless, unless leaving ends it
            if (random() % 9 == 0) {
                EXPECT_TRUE(ask(-1, 1).starts_with("HTTP/1.1 4"));
            }
            const std::string response = ask(first, count);
            if (response.starts_with("HTTP/1.1 429")) continue;
            expect_count(response, first, count);
            answers++;
        }
    };
    std::vector<std::jthread> clients(client_count);
    for (unsigned i = 0; i < clients.size(); i++) clients[i] = std::jthread(visit, i);
    clients.clear();
    http->drain();

    Statistics end = scheduler.statistics();
    for (; end.waiting > 0 || !end.load.running.empty(); end = scheduler.statistics()) std::this_thread::yield();
    EXPECT_EQ(end.finished, client_count * answers_each);
    EXPECT_GT(end.cancelled, 0);
    EXPECT_TRUE(std::ranges::none_of(end.slots, &SlotStatus::busy));
}

TEST_F(Soak, BodiesShareTheirRoomAndGiveItBack) {
    constexpr size_t large = room_for_bodies * 3 / 4;
    const int endless = send_request(1, -1, large);
    while (scheduler.statistics().generated_tokens == 0) std::this_thread::yield();
    EXPECT_TRUE(ask(1, 2, SIZE_MAX, large).starts_with("HTTP/1.1 503"));
    expect_count(ask(1, 2), 1, 2);
    close(endless);

    // The room comes back a little after an answer has ended.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    for (int answers = 0; answers < 3;) {
        ASSERT_TRUE(std::chrono::steady_clock::now() < deadline);
        answers += ask(1, 2, SIZE_MAX, room_for_bodies - 16).starts_with("HTTP/1.1 200");
    }
}

TEST_F(Soak, DrainingWaitsForAnswers) {
    const std::jthread client([this] { expect_count(ask(1, 300), 1, 300); });
    while (scheduler.statistics().generated_tokens == 0) std::this_thread::yield();
    http->drain();
    EXPECT_EQ(scheduler.statistics().finished, 1);
}

}  // namespace
}  // namespace skiff::server
