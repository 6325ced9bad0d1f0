#include <filesystem>

#include "base/strings.h"
#include "check/conformance.h"
#include "check/record.h"
#include "check/sweep.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/worker_flags.h"

namespace skiff::cli {
namespace {

using namespace checks;

constexpr int max_jobs = 256;
const std::vector<std::string_view> sweep_size_names = {"small", "quick", "full"};

// The cases of one file, or the sweep.
struct Suite {
    std::string name;
    std::vector<checks::Case> cases;
};

class CheckCommand : public Command {
public:
    void declare(Flags& flags) override {
        flags.positional("FILE", "Files of expected results; with none, Skiff's own sweep against an f64 reference",
                         [this](const std::string& path) {
                             paths_.push_back(path);
                             return Status();
                         });
        flags.text("-dev, --device", "NAME", "The device to check (default: the fastest present)", device_);
        flags.integer("-j, --jobs", "Cases to run at once, each on a device handle of its own", jobs_, 1, max_jobs);
        flags.integer("-t, --threads", "CPU threads for each job; 0 picks by the cores", options_.threads, 0, 1024);
        flags.text("--filter", "TEXT", "Run only the cases whose names contain TEXT", filter_);
        flags.value("--size", "SIZE", "The sweep's size: small, quick or full (default)",
                    [this](const std::string& text) -> Status {
                        SKIFF_ASSIGN(const size_t index, parse_choice(text, sweep_size_names));
                        size_ = static_cast<SweepSize>(index);
                        return {};
                    });
        flags.value("--share", "I/N", "Run only part I of N, which together have every case",
                    [this](const std::string& text) -> Status {
                        const std::vector<std::string_view> parts = split(text, '/');
                        if (parts.size() != 2) return fail("'{}' is not a share such as 1/20", text);
                        SKIFF_ASSIGN(shares_, parse_integer(parts[1], 1));
                        SKIFF_ASSIGN(share_, parse_integer(parts[0], 1, shares_));
                        return {};
                    });
        flags.text("--record", "FILE", "Add the device and the totals to FILE, as a line of a table", record_path_);
        flags.toggle("--deterministic", "Check the kernels that this flag selects", options_.deterministic);
        flags.toggle("--list", "Show the cases' names without running them", list_);
        flags.toggle("-q, --quiet", "Show only the cases that fail, and the totals", quiet_);
        workers_.declare(flags);
        flags.set_footer("The exit code is 1 if a case fails, or if a file has no case that could run.");
    }

    Status run() override {
        SKIFF_ASSIGN(const std::vector<Suite> suites, select_suites());
        if (list_) return print_names(suites);
        if (record_path_) SKIFF_TRY(check_record_file(*record_path_));
        if (record_path_ && !workers_.default_device().empty())
            return fail("--record cannot tell whether a worker's device is hardware: check it on its own machine");
        SKIFF_TRY(workers_.connect());
        if (device_.empty()) device_ = workers_.default_device();
        checks::Record record;
        {
            SKIFF_ASSIGN(const auto device, open_device(device_, options_));
            record = {std::string(device->backend()), device->description(), is_software(*device, device_),
                      chosen_cases()};
            SKIFF_TRY(print(fmt::format("Checking {}\n", printable(device->description()))));
        }
        // Jobs that each took every core would only get in each other's way.
        if (jobs_ > 1 && options_.threads == 0) options_.threads = 1;

        Tally& total = record.tally;
        Status all_ran;
        for (const Suite& suite : suites) {
            SKIFF_ASSIGN(const Tally tally, run_cases(
                                                suite.cases, [this] { return open_device(device_, options_); }, jobs_,
                                                [this](const checks::Case& test, const Outcome& outcome) {
                                                    return report(test, outcome);
                                                }));
            total = {total.passed + tally.passed, total.failed + tally.failed, total.unsupported + tally.unsupported};
            if (tally.passed + tally.failed == 0 && all_ran) all_ran = fail("{}: no case could run", suite.name);
        }
        SKIFF_TRY(print(
            fmt::format("{} passed, {} failed, {} unsupported\n", total.passed, total.failed, total.unsupported)));
        if (record_path_) SKIFF_TRY(append_record(*record_path_, record));
        if (total.failed > 0) return fail("{} of {} cases failed", total.failed, total.passed + total.failed);
        return all_ran;
    }

private:
    Result<std::vector<Suite>> select_suites() const {
        if (size_ && !paths_.empty()) return fail("--size is for the sweep, which runs only when no file is given");
        std::vector<Suite> suites;
        if (paths_.empty()) suites.push_back({"the sweep", sweep_cases(size_.value_or(SweepSize::full))});
        for (const std::string& path : paths_) {
            SKIFF_ASSIGN(std::vector<checks::Case> cases, read_cases(path));
            suites.push_back({path, std::move(cases)});
        }
        for (Suite& suite : suites) suite.cases = filter_cases(std::move(suite.cases), filter_);
        std::erase_if(suites, [](const Suite& suite) { return suite.cases.empty(); });
        if (suites.empty()) return fail("no case has '{}' in its name: see --list", filter_);
        for (Suite& suite : suites) suite.cases = share_of(std::move(suite.cases), share_, shares_);
        std::erase_if(suites, [](const Suite& suite) { return suite.cases.empty(); });
        if (suites.empty()) return fail("share {}/{} has no case: take fewer parts", share_, shares_);
        return suites;
    }

    std::string chosen_cases() const {
        std::string text;
        for (const std::string& path : paths_) text += " " + std::filesystem::path(path).filename().string();
        if (paths_.empty())
            text += fmt::format(" --size {}", sweep_size_names[static_cast<int>(size_.value_or(SweepSize::full))]);
        if (options_.deterministic) text += " --deterministic";
        if (!filter_.empty()) text += " --filter " + filter_;
        if (shares_ > 1) text += fmt::format(" --share {}/{}", share_, shares_);
        return text.substr(1);
    }

    static Status print_names(const std::vector<Suite>& suites) {
        for (const Suite& suite : suites)
            for (const checks::Case& test : suite.cases) SKIFF_TRY(print(printable(test.name) + "\n"));
        return {};
    }

    Status report(const checks::Case& test, const Outcome& outcome) const {
        if (quiet_ && outcome.verdict != Outcome::failed) return {};
        return print(printable(describe(test, outcome)) + "\n");
    }

    std::vector<std::string> paths_;
    std::string device_;
    WorkerFlags workers_;
    DeviceOptions options_;
    int32_t jobs_ = 1;
    std::string filter_;
    std::optional<SweepSize> size_;
    int32_t share_ = 1, shares_ = 1;
    std::optional<std::string> record_path_;
    bool list_ = false;
    bool quiet_ = false;
};

}  // namespace

std::unique_ptr<Command> make_check_command() { return std::make_unique<CheckCommand>(); }

}  // namespace skiff::cli
