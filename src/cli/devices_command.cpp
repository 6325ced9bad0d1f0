#include "base/strings.h"
#include "cli/command.h"
#include "cli/console.h"
#include "device/registry.h"

namespace skiff::cli {
namespace {

class DevicesCommand : public Command {
public:
    void declare(Flags& flags) override {
        flags.toggle("--bandwidth", "Also measure how fast each device reads its memory", bandwidth_);
        flags.set_footer("-dev takes the names in the first column.");
    }

    Status run() override {
        for (const Backend& backend : backends()) {
            const Result<int> count = backend.count_devices();
            if (!count) SKIFF_TRY(print_unusable(backend.name, count.error()));
            for (int index = 0; count && index < *count; ++index) {
                const std::string name =
                    *count > 1 ? fmt::format("{}{}", backend.name, index) : std::string(backend.name);
                const Result<std::unique_ptr<Device>> device = backend.open(index, {});
                SKIFF_TRY(device ? print_device(name, **device, index == 0, backend.only_when_named(index))
                                 : print_unusable(name, device.error()));
            }
        }
        return {};
    }

private:
    static Status print_unusable(std::string_view name, const Error& reason) {
        return print(fmt::format("{:<12} unusable: {}\n", name, printable(reason.message)));
    }

    Status print_device(std::string_view name, Device& device, bool is_first, bool only_when_named) {
        std::string line = fmt::format("{:<12} {}, {} free", name, printable(device.description()),
                                       format_bytes(device.free_memory()));
        if (bandwidth_) {
            const Result<double> bandwidth = device.measure_read_bandwidth();
            line += bandwidth ? fmt::format(", reads {:.1f} GB/s", *bandwidth / 1e9)
                              : fmt::format(", not measured: {}", printable(bandwidth.error().message));
        }
        if (only_when_named)
            line += " (only when named)";
        else if (is_first && !std::exchange(found_default_, true))
            line += " (default)";
        return print(line + "\n");
    }

    bool bandwidth_ = false;
    bool found_default_ = false;
};

}  // namespace

std::unique_ptr<Command> make_devices_command() { return std::make_unique<DevicesCommand>(); }

}  // namespace skiff::cli
