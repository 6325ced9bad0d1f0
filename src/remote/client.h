// A client's side of a session with a worker. Commands that need no answer at once travel together.
#pragma once

#include <deque>

#include "device/registry.h"
#include "remote/link.h"

namespace skiff::remote {

struct WorkerAccess {
    std::string address;    // HOST:PORT
    std::string key;        // may be empty
    std::string authority;  // for TLS, in PEM; empty without
};

// Every error names the worker's address. One thread at a time.
class Client {
public:
    static constexpr int no_device = -1;

    // With no_device it only learns how many there are.
    static Result<std::unique_ptr<Client>> connect(const WorkerAccess& access, int device,
                                                   const DeviceOptions& options);

    int device_count() const { return device_count_; }
    const std::string& description() const { return description_; }
    MemoryOverhead memory_overhead() const { return memory_overhead_; }
    int64_t preferred_micro_batch() const { return preferred_micro_batch_; }

    // Holds a command back for the next request. Its result fills `result` by the time that finish() returns. If it
    // fails, the session is lost, since what came after it was never done.
    Status enqueue(const Writer& command, std::span<std::byte> result = {});
    // Sends what is held back, for which it may wait on the request before. Reads that fill further requests stay
    // behind, or it would also wait for the work whose results they fetch.
    Status submit();
    Status finish();
    // Finishes, and then runs one command. The session outlives a refusal of it.
    Status ask(const Writer& command, std::span<std::byte> result = {});
    Result<int64_t> ask_number(const Writer& command);

    // Fails once the session is lost.
    Status status();
    Error lose(const Error& cause);

private:
    struct Request {
        Writer commands;
        std::vector<std::span<std::byte>> results;
        int64_t result_bytes = 0;
        bool only_reads = true;

        bool is_full() const { return std::ssize(commands.bytes) >= piece_bytes || result_bytes >= piece_bytes; }
    };

    explicit Client(std::string address) : address_(std::move(address)) {}
    Status greet(const WorkerAccess& access, int device, const DeviceOptions& options);
    Status send_oldest();
    Status await_reply();
    // `refusal` gets the worker's own error, which leaves the link as it is.
    Status receive_results(std::span<const std::span<std::byte>> results, Status& refusal);
    Error named(const Error& cause) const;

    std::string address_;
    std::unique_ptr<Link> link_;
    Status loss_;
    int device_count_ = 0;
    std::string description_;
    int64_t preferred_micro_batch_ = 0;
    MemoryOverhead memory_overhead_;

    std::deque<Request> held_;
    std::optional<Request> awaited_;
};

}  // namespace skiff::remote
