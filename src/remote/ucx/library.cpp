#include "remote/ucx/library.h"

#include <array>
#include <csignal>

#include "base/shared_library.h"
#include "base/strings.h"

namespace skiff::remote {
namespace {

// The library takes these over as it loads, and a hang-up would then no longer end the process.
Result<SharedLibrary> open_keeping_signals() {
    constexpr std::array signals = {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
    std::array<struct sigaction, signals.size()> actions = {};
    for (size_t i = 0; i < signals.size(); i++) sigaction(signals[i], nullptr, &actions[i]);
    Result<SharedLibrary> library = SharedLibrary::open({"libucp.so.0"});
    for (size_t i = 0; i < signals.size(); i++) sigaction(signals[i], &actions[i], nullptr);
    return library;
}

Result<Ucx> open_ucx_library() {
    SKIFF_ASSIGN(const SharedLibrary library, open_keeping_signals());
    Ucx ucx;
#define SKIFF_UCX_BIND(name) SKIFF_TRY(library.bind(ucx.name, #name));
    SKIFF_UCX_FUNCTIONS(SKIFF_UCX_BIND)
#undef SKIFF_UCX_BIND
    // Its log goes to standard output, into the model's text.
    ucs_status_t (*set_option)(const char*, const char*) = nullptr;
    SKIFF_TRY(library.bind(set_option, "ucs_global_opts_set_value"));
    if (!environment("UCX_LOG_LEVEL")) SKIFF_TRY(ucx.check(set_option("LOG_LEVEL", "fatal"), "silencing its log"));
    return ucx;
}

}  // namespace

const Result<Ucx>& ucx_library() {
    static const Result<Ucx> opened = open_ucx_library();
    return opened;
}

}  // namespace skiff::remote
