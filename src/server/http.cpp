// The only file that includes Boost. One thread owns all sockets, so connections need no locks.
#include "server/http.h"

#include <fmt/format.h>

#include <array>
#include <atomic>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <set>
#include <thread>

#include "base/log.h"
#include "base/strings.h"

namespace skiff::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;
using Task = std::function<void()>;
using SteadyClock = std::chrono::steady_clock;

constexpr size_t max_connections = 4096;
constexpr size_t max_unparsed_bytes = 1 << 20;
constexpr size_t max_unsent_stream_bytes = 16 << 20;
constexpr std::chrono::seconds heartbeat_period{15};
// Closing a socket with unread data resets it, which can destroy the response on its way.
constexpr std::chrono::seconds lingering_time{5};
constexpr std::chrono::milliseconds accept_pause{100};

template <class View>
std::string copy_of(const View& view) {
    return {view.data(), view.size()};
}

// One body's part of the bytes of all. Only the network thread adds to them, but any thread may give a part back.
class BodyShare {
public:
    explicit BodyShare(std::atomic<size_t>& total) : total_(total) {}
    BodyShare(BodyShare&& other) noexcept : total_(other.total_), size_(std::exchange(other.size_, 0)) {}
    ~BodyShare() { release(); }

    bool grow(size_t size, size_t max_total) {
        if (total_ - size_ + size > max_total) return false;
        total_ += size - std::exchange(size_, size);
        return true;
    }
    void release() { total_ -= std::exchange(size_, 0); }

private:
    std::atomic<size_t>& total_;
    size_t size_ = 0;
};

class Connection;

struct Network {
    explicit Network(const HttpOptions& settings)
        : options(settings), timeout(settings.timeout_seconds), workers(settings.workers) {}

    HttpOptions options;
    std::chrono::seconds timeout;
    HttpHandler* handler = nullptr;
    std::atomic<size_t> body_bytes = 0;  // outlives the tasks below, which hold shares of it
    asio::io_context context{1};
    asio::thread_pool workers;
    std::set<std::shared_ptr<Connection>> connections;
    bool draining = false;
};

class Connection : public std::enable_shared_from_this<Connection> {
public:
    Connection(Network& network, Tcp::socket socket)
        : network_(network), socket_(std::move(socket)), timer_(network.context) {}

    void start() {
        ErrorCode ignored;
        std::ignore = socket_.set_option(Tcp::no_delay(true), ignored);
        std::ignore = socket_.set_option(Tcp::socket::keep_alive(true), ignored);
        await_request();
    }

    void close_if_idle() {
        if (state_ == State::receiving && !parser_->got_some()) close();
    }

    bool answers(int64_t serial) const { return state_ == State::answering && serial == serial_; }
    bool left_during(int64_t serial) const { return abandoned_ && serial == serial_; }
    void on_abandon(Task callback) { on_abandon_ = std::move(callback); }

    void respond(const HttpResponse& response) {
        send_head(response, response.status == 204 ? "" : fmt::format("Content-Length: {}\r\n", response.body.size()));
        if (!head_only_) queued_ += response.body;
        finish();
    }

    void begin(const HttpResponse& response, std::string heartbeat) {
        keep_alive_ &= takes_chunks_;
        send_head(response, takes_chunks_ ? "Transfer-Encoding: chunked\r\n" : "");
        heartbeat_ = std::move(heartbeat);
        write(response.body);
    }

    void write(std::string_view part) {
        if (queued_.size() > max_unsent_stream_bytes) return close();
        if (!part.empty()) queued_ += takes_chunks_ ? fmt::format("{:x}\r\n{}\r\n", part.size(), part) : part;
        flush();
    }

    void end() {
        if (takes_chunks_) queued_ += "0\r\n\r\n";
        finish();
    }

    // For a request that nobody is going to answer.
    void give_up() { head_sent_ ? close() : refuse(500, "the request could not be handled"); }

private:
    enum class State { receiving, answering, finishing, lingering, closed };

    void await_request() {
        if (network_.draining) return linger();
        state_ = State::receiving;
        serial_++;
        request_ = {};
        screened_ = head_sent_ = head_only_ = keep_alive_ = false;
        parser_.emplace();
        parser_->header_limit(max_header_bytes);
        parser_->body_limit(max_body_bytes);
        set_deadline(network_.timeout);
        parse();
        read();
    }

    // A read is always under way, since its end is how a client's leaving shows.
    void read() {
        if (reading_ || state_ == State::closed) return;
        reading_ = true;
        socket_.async_read_some(asio::buffer(arrived_), [self = shared_from_this()](ErrorCode error, size_t size) {
            self->reading_ = false;
            // A client that only stops sending still gets a response that is ready.
            if (error == asio::error::eof && self->state_ == State::finishing) return;
            if (error || self->unparsed_.size() > max_unparsed_bytes) return self->close();
            if (self->state_ != State::lingering) self->unparsed_.append(self->arrived_.data(), size);
            self->parse();
            self->read();
        });
    }

    void parse() {
        size_t used = 0;
        while (state_ == State::receiving && used < unparsed_.size()) {
            ErrorCode error;
            used += parser_->put(asio::buffer(unparsed_) + used, error);
            if (error == http::error::need_more) break;
            if (error) return refuse_malformed(error);
            if (parser_->is_header_done() && !std::exchange(screened_, true)) screen();
            if (state_ == State::receiving) count_body();
            if (state_ == State::receiving && parser_->is_done()) hand_over();
        }
        unparsed_.erase(0, used);
    }

    void read_head() {
        const auto& message = parser_->get();
        const std::string target = copy_of(message.target());
        const size_t mark = std::min(target.find('?'), target.size());
        head_only_ = message.method() == http::verb::head;
        takes_chunks_ = message.version() >= 11;
        request_ = {head_only_ ? "GET" : copy_of(message.method_string()), target.substr(0, mark),
                    target.substr(std::min(mark + 1, target.size()))};
        for (const auto& field : message)
            request_.headers.emplace_back(to_lower_ascii(copy_of(field.name_string())), copy_of(field.value()));
    }

    void screen() {
        if (parser_->content_length().value_or(0) > max_body_bytes) return refuse_malformed(http::error::body_limit);
        read_head();
        if (const std::optional<HttpResponse> response = network_.handler->screen(request_)) {
            keep_alive_ = parser_->is_done() && parser_->keep_alive();
            return respond(*response);
        }
        if (parser_->is_done() || to_lower_ascii(request_.header("expect").value_or("")) != "100-continue") return;
        queued_ += "HTTP/1.1 100 Continue\r\n\r\n";
        flush();
    }

    // What has arrived counts, so that a length that is only declared keeps nobody out.
    void count_body() {
        const size_t limit = network_.options.max_total_body_bytes;
        if (share_.grow(parser_->get().body().size(), limit)) return;
        refuse(503, fmt::format("the open requests are larger than {} MiB together: try again later", limit >> 20));
    }

    void hand_over();

    void refuse(int status, std::string message) {
        std::string().swap(parser_->get().body());
        share_.release();
        keep_alive_ = false;
        respond(network_.handler->refusal(request_, status, std::move(message)));
    }

    void refuse_malformed(ErrorCode error) {
        read_head();
        if (error == http::error::body_limit)
            refuse(413, fmt::format("the request is larger than {} MiB", max_body_bytes >> 20));
        else if (error == http::error::header_limit)
            refuse(431, fmt::format("the request's headers are larger than {} KiB", max_header_bytes >> 10));
        else
            refuse(400, fmt::format("the request is not valid HTTP: {}", error.message()));
    }

    void send_head(const HttpResponse& response, std::string_view framing) {
        log_message(LogLevel::debug, "{} {}: {}", printable(request_.method), printable(request_.path),
                    response.status);
        head_sent_ = true;
        keep_alive_ &= !network_.draining;
        const std::string reason = copy_of(http::obsolete_reason(http::int_to_status(response.status)));
        queued_ += fmt::format("HTTP/1.1 {} {}\r\nServer: skiff\r\nConnection: {}\r\n{}", response.status, reason,
                               keep_alive_ ? "keep-alive" : "close", framing);
        if (!response.content_type.empty()) queued_ += fmt::format("Content-Type: {}\r\n", response.content_type);
        for (const Headers& headers : {network_.handler->common_headers(request_), response.headers}) {
            for (const auto& [name, value] : headers)
                if (value.find_first_of("\r\n") == std::string::npos) queued_ += fmt::format("{}: {}\r\n", name, value);
        }
        queued_ += "\r\n";
    }

    void finish() {
        state_ = State::finishing;
        on_abandon_ = nullptr;
        heartbeat_.clear();
        flush();
    }

    void flush() {
        if (!sending_.empty() || queued_.empty()) return;
        sending_ = std::exchange(queued_, {});
        send_from(0);
    }

    void send_from(size_t offset) {
        if (state_ != State::receiving) set_deadline(network_.timeout);
        socket_.async_write_some(asio::buffer(sending_) + offset,
                                 [self = shared_from_this(), offset](ErrorCode error, size_t size) {
                                     error ? self->close() : self->sent(offset + size);
                                 });
    }

    void sent(size_t offset) {
        if (offset < sending_.size()) return send_from(offset);
        std::string().swap(sending_);
        if (!queued_.empty()) return flush();
        if (state_ == State::answering) set_deadline(heartbeat_period);
        if (state_ == State::finishing) keep_alive_ ? await_request() : linger();
    }

    void linger() {
        state_ = State::lingering;
        unparsed_.clear();
        ErrorCode ignored;
        std::ignore = socket_.shutdown(Tcp::socket::shutdown_send, ignored);
        set_deadline(parser_ && !parser_->is_done() ? lingering_time : std::chrono::seconds(0));
        read();
    }

    // Most deadlines only move the last one later, and then the timer is left alone.
    void set_deadline(std::chrono::seconds delay) {
        deadline_ = SteadyClock::now() + delay;
        if (!timing_ || deadline_ < timer_.expiry()) wait_for_deadline();
    }

    void wait_for_deadline() {
        if (state_ == State::closed) return;
        timing_ = true;
        timer_.expires_at(deadline_);
        timer_.async_wait([self = shared_from_this()](ErrorCode error) {
            if (error) return;
            self->timing_ = false;
            SteadyClock::now() < self->deadline_ ? self->wait_for_deadline() : self->time_out();
        });
    }

    void time_out() {
        if (state_ == State::answering && sending_.empty()) return write(heartbeat_);
        if (state_ != State::receiving || !parser_->got_some()) return close();
        set_deadline(lingering_time);
        refuse(408, fmt::format("the request did not arrive within {} s", network_.options.timeout_seconds));
    }

    void close() {
        if (state_ == State::closed) return;
        abandoned_ = state_ == State::answering;
        state_ = State::closed;
        ErrorCode ignored;
        std::ignore = socket_.close(ignored);
        timer_.cancel();
        if (const Task callback = std::exchange(on_abandon_, nullptr)) callback();
        network_.connections.erase(shared_from_this());
    }

    Network& network_;
    Tcp::socket socket_;
    State state_ = State::receiving;
    int64_t serial_ = 0;  // of the request

    std::array<char, 16 << 10> arrived_ = {};
    std::string unparsed_;
    std::optional<http::request_parser<http::string_body>> parser_;
    BodyShare share_{network_.body_bytes};
    HttpRequest request_;  // without the body
    bool reading_ = false, screened_ = false;

    std::string sending_, queued_, heartbeat_;
    bool head_sent_ = false, head_only_ = false, keep_alive_ = false, takes_chunks_ = true, abandoned_ = false;
    Task on_abandon_;

    asio::steady_timer timer_;
    SteadyClock::time_point deadline_;
    bool timing_ = false;
};

// Carries each call over to the network thread.
class ConnectionExchange : public Exchange {
public:
    ConnectionExchange(asio::io_context& context, std::weak_ptr<Connection> connection, int64_t serial,
                       HttpRequest request, BodyShare share)
        : context_(context),
          connection_(std::move(connection)),
          serial_(serial),
          share_(std::move(share)),
          request_(std::move(request)) {}
    ConnectionExchange(const ConnectionExchange&) = delete;
    ConnectionExchange& operator=(const ConnectionExchange&) = delete;
    // Queued, so that it comes after the calls of other threads.
    ~ConnectionExchange() override { asio::post(context_, while_answering(&Connection::give_up)); }

    const HttpRequest& request() const override { return request_; }

    void respond(HttpResponse response) override {
        send([response = std::move(response)](Connection& connection) { connection.respond(response); });
    }
    void begin(HttpResponse response, std::string heartbeat) override {
        send([response = std::move(response), heartbeat = std::move(heartbeat)](Connection& connection) {
            connection.begin(response, heartbeat);
        });
    }
    void write(std::string part) override {
        send([part = std::move(part)](Connection& connection) { connection.write(part); });
    }
    void end() override { send(&Connection::end); }

    void on_abandon(Task callback) override {
        asio::dispatch(context_, Task([weak = connection_, serial = serial_, callback = std::move(callback)] {
                           const std::shared_ptr<Connection> connection = weak.lock();
                           if (!connection || connection->left_during(serial))
                               callback();
                           else if (connection->answers(serial))
                               connection->on_abandon(callback);
                       }));
    }

private:
    using Action = std::function<void(Connection&)>;

    Task while_answering(Action action) const {
        return [weak = connection_, serial = serial_, action = std::move(action)] {
            const std::shared_ptr<Connection> connection = weak.lock();
            if (connection && connection->answers(serial)) action(*connection);
        };
    }
    void send(Action action) { asio::dispatch(context_, while_answering(std::move(action))); }

    asio::io_context& context_;
    std::weak_ptr<Connection> connection_;
    int64_t serial_;
    BodyShare share_;
    HttpRequest request_;
};

// Skiff throws nothing itself, but the standard library does when memory runs out.
bool run_catching(const Task& task) {
    try {
        task();
        return true;
    } catch (const std::exception& error) {
        log_message(LogLevel::warning, "a request failed: {}", error.what());
        return false;
    }
}

void Connection::hand_over() {
    state_ = State::answering;
    keep_alive_ = parser_->keep_alive();
    HttpRequest request = request_;
    request.body = std::move(parser_->get().body());
    const bool quick = request.body.empty();
    auto exchange = std::make_shared<ConnectionExchange>(network_.context, weak_from_this(), serial_,
                                                         std::move(request), std::move(share_));
    Task task = [handler = network_.handler, exchange = std::move(exchange)] {
        run_catching([&] { handler->handle(exchange); });
    };
    if (quick)
        asio::post(network_.context, std::move(task));
    else
        asio::post(network_.workers, std::move(task));
}

class BeastServer : public HttpServer {
public:
    explicit BeastServer(const HttpOptions& options)
        : network_(options), acceptor_(network_.context), pause_(network_.context) {}
    ~BeastServer() override { BeastServer::drain(); }

    Status bind() {
        const HttpOptions& options = network_.options;
        ErrorCode error;
        const auto found = Tcp::resolver(network_.context)
                               .resolve(options.host, std::to_string(options.port), Tcp::resolver::passive, error);
        if (error || found.empty()) return fail("cannot find the host {}: {}", options.host, error.message());
        endpoint_ = found.begin()->endpoint();
        for (const auto& entry : found)
            if (!endpoint_.address().is_v4()) endpoint_ = entry.endpoint();
        if (acceptor_.open(endpoint_.protocol(), error) ||
            acceptor_.set_option(Tcp::acceptor::reuse_address(true), error) || acceptor_.bind(endpoint_, error) ||
            acceptor_.listen(Tcp::acceptor::max_listen_connections, error))
            return fail("cannot listen on {}: {}", url(), error.message());
        endpoint_ = acceptor_.local_endpoint();
        return {};
    }

    int port() const override { return endpoint_.port(); }
    std::string url() const override {
        const std::string address = endpoint_.address().to_string();
        return fmt::format("http://{}:{}", endpoint_.address().is_v6() ? "[" + address + "]" : address, port());
    }
    bool on_loopback() const override { return endpoint_.address().is_loopback(); }

    void start(HttpHandler& handler) override {
        network_.handler = &handler;
        accept();
        thread_ = std::thread([this] {
            while (!run_catching([this] { network_.context.run(); })) {
            }
        });
    }

    void post(Task task) override { asio::post(network_.context, std::move(task)); }

    // Each open connection has a read under way, so the thread runs until the last is closed.
    void drain() override {
        if (!thread_.joinable()) return;
        post([this] {
            network_.draining = true;
            acceptor_.close();
            pause_.cancel();
            for (const auto& connection : std::set(network_.connections)) connection->close_if_idle();
        });
        thread_.join();
        network_.workers.join();
    }

private:
    void accept() {
        if (network_.draining) return;
        if (network_.connections.size() >= max_connections) return pause();
        acceptor_.async_accept([this](ErrorCode error, Tcp::socket socket) {
            if (network_.draining) return;
            if (error) return pause();  // as when file descriptors run out
            const auto connection = std::make_shared<Connection>(network_, std::move(socket));
            network_.connections.insert(connection);
            connection->start();
            accept();
        });
    }

    void pause() {
        pause_.expires_after(accept_pause);
        pause_.async_wait([this](ErrorCode /*error*/) { accept(); });
    }

    Network network_;
    Tcp::acceptor acceptor_;
    Tcp::endpoint endpoint_;
    asio::steady_timer pause_;
    std::thread thread_;
};

}  // namespace

Result<std::unique_ptr<HttpServer>> HttpServer::listen(const HttpOptions& options) {
    auto server = std::make_unique<BeastServer>(options);
    SKIFF_TRY(server->bind());
    return std::unique_ptr<HttpServer>(std::move(server));
}

}  // namespace skiff::server
