// Errors as values. Files, requests, allocation and devices return them; only broken invariants abort.
#pragma once

#include <fmt/core.h>

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace skiff {

// One sentence for the user that names the cause, in lower case and without a final full stop.
struct Error {
    std::string message;

    // The same error, prefixed with where it happened: "model.gguf: ...".
    [[nodiscard]] Error within(std::string_view context) const;
};

template <class... Args>
[[nodiscard]] Error fail(fmt::format_string<Args...> format, Args&&... args) {
    return {fmt::vformat(format, fmt::make_format_args(args...))};
}

[[noreturn]] void broken_invariant(const char* condition, const char* file, int line);

#define SKIFF_ASSERT(condition) ((condition) ? void() : ::skiff::broken_invariant(#condition, __FILE__, __LINE__))

template <class T>
class [[nodiscard]] Result {
public:
    template <class U = T>
        requires(std::is_convertible_v<U, T> && !std::is_same_v<std::remove_cvref_t<U>, Error> &&
                 !std::is_same_v<std::remove_cvref_t<U>, Result>)
    Result(U&& value) : value_(std::in_place, std::forward<U>(value)) {}
    Result(Error error) : error_(std::move(error)) {}

    bool ok() const { return value_.has_value(); }
    explicit operator bool() const { return ok(); }
    const Error& error() const { return SKIFF_ASSERT(!ok()), error_; }

    T& operator*() & { return SKIFF_ASSERT(ok()), *value_; }
    const T& operator*() const& { return SKIFF_ASSERT(ok()), *value_; }
    T&& operator*() && { return std::move(**this); }
    T* operator->() { return &**this; }
    const T* operator->() const { return &**this; }

private:
    std::optional<T> value_;
    Error error_;
};

// Success, written `return {};`, or an error.
class [[nodiscard]] Status {
public:
    Status() = default;
    Status(Error error) : error_(std::move(error)) {}

    bool ok() const { return !error_; }
    explicit operator bool() const { return ok(); }
    const Error& error() const { return SKIFF_ASSERT(!ok()), *error_; }

private:
    std::optional<Error> error_;
};

Status check_range(std::string_view what, int64_t value, int64_t least, int64_t most);

#define SKIFF_JOIN_TOKENS(a, b) a##b
#define SKIFF_JOIN(a, b) SKIFF_JOIN_TOKENS(a, b)

// Returns the error of a Status or Result from the enclosing function.
#define SKIFF_TRY(...)                                                                          \
    do {                                                                                        \
        if (auto&& skiff_outcome = (__VA_ARGS__); !skiff_outcome) return skiff_outcome.error(); \
    } while (false)

// SKIFF_ASSIGN(auto file, open(path)) declares or assigns the value, or returns the error.
#define SKIFF_ASSIGN(target, ...) SKIFF_ASSIGN_FROM(SKIFF_JOIN(skiff_result_, __LINE__), target, __VA_ARGS__)
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations
#define SKIFF_ASSIGN_FROM(result, target, ...) \
    auto result = (__VA_ARGS__);               \
    if (!result) return result.error();        \
    target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace skiff
