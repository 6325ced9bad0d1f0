#include "cli/console.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "base/strings.h"

namespace skiff::cli {
namespace {

std::atomic<int> deferrals = 0;
std::atomic<int> pending = 0;
std::atomic<bool> interrupts_reads = false;
bool output_closed = false;

[[noreturn]] void exit_from_handler(std::string_view message, int code) {
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, message.data(), message.size());
    _exit(code);
}

// A signal cannot end a read that has not begun, so alarms follow it until the reader is done.
void interrupt_soon(int /*signal*/) {
    if (interrupts_reads) alarm(1);
}

void on_stop_request(int signal) {
    if (deferrals > 0 && pending.exchange(signal) == 0) return interrupt_soon(signal);
    exit_from_handler(isatty(STDERR_FILENO) ? "\n" : "", 128 + signal);
}

void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
    if (info->si_code == BUS_ADRERR) {
        exit_from_handler("error: a mapped file was cut short or became unreadable while it was in use\n", 1);
    }
    std::signal(signal, SIG_DFL);
    std::raise(signal);
}

}  // namespace

Status print(std::string_view text) {
    if (text.empty()) return {};
    if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return {};
    output_closed = errno == EPIPE;
    return fail("cannot write to standard output: {}", std::strerror(errno));
}

bool output_was_closed() { return output_closed; }

std::string printable(std::string_view text) { return skiff::printable(text, text.size()); }

void install_signal_handlers() {
    std::signal(SIGPIPE, SIG_IGN);
    std::signal(SIGXFSZ, SIG_IGN);  // the write fails instead

    struct sigaction stop = {};
    stop.sa_handler = on_stop_request;
    stop.sa_flags = SA_RESTART;
    sigaction(SIGINT, &stop, nullptr);
    sigaction(SIGTERM, &stop, nullptr);

    struct sigaction wake = {};
    wake.sa_handler = interrupt_soon;
    sigaction(SIGALRM, &wake, nullptr);

    struct sigaction bus = {};
    bus.sa_sigaction = on_bus_error;
    bus.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &bus, nullptr);
}

DeferSignals::DeferSignals() { ++deferrals; }

DeferSignals::~DeferSignals() { --deferrals; }

InterruptReads::InterruptReads() { interrupts_reads = true; }

InterruptReads::~InterruptReads() {
    interrupts_reads = false;
    alarm(0);
}

int pending_signal() { return pending; }

void clear_pending_signal() { pending = 0; }

Status check_signals() {
    if (pending != 0) return fail("interrupted");
    return {};
}

}  // namespace skiff::cli
