#include "base/strings.h"
#include "check/record.h"
#include "check/tune.h"
#include "cli/command.h"
#include "cli/console.h"

namespace skiff::cli {
namespace {

class TuneCommand : public Command {
public:
    void declare(Flags& flags) override {
        flags.text("-dev, --device", "NAME", "The device to tune (default: the fastest present)", device_);
        flags.toggle("--reset", "Forget the device's tuned sizes", reset_);
        flags.set_footer("Every later command uses the sizes, until the device's driver changes.");
    }

    Status run() override {
        SKIFF_ASSIGN(const std::unique_ptr<Device> device, open_device(device_));
        if (!dynamic_cast<Tunable*>(device.get()))
            return fail("{} has kernels of its own, and no sizes to tune", device->backend());
        if (reset_) return forget_tuning(*device);
        for (const char* variable : {"SKIFF_KERNELS", "SKIFF_ATTENTION"})
            if (environment(variable)) return fail("{} is set, and the reference kernels are not tuned", variable);
        SKIFF_ASSIGN(const std::string path, tuning_path(*device));

        SKIFF_TRY(print(fmt::format("Tuning {}\n", printable(device->description()))));
        const bool small = checks::is_software(*device, device_);
        const auto workloads = [&](const TuningParameter& parameter) {
            return checks::workloads_for(parameter, small);
        };
        SKIFF_ASSIGN(const Tuning tuning, checks::tune(*device, workloads, print_trial));
        SKIFF_TRY(store_tuning(*device, tuning));
        std::string changed;
        for (const TuningParameter& parameter : tuning_parameters())
            if (const int value = tuning.*parameter.field)
                changed += fmt::format("{}{} {}", changed.empty() ? "" : ", ", parameter.name, value);
        return print(
            fmt::format("Chose {}\nStored in {}\n", changed.empty() ? "the defaults" : changed, printable(path)));
    }

private:
    static Status print_trial(const checks::Trial& trial) {
        const std::string result = trial.speedup ? fmt::format("{:.2f} times the default's speed", *trial.speedup)
                                                 : "ruled out: " + printable(trial.speedup.error().message);
        return print(fmt::format("{:<13}{:>3}  {}\n", trial.parameter, trial.value, result));
    }

    std::string device_;
    bool reset_ = false;
};

}  // namespace

std::unique_ptr<Command> make_tune_command() { return std::make_unique<TuneCommand>(); }

}  // namespace skiff::cli
