#include <algorithm>
#include <array>
#include <chrono>
#include <ctime>
#include <map>
#include <thread>

#include "base/files.h"
#include "base/host.h"
#include "base/log.h"
#include "base/numeric.h"
#include "cli/bench/memory_meter.h"
#include "cli/bench/profile.h"
#include "cli/bench/record.h"
#include "cli/bench/verify.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/rewrite/output.h"
#include "device/registry.h"
#include "engine/deployment.h"

namespace skiff::cli {
namespace {

std::string utc_now() {
    const std::time_t now = std::time(nullptr);
    std::tm parts = {};
    std::array<char, 32> text = {};
    std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&now, &parts));
    return text.data();
}

// Results whose logits are still to be checked.
struct Unverified {
    std::vector<Record> records;
    std::vector<Timing> timings;
};

class BenchCommand : public Command {
public:
    void declare(Flags& flags) override {
        flags.integer("-r, --repetitions", "How often each case is timed", repetitions_, 1);
        flags.value("-o, --output", "md|csv|json|jsonl", "The form of the results (default: md)",
                    [this](const std::string& text) -> Status {
                        SKIFF_ASSIGN(format_, parse_output_format(text));
                        return {};
                    });
        flags.value("--verify", "on|off|auto", "Check the logits against the plain path (default: auto, on for a GPU)",
                    [this](const std::string& text) -> Status {
                        SKIFF_ASSIGN(verify_, parse_switch(text));
                        return {};
                    });
        flags.allow_bare("on");
        flags.toggle("--profile", "Show each kernel's time, bytes and share of the bandwidth limit", profile_);
        flags.text("--trace", "FILE", "Write the kernels' times as a Chrome trace", trace_path_);
        flags.toggle("--no-warmup", "Time the first run too", warm_up_, false);
        flags.integer("--delay", "Seconds to rest before each case", delay_seconds_, 0);
        flags.toggle("--progress", "Say on standard error what is running", progress_);
        sweep_.declare(flags);
        flags.set_footer(
            "Every combination of the lists is measured. A list of numbers may hold ranges: 1-4, 0-512+128, 1-64*2.\n"
            "Example: skiff bench -m model.gguf -ctk q4_0 -ctv q4_0 -p 0 -d 0,4096");
    }

    Status run() override {
        SKIFF_ASSIGN(const std::vector<Setup> setups, sweep_.setups());
        SKIFF_ASSIGN(cases_, sweep_.cases());
        if (progress_ && !log_enabled(LogLevel::info)) set_log_level(LogLevel::info);
        // Better to learn of a bad path now than after the run.
        if (!trace_path_.empty()) SKIFF_TRY(AtomicFile::create(trace_path_));
        formatter_.emplace(format_, setups, cases_);

        Status status;
        for (auto setup = setups.begin(); status && setup != setups.end(); ++setup) status = run_setup(*setup);
        SKIFF_TRY(print(formatter_->finish()));
        SKIFF_TRY(show_profiles());
        return status;
    }

private:
    Status run_setup(Setup setup) {
        SKIFF_ASSIGN(const ModelFile file, setup.source.open());
        if (!trace_path_.empty()) SKIFF_TRY(check_not_an_input(trace_path_, files_of(file, setup.source.path)));
        ContextOptions& options = setup.context.options;
        for (const Case& job : cases_) options.context_tokens = std::max(options.context_tokens, job.end());
        options.cache_tokens = options.sequences * round_up(options.context_tokens, page_tokens);

        SKIFF_ASSIGN(Unverified results, measure(setup, file));
        return results.records.empty() ? Status() : verify(file, results);
    }

    // The context is gone when this returns, so the plain one has the device's memory to itself.
    Result<Unverified> measure(const Setup& setup, const ModelFile& file) {
        // The bandwidth is measured before the model is there, so that its buffer does not add to the peak memory.
        SKIFF_ASSIGN(const ContextOptions options, setup.context.resolve());
        const std::string first_device =
            options.placement.gpu_layers == 0 ? std::string(cpu_backend_name) : listed_devices(options.device)[0];
        SKIFF_ASSIGN(const std::unique_ptr<Device> probe, open_device(first_device, {.threads = options.threads}));
        double& bandwidth = bandwidths_[{first_device, options.threads}];
        if (bandwidth == 0) {
            SKIFF_ASSIGN(bandwidth, probe->measure_read_bandwidth());
        }
        MemoryMeter memory(*probe);
        SKIFF_ASSIGN(const std::unique_ptr<Context> context, setup.context.load(file));
        Workload workload(*context, options.sequences);

        Record record = {.model_name = setup.source.name(),
                         .model = context->model(),
                         .on_cpu = is_cpu(context->device()),
                         .options = context->options(),
                         .bandwidth = bandwidth};
        for (const auto& device : context->devices()) {
            record.backend.append(record.backend.empty() ? "" : "+").append(device->backend());
            record.device.append(record.device.empty() ? "" : " + ").append(device->description());
        }
        // One device's bandwidth says nothing of a model that lies on others too.
        const bool is_on_probe = context->devices().size() == 1 && context->device().backend() == probe->backend();
        if (record.options.threads == 0) record.options.threads = usable_cores();
        Unverified unverified;
        for (const Case& job : cases_) {
            Result<Timing> timing = time_case(workload, job, record.on_cpu);
            if (!timing) return timing.error().within(job.name());
            memory.sample();
            record.job = job;
            record.time = utc_now();
            record.nanoseconds = timing->nanoseconds;
            record.generation_bytes.reset();
            if (job.prompt == 0 && is_on_probe)
                record.generation_bytes = generation_bytes(job, options.sequences, context->traffic());
            record.peak_host_bytes = memory.peak_host_bytes();
            if (!record.on_cpu) record.peak_device_bytes = memory.peak_device_bytes();

            log_message(LogLevel::info, "{}: {:.2f} tokens/s", job.name(), spread_of(record.tokens_per_second()).mean);
            if (profile_ || !trace_path_.empty()) SKIFF_TRY(profile_case(workload, record));
            if (verify_.value_or(!record.on_cpu)) {
                unverified.records.push_back(record);
                unverified.timings.push_back(*std::move(timing));
            } else {
                SKIFF_TRY(print(formatter_->add(record)));
            }
        }
        return unverified;
    }

    Result<Timing> time_case(Workload& workload, const Case& job, bool on_cpu) const {
        log_message(LogLevel::info, "{}: running", job.name());
        SKIFF_TRY(workload.move_to(job.depth));
        std::this_thread::sleep_for(std::chrono::seconds(delay_seconds_));
        if (warm_up_) SKIFF_TRY(workload.warm_up(job));
        // Under graphics drivers, a GPU that idled while kernels were compiled takes this long to raise its clocks.
        const auto settled = std::chrono::steady_clock::now() + std::chrono::milliseconds(300);
        while (warm_up_ && !on_cpu && std::chrono::steady_clock::now() < settled) SKIFF_TRY(workload.warm_up(job));
        return workload.time(job, repetitions_);
    }

    Status profile_case(Workload& workload, const Record& record) {
        SKIFF_ASSIGN(const std::vector<ProfiledStep> steps, workload.profile(record.job));
        const std::string title = fmt::format("{} on {}, {}, {} {} cache, {} sequence(s)", printable(record.model_name),
                                              record.backend, record.job.name(), info(record.options.key_format).name,
                                              info(record.options.value_format).name, record.options.sequences);
        if (profile_) profiles_ += fmt::format("\n{}:\n\n{}", title, profile_table(steps, record.bandwidth));
        if (!trace_path_.empty()) trace_.add_track(title, steps);
        return {};
    }

    Status verify(const ModelFile& file, Unverified& results) {
        log_message(LogLevel::info, "checking the logits against the plain path");
        const Result<PlainLogits> plain = PlainLogits::compute(file, results.records[0].options, results.timings);
        Status status = plain ? Status() : plain.error().within("on the plain path (--verify off skips it)");
        for (size_t i = 0; i < results.records.size(); ++i) {
            Record& record = results.records[i];
            if (plain) record.logit_error = plain->error_of(results.timings[i]);
            SKIFF_TRY(print(formatter_->add(record)));
            if (status && *record.logit_error > gross_logit_error) {
                status = fail("{}: the logits are wrong: their relative error against the plain path is {:.2f}",
                              record.job.name(), *record.logit_error);
            }
        }
        return status;
    }

    Status show_profiles() const {
        if (format_ == OutputFormat::markdown) {
            SKIFF_TRY(print(profiles_));
        } else {
            std::fputs(profiles_.c_str(), stderr);  // standard output stays parsable
        }
        if (trace_.empty()) return {};
        const DeferSignals deferred;
        const std::string text = trace_.text();
        return write_file(trace_path_, std::as_bytes(std::span(text)));
    }

    Sweep sweep_;
    int64_t repetitions_ = 5;
    int64_t delay_seconds_ = 0;
    OutputFormat format_ = OutputFormat::markdown;
    std::optional<bool> verify_;
    bool warm_up_ = true;
    bool progress_ = false;
    bool profile_ = false;
    std::string trace_path_;

    std::vector<Case> cases_;
    std::optional<RecordFormatter> formatter_;
    std::map<std::pair<std::string, int>, double> bandwidths_;  // by device and threads
    std::string profiles_;
    ChromeTrace trace_;
};

}  // namespace

std::unique_ptr<Command> make_bench_command() { return std::make_unique<BenchCommand>(); }

}  // namespace skiff::cli
