#include "remote/client.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/strings.h"
#include "remote/digest.h"
#include "remote/fast_path.h"

namespace skiff::remote {
namespace {

constexpr size_t longest_text = 500;
constexpr int64_t max_lent_devices = 1024, max_micro_batch = 1 << 20, max_overhead_bytes = 1 << 30;

// Reads the start of a reply.
Status verdict_of(Reader& reply) {
    if (reply.number(0, 1) == 1) return {};
    const std::string message = reply.text();
    SKIFF_TRY(reply.status());
    return Error{printable(message, longest_text)};
}

}  // namespace

Result<std::unique_ptr<Client>> Client::connect(const WorkerAccess& access, int device, const DeviceOptions& options) {
    std::unique_ptr<Client> client(new Client(access.address));
    SKIFF_ASSIGN(client->link_, open_link(access.address, access.authority));
    if (const Status greeted = client->greet(access, device, options); !greeted) return client->named(greeted.error());
    return client;
}

Status Client::greet(const WorkerAccess& access, int device, const DeviceOptions& options) {
    SKIFF_TRY(link_->send(write_greeting().bytes, greeting_patience));
    SKIFF_ASSIGN(const Bytes greeting, link_->receive(greeting_patience));
    Reader first(greeting);
    SKIFF_TRY(read_greeting(first, "it"));
    SKIFF_ASSIGN(const Digest proof, answer_challenge(first.data(), access.key));
    Writer introduction;
    introduction.data(proof).number(device);
    for (const bool choice : {options.reference_attention, options.reference_kernels, options.deterministic})
        introduction.number(choice);
    SKIFF_TRY(link_->send(introduction.bytes));

    SKIFF_ASSIGN(const Bytes welcome, link_->receive());
    Reader reader(welcome);
    SKIFF_TRY(verdict_of(reader));
    device_count_ = static_cast<int>(reader.number(1, max_lent_devices));
    if (device == no_device) return reader.status();
    description_ = printable(reader.text(), longest_text);
    preferred_micro_batch_ = reader.number(1, max_micro_batch);
    memory_overhead_ = {reader.number(1, max_overhead_bytes), reader.number(0, max_overhead_bytes)};
    SKIFF_TRY(reader.status());
    SKIFF_ASSIGN(link_, take_fast_path(std::move(link_), !access.authority.empty()));
    return {};
}

Error Client::named(const Error& cause) const { return cause.within("the worker at " + address_); }

Error Client::lose(const Error& cause) {
    if (loss_) loss_ = cause;
    link_.reset();  // so that the worker frees what it holds
    return loss_.error();
}

Status Client::status() {
    SKIFF_TRY(loss_);
    if (const Status open = link_->status(); !open) return lose(named(open.error()));
    return {};
}

Status Client::enqueue(const Writer& command, std::span<std::byte> result) {
    SKIFF_TRY(loss_);
    if (held_.empty() || held_.back().is_full()) held_.emplace_back();
    Request& request = held_.back();
    request.commands.raw(command.bytes);
    if (!result.empty()) request.results.push_back(result);
    request.result_bytes += std::ssize(result);
    request.only_reads &= !result.empty();
    return request.is_full() ? submit() : Status();
}

Status Client::submit() {
    SKIFF_TRY(loss_);
    while (!std::ranges::all_of(held_, &Request::only_reads)) SKIFF_TRY(send_oldest());
    return {};
}

Status Client::send_oldest() {
    SKIFF_TRY(await_reply());
    if (const Status sent = link_->send(held_.front().commands.bytes); !sent) return lose(named(sent.error()));
    awaited_ = std::move(held_.front());
    held_.pop_front();
    return {};
}

Status Client::receive_results(std::span<const std::span<std::byte>> results, Status& refusal) {
    const Result<Bytes> reply = link_->receive();
    if (!reply) return lose(named(reply.error()));
    Reader reader(*reply);
    const Status verdict = verdict_of(reader);
    for (size_t i = 0; verdict && i < results.size(); i++)
        std::ranges::copy(reader.raw(std::ssize(results[i])), results[i].begin());
    if (!reader.status() || !reader.at_end()) return lose(named(fail("its reply does not fit the request")));
    if (!verdict) refusal = named(verdict.error());
    return {};
}

Status Client::await_reply() {
    const std::optional<Request> request = std::exchange(awaited_, std::nullopt);
    if (!request) return {};
    Status refusal;
    SKIFF_TRY(receive_results(request->results, refusal));
    return refusal ? Status() : lose(refusal.error());
}

Status Client::finish() {
    SKIFF_TRY(loss_);
    while (!held_.empty()) SKIFF_TRY(send_oldest());
    return await_reply();
}

Status Client::ask(const Writer& command, std::span<std::byte> result) {
    SKIFF_TRY(finish());
    if (const Status sent = link_->send(command.bytes); !sent) return lose(named(sent.error()));
    Status refusal;
    SKIFF_TRY(receive_results({&result, 1}, refusal));
    return refusal;
}

Result<int64_t> Client::ask_number(const Writer& command) {
    std::array<std::byte, sizeof(int64_t)> result = {};
    SKIFF_TRY(ask(command, result));
    return Reader(result).number();
}

}  // namespace skiff::remote
