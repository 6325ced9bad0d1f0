// Lends this machine's devices to clients.
#pragma once

#include "remote/link.h"
#include "remote/visits.h"
#include "remote/weight_store.h"

namespace skiff::remote {

constexpr int default_port = 50052;

struct WorkerOptions {
    std::string host = "127.0.0.1";  // any but loopback needs a key
    int port = default_port;         // 0 takes a free one
    std::string key;
    TlsIdentity tls;
    std::vector<std::string> devices;  // as open_device() takes them
    int threads = 0;
    int64_t memory_limit = INT64_MAX;  // of each client, on each device
    std::string store_folder;
    int64_t store_bytes = 0;
};

// Each client has a thread, and a device handle, of its own.
class Worker {
public:
    static Result<std::unique_ptr<Worker>> start(WorkerOptions options);
    // Ends every client's session.
    ~Worker();

    std::string address() const;
    bool is_on_loopback() const;
    // Takes the clients that come in about this time. It also answers their pings, so it must be called without pause.
    void attend(std::chrono::milliseconds time);

private:
    explicit Worker(WorkerOptions options);
    Status serve(std::unique_ptr<Link> link);

    WorkerOptions options_;
    WeightStore store_;
    std::unique_ptr<Listener> listener_;
    Visits visits_;
};

}  // namespace skiff::remote
