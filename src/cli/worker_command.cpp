#include "base/cache_folder.h"
#include "base/log.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/context_flags.h"
#include "device/registry.h"
#include "engine/deployment.h"
#include "ggml_rpc/server.h"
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
        flags.group("llama.cpp as the client");
        flags.value("--ggml-rpc", "VERSION", "Speak this major version of ggml's protocol: 5, 6 or 7 (if left out: 7)",
                    [this](const std::string& text) -> Status {
                        using ggml_rpc::Version;
                        SKIFF_ASSIGN(const int64_t major, parse_integer(text, Version::oldest, Version::newest));
                        ggml_version_ = Version{static_cast<int>(major)};
                        return {};
                    });
        flags.allow_bare("7");
        flags.toggle("--insecure", "Let --ggml-rpc listen beyond loopback, where anyone who reaches it may use it",
                     is_insecure_);
        flags.set_footer("Clients name it with --rpc HOST:PORT.");
    }

    Status run() override {
        if (memory_mebibytes_ > 0) options_.memory_limit = memory_mebibytes_ << 20;
        options_.devices = listed_devices(devices_);
        return ggml_version_ ? serve_ggml() : serve_skiff();
    }

private:
    Status serve_skiff() {
        if (is_insecure_) return fail("--insecure is only for --ggml-rpc; other workers take --rpc-key");
        if (options_.tls.certificate.empty() != options_.tls.key.empty())
            return fail("TLS needs both --ssl-cert-file and --ssl-key-file");
        const std::optional<std::string> folder = cache_folder("weights-1");
        if (!folder && disk_mebibytes_ > 0) return fail("no folder for weights: set SKIFF_CACHE, or --cache-disk 0");
        options_.store_folder = folder.value_or("");
        options_.store_bytes = disk_mebibytes_ << 20;
        SKIFF_ASSIGN(const std::string descriptions, describe_devices());

        const DeferSignals deferred;
        SKIFF_ASSIGN(std::unique_ptr<remote::Worker> worker, remote::Worker::start(options_));
        if (!worker->is_on_loopback() && options_.tls.key.empty())
            log_message(LogLevel::warning, "without TLS, others on the network can read and change what is sent");
        attend_until_signal(std::move(worker), descriptions);
        return {};
    }

    Status serve_ggml() {
        if (!options_.key.empty() || !options_.tls.certificate.empty() || !options_.tls.key.empty())
            return fail("ggml's protocol has neither keys nor TLS, so --ggml-rpc cannot use them");
        SKIFF_ASSIGN(const bool is_on_loopback, ggml_rpc::Socket::is_loopback(options_.host));
        if (!is_on_loopback && !is_insecure_)
            return fail(
                "ggml's protocol has no authentication, and {} can be reached from other machines: stay on "
                "loopback, or give --insecure",
                printable(options_.host));
        SKIFF_ASSIGN(const std::string descriptions, describe_devices());

        const DeferSignals deferred;
        const ggml_rpc::SessionOptions session = {*ggml_version_, options_.devices, options_.threads,
                                                  options_.memory_limit};
        SKIFF_ASSIGN(auto server, ggml_rpc::Server::start(options_.host, options_.port, session));
        if (!is_on_loopback)
            log_message(LogLevel::warning,
                        "anyone who reaches this port can use the worker, and read or change what is sent");
        attend_until_signal(std::move(server),
                            fmt::format("{} by version {} of ggml's protocol", descriptions, ggml_version_->major));
        return {};
    }

    Result<std::string> describe_devices() const {
        std::string descriptions;
        for (const std::string& name : options_.devices) {
            SKIFF_ASSIGN(const std::unique_ptr<Device> device, open_device(name, {.threads = options_.threads}));
            descriptions += (descriptions.empty() ? "" : " and ") + printable(device->description());
        }
        return descriptions;
    }

    template <class Lender>
    static void attend_until_signal(std::unique_ptr<Lender> lender, const std::string& lent) {
        log_message(LogLevel::notice, "lending {} at {}", lent, lender->address());
        while (pending_signal() == 0) lender->attend(std::chrono::milliseconds(100));
        lender.reset();
        clear_pending_signal();
    }

    remote::WorkerOptions options_;
    std::string devices_;
    int64_t memory_mebibytes_ = 0, disk_mebibytes_ = 65536;
    std::optional<ggml_rpc::Version> ggml_version_;
    bool is_insecure_ = false;
};

}  // namespace

std::unique_ptr<Command> make_worker_command() { return std::make_unique<WorkerCommand>(); }

}  // namespace skiff::cli
