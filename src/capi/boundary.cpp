#include "capi/boundary.h"

#include <cstdlib>
#include <mutex>

#include "backends/builtin.h"
#include "base/log.h"
#include "base/strings.h"
#include "graph/ops.h"

namespace skiff::capi {
namespace {

// Far above any struct of options: such a size was never set.
constexpr size_t max_options_bytes = 4096;

thread_local std::string last_error;

}  // namespace

Outcome describe_exception() noexcept {
    try {
        try {
            throw;
        } catch (const std::bad_alloc&) {
            throw;
        } catch (const std::exception& error) {
            return {fail("internal error: {}", error.what()), SKIFF_ERROR_INTERNAL};
        } catch (...) {
            return {fail("internal error: an exception of an unknown type"), SKIFF_ERROR_INTERNAL};
        }
    } catch (const std::bad_alloc&) {
        return {Error{"out of memory"}, SKIFF_ERROR_MEMORY};  // short enough to need none
    }
}

skiff_status report(Outcome outcome) noexcept {
    if (!outcome) last_error = std::move(outcome.message);
    return outcome.code;
}

Result<std::string_view> read_text(const char* text, size_t size, std::string_view name) {
    SKIFF_ASSIGN(const std::span<const char> bytes, read_array(text, size, name));
    return std::string_view(bytes.empty() ? "" : bytes.data(), bytes.size());
}

Result<Format> read_cache_type(const char* name) {
    if (!name) return Format::f16;
    const FormatInfo* found = find_format(std::string_view(name));
    if (found && is_cache_format(found->format)) return found->format;
    return fail("a cache cannot be stored as '{}': use {}", printable(name), cache_format_names);
}

Status check_options_size(const void* options, size_t given, size_t first_release, size_t known) {
    if (given < first_release || given > max_options_bytes)
        return fail("the options' size is {}: fill them with their _init function first", given);
    const std::string_view bytes(static_cast<const char*>(options), given);
    if (bytes.find_first_not_of('\0', known) == std::string_view::npos) return {};
    return fail("an option is set that is newer than this library, version " SKIFF_VERSION);
}

void register_backends_once() {
    static std::once_flag once;
    std::call_once(once, register_builtin_backends);
}

}  // namespace skiff::capi

using namespace skiff;
using namespace skiff::capi;

const char* skiff_last_error() { return last_error.c_str(); }

const char* skiff_version() { return SKIFF_VERSION; }

skiff_status skiff_set_log_level(skiff_log_level level) {
    return guarded([&]() -> Outcome {
        constexpr auto above_all = static_cast<LogLevel>(static_cast<int>(LogLevel::warning) + 1);
        constexpr LogLevel levels[] = {above_all, LogLevel::warning, LogLevel::notice, LogLevel::debug};
        if (level < 0 || level >= std::ssize(levels)) return fail("there is no log level {}", level);
        set_log_level(levels[level]);
        return {};
    });
}

void skiff_free(void* memory) { std::free(memory); }
