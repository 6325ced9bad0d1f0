#include "base/cache_folder.h"
#include "base/log.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/context_flags.h"
#include "device/registry.h"
#include "engine/deployment.h"
#include "remote/worker.h"

namespace skiff::cli {
namespace {

class WorkerCommand : public Command {
public:
    void declare(Flags& flags) override {
        flags.value("-dev, --device", "NAME,...", "The devices to lend (default: the fastest)",
                    parsing_into(devices_, parse_devices));
        flags.integer("-t, --threads", "CPU threads for each client; 0 picks by the cores", options_.threads, 0,
                      max_threads);
        flags.integer("--mem", "The most MiB that a client may take on each device; 0 for no limit", memory_mebibytes_,
                      0);
        flags.integer("--cache-disk", "MiB of disk for weights, which then need not be sent again", disk_mebibytes_, 0);
        flags.group("Network");
        flags.text("-H, --host", "HOST", "The address to listen on; any but loopback needs a key (default: 127.0.0.1)",
                   options_.host);
        flags.integer("-p, --port", "The port; 0 takes a free one", options_.port, 0, UINT16_MAX);
        declare_worker_key(flags, options_.key);
        flags.value("--ssl-cert-file", "FILE", "Use TLS, with this certificate",
                    reading_pem_into(options_.tls.certificate));
        flags.value("--ssl-key-file", "FILE", "The certificate's private key", reading_pem_into(options_.tls.key));
        flags.set_footer("Clients name it with --rpc HOST:PORT.");
    }

    Status run() override {
        if (options_.tls.certificate.empty() != options_.tls.key.empty())
            return fail("TLS needs both --ssl-cert-file and --ssl-key-file");
        if (memory_mebibytes_ > 0) options_.memory_limit = memory_mebibytes_ << 20;
        const std::optional<std::string> folder = cache_folder("weights-1");
        if (!folder && disk_mebibytes_ > 0) return fail("no folder for weights: set SKIFF_CACHE, or --cache-disk 0");
        options_.store_folder = folder.value_or("");
        options_.store_bytes = disk_mebibytes_ << 20;
        options_.devices = listed_devices(devices_);
        std::string descriptions;
        for (const std::string& name : options_.devices) {
            SKIFF_ASSIGN(const std::unique_ptr<Device> device, open_device(name, {.threads = options_.threads}));
            descriptions += (descriptions.empty() ? "" : " and ") + printable(device->description());
        }

        const DeferSignals deferred;
        SKIFF_ASSIGN(std::unique_ptr<remote::Worker> worker, remote::Worker::start(options_));
        if (!worker->is_on_loopback() && options_.tls.key.empty())
            log_message(LogLevel::warning, "without TLS, others on the network can read and change what is sent");
        log_message(LogLevel::notice, "lending {} at {}", descriptions, worker->address());
        while (pending_signal() == 0) worker->attend(std::chrono::milliseconds(100));
        worker.reset();
        clear_pending_signal();
        return {};
    }

private:
    remote::WorkerOptions options_;
    std::string devices_;
    int64_t memory_mebibytes_ = 0, disk_mebibytes_ = 65536;
};

}  // namespace

std::unique_ptr<Command> make_worker_command() { return std::make_unique<WorkerCommand>(); }

}  // namespace skiff::cli
