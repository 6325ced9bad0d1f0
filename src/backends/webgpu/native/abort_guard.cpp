#include "backends/webgpu/native/abort_guard.h"

#include <unistd.h>

#include <csetjmp>
#include <csignal>
#include <mutex>

namespace skiff::webgpu {
namespace {

thread_local sigjmp_buf* way_out = nullptr;
struct sigaction earlier_action;

// POSIX lets a handler leave abort() by a jump. A signal from another process is not ours to stop.
void on_abort(int number, siginfo_t* info, void* /*context*/) {
    if (way_out && info->si_pid == getpid()) siglongjmp(*way_out, 1);
    sigaction(number, &earlier_action, nullptr);
    raise(number);
}

}  // namespace

bool survives(const std::function<void()>& call) {
    static std::once_flag once;
    std::call_once(once, [] {
        struct sigaction action = {};
        action.sa_sigaction = on_abort;
        action.sa_flags = SA_SIGINFO | SA_NODEFER;
        sigaction(SIGABRT, &action, &earlier_action);
    });
    sigjmp_buf here;
    if (sigsetjmp(here, 0) != 0) {
        way_out = nullptr;
        return false;
    }
    way_out = &here;
    // A panic must not unwind into a caller that catches everything.
    [&]() noexcept { call(); }();
    way_out = nullptr;
    return true;
}

}  // namespace skiff::webgpu
