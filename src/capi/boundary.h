// What every function of skiff.h does on its way in and out.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <exception>
#include <new>
#include <span>
#include <string>
#include <string_view>

#include "base/result.h"
#include "formats/format.h"
#include "skiff.h"

namespace skiff::capi {

// A Status with a code. An Error by itself is the caller's fault.
struct [[nodiscard]] Outcome {
    skiff_status code = SKIFF_OK;
    std::string message;

    Outcome() = default;
    Outcome(Error error, skiff_status status = SKIFF_ERROR_ARGUMENT)
        : code(status), message(std::move(error.message)) {}

    explicit operator bool() const { return code == SKIFF_OK; }
    const Outcome& error() const { return *this; }  // for SKIFF_TRY
};

template <class T>
Outcome outcome_of(const T& result, skiff_status failure) {
    return result ? Outcome() : Outcome(result.error(), failure);
}

// For use in a catch block.
Outcome describe_exception() noexcept;
// Keeps the message of a failure for skiff_last_error().
skiff_status report(Outcome outcome) noexcept;

template <class Body>
skiff_status guarded(const Body& body) noexcept {
    try {
        return report(body());
    } catch (...) {
        return report(describe_exception());
    }
}

template <class T>
Status require(const T* argument, std::string_view name) {
    return argument ? Status() : fail("{} is NULL", name);
}

// For the place where a call puts its result.
template <class T>
Status clear_result(T* result, std::string_view name) {
    SKIFF_TRY(require(result, name));
    *result = {};
    return {};
}

template <class T>
Result<std::span<const T>> read_array(const T* items, size_t count, std::string_view name) {
    if (count == 0) return std::span<const T>();
    SKIFF_TRY(require(items, name));
    if (count > PTRDIFF_MAX / sizeof(std::max_align_t)) return fail("the size of {} is {}", name, count);
    return std::span(items, count);
}

Result<std::string_view> read_text(const char* text, size_t size, std::string_view name);
Result<Format> read_cache_type(const char* name);

// Structs of options grow at their end, where zero must be a new field's default. A struct with fields that this
// release does not know is then good as long as they are zero.
Status check_options_size(const void* options, size_t given, size_t first_release, size_t known);

// `first_release` is the size that the struct had at first.
template <class Options>
Result<Options> read_options(const Options* given, Options defaults, size_t first_release) {
    if (!given) return defaults;
    SKIFF_TRY(check_options_size(given, given->size, first_release, sizeof(Options)));
    std::memcpy(&defaults, given, std::min(given->size, sizeof(Options)));
    return defaults;
}

template <class Options>
void init_options(Options* options, size_t size, Options defaults) {
    if (!options) return;
    defaults.size = size;
    std::memset(options, 0, size);
    std::memcpy(options, &defaults, std::min(size, sizeof(Options)));
}

struct StopCheck {
    skiff_stop_check check = nullptr;
    void* user_data = nullptr;
    bool stopped = false;

    // Once true it stays so, whatever the caller would answer.
    bool operator()() { return stopped = stopped || (check && check(user_data) != 0); }
    static Outcome outcome() { return {fail("stopped at the caller's request"), SKIFF_ERROR_STOPPED}; }
};

// fork() copies no threads, so in a child a handle that has some would wait for ever.
class ProcessBound {
public:
    bool inherited() const { return process_ != getpid(); }
    Status check_process() const {
        return inherited() ? fail("the handle was made before fork(), and only the parent can use it") : Status();
    }

private:
    pid_t process_ = getpid();
};

template <class Handle>
void free_unless_inherited(Handle* handle) {
    if (handle && !handle->inherited()) delete handle;
}

void register_backends_once();

}  // namespace skiff::capi
