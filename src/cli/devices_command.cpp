#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/worker_flags.h"
#include "device/registry.h"
#include "engine/deployment.h"

namespace skiff::cli {
namespace {

class DevicesCommand : public Command {
public:
    void declare(Flags& flags) override {
        flags.toggle("--bandwidth", "Also measure how fast each device reads its memory", bandwidth_);
        workers_.declare(flags);
        flags.set_footer("-dev takes the names in the first column.");
    }

    Status run() override {
        SKIFF_TRY(workers_.connect());
        with_workers_ = listed_devices(workers_.default_list());
        found_default_ = !with_workers_[0].empty();
        for (const Backend& backend : backends()) {
            const Result<int> count = backend.count_devices();
            if (!count) SKIFF_TRY(print_unusable(backend.name, count.error()));
            for (int index = 0; count && index < *count; ++index) {
                const std::string name =
                    *count > 1 ? fmt::format("{}{}", backend.name, index) : std::string(backend.name);
                const Result<std::unique_ptr<Device>> device = backend.open(index, {});
                SKIFF_TRY(device ? print_device(name, **device, backend.name, index, backend.only_when_named(index))
                                 : print_unusable(name, device.error()));
            }
        }
        return {};
    }

private:
    static Status print_unusable(std::string_view name, const Error& reason) {
        return print(fmt::format("{:<12} unusable: {}\n", name, printable(reason.message)));
    }

    Status print_device(std::string_view name, Device& device, std::string_view backend, int index,
                        bool only_when_named) {
        std::string line = fmt::format("{:<12} {}, {} free", name, printable(device.description()),
                                       format_bytes(device.free_memory()));
        if (bandwidth_) {
            const Result<double> bandwidth = device.measure_read_bandwidth();
            line += bandwidth ? fmt::format(", reads {:.1f} GB/s", *bandwidth / 1e9)
                              : fmt::format(", not measured: {}", printable(bandwidth.error().message));
        }
        if (std::ranges::count(with_workers_, fmt::format("{}{}", backend, index)) > 0 ||
            (!only_when_named && index == 0 && !std::exchange(found_default_, true)))
            line += " (default)";
        else if (only_when_named)
            line += " (only when named)";
        return print(line + "\n");
    }

    WorkerFlags workers_;
    std::vector<std::string> with_workers_;  // the default devices, if there are any
    bool bandwidth_ = false;
    bool found_default_ = false;
};

}  // namespace

std::unique_ptr<Command> make_devices_command() { return std::make_unique<DevicesCommand>(); }

}  // namespace skiff::cli
