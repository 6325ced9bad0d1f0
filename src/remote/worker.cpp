#include "remote/worker.h"

#include <arpa/inet.h>

#include "base/log.h"
#include "base/strings.h"
#include "device/registry.h"
#include "remote/fast_path.h"
#include "remote/session.h"

namespace skiff::remote {
namespace {

std::string join_address(const std::string& host, int port) {
    return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

// Tells the client why, if it can, and gives the same error.
Error turn_away(Link& link, Error reason) {
    static_cast<void>(link.send(Writer().number(0).text(reason.message).bytes, greeting_patience));
    return reason;
}

struct Introduction {
    int64_t device;  // -1 only asks how many there are
    DeviceOptions options;
};

Result<Introduction> greet(Link& link, const WorkerOptions& worker) {
    SKIFF_ASSIGN(const Bytes greeting, link.receive(greeting_patience));
    SKIFF_ASSIGN(const Digest challenge, random_challenge());
    SKIFF_TRY(link.send(write_greeting().data(challenge).bytes, greeting_patience));
    Reader first(greeting);
    SKIFF_TRY(read_greeting(first, "it"));

    SKIFF_ASSIGN(const Bytes message, link.receive(greeting_patience));
    SKIFF_ASSIGN(const Digest expected, answer_challenge(challenge, worker.key));
    Reader reader(message);
    if (!is_same_secret(reader.data(), expected) && !worker.key.empty())
        return turn_away(link, fail("the key is wrong or missing: see --rpc-key"));
    Introduction introduction = {reader.number(-1, std::ssize(worker.devices) - 1), {.threads = worker.threads}};
    introduction.options.reference_attention = reader.number(0, 1) != 0;
    introduction.options.reference_kernels = reader.number(0, 1) != 0;
    introduction.options.deterministic = reader.number(0, 1) != 0;
    if (!reader.status()) return turn_away(link, reader.status().error());
    return introduction;
}

}  // namespace

Worker::Worker(WorkerOptions options)
    : options_(std::move(options)), store_(options_.store_folder, options_.store_bytes) {}

Worker::~Worker() {
    if (listener_) listener_->close();
}

Result<std::unique_ptr<Worker>> Worker::start(WorkerOptions options) {
    std::unique_ptr<Worker> worker(new Worker(std::move(options)));
    const WorkerOptions& own = worker->options_;
    if (own.key.empty() && !worker->is_on_loopback())
        return fail("a worker on {} can be reached from other machines, and so needs --rpc-key", printable(own.host));
    SKIFF_ASSIGN(worker->listener_, open_listener(join_address(own.host, own.port), own.tls));
    return worker;
}

std::string Worker::address() const { return join_address(options_.host, listener_->port()); }

bool Worker::is_on_loopback() const {
    in_addr old_style = {};
    if (inet_pton(AF_INET, options_.host.c_str(), &old_style) == 1)
        return ntohl(old_style.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return options_.host == "::1" || options_.host == "localhost";
}

void Worker::attend(std::chrono::milliseconds time) {
    std::unique_ptr<Link> link = listener_->accept(time);
    visits_.forget_ended();
    if (!link) return;
    const std::string peer = link->peer();
    visits_.admit(peer, [this, guest = std::move(link)]() mutable { return serve(std::move(guest)); });
}

Status Worker::serve(std::unique_ptr<Link> link) {
    SKIFF_ASSIGN(const Introduction client, greet(*link, options_));
    Writer welcome;
    welcome.number(1).number(std::ssize(options_.devices));
    if (client.device < 0) return link->send(welcome.bytes, greeting_patience);

    Result<std::unique_ptr<Device>> device = open_device(options_.devices[client.device], client.options);
    if (!device) return turn_away(*link, device.error());
    welcome.text((*device)->description()).number((*device)->preferred_micro_batch());
    const MemoryOverhead overhead = (*device)->memory_overhead();
    welcome.number(overhead.reserve_unit).number(overhead.loading_bytes);
    const Result<std::unique_ptr<Session>> session = Session::open(*std::move(device), options_.memory_limit, store_);
    if (!session) return turn_away(*link, session.error());
    SKIFF_TRY(link->send(welcome.bytes));
    SKIFF_ASSIGN(link, take_fast_path(std::move(link), !options_.tls.certificate.empty()));

    const std::string peer = link->peer();
    int64_t requests = 0, bytes = 0;
    for (Result<Bytes> request = link->receive(); request; request = link->receive()) {
        requests++;
        bytes += std::ssize(*request);
        if (!link->send((*session)->answer(*request))) break;
    }
    log_message(LogLevel::info, "the client at {} has left, after {} requests of {} bytes in all", peer, requests,
                bytes);
    return {};
}

}  // namespace skiff::remote
