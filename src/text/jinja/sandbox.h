// The errors and resource limits of one rendering.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "text/jinja/template.h"

namespace skiff::jinja {

class Object;

// Nearly every operation on a value can fail, so inside the engine errors are exceptions. Template turns them into
// Results.
struct TemplateError {
    std::string message;
    int line = 0;
    bool refusal = false;  // the template called raise_exception
};

[[noreturn]] void throw_error(int line, fmt::string_view format, fmt::format_args args);

template <class... Args>
[[noreturn]] void reject_at(int line, fmt::format_string<Args...> format, Args&&... args) {
    throw_error(line, format, fmt::make_format_args(args...));
}

// The evaluator adds the line.
template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) {
    throw_error(0, format, fmt::make_format_args(args...));
}

// While a Sandbox lives, the work and memory of its thread's values count against its limits.
class Sandbox {
public:
    explicit Sandbox(const RenderOptions& options);
    Sandbox(const Sandbox&) = delete;
    Sandbox& operator=(const Sandbox&) = delete;
    ~Sandbox();

    static void spend(size_t steps);
    static void spend_scanning(size_t bytes) { spend(1 + bytes / 8); }
    static void check_string_size(size_t bytes);
    static std::tm now();

    // Objects can refer to each other in cycles, so they belong to the sandbox and end with it.
    static Object* adopt(std::unique_ptr<Object> object);

private:
    friend class Allocation;
    friend class Nesting;

    const RenderOptions& options_;
    int64_t steps_ = 0;
    int64_t memory_ = 0;
    int nesting_ = 0;
    std::vector<std::unique_ptr<Object>> objects_;
};

// Counts its owner's bytes against the memory limit for as long as it lives.
class Allocation {
public:
    Allocation() = default;
    explicit Allocation(size_t bytes) { grow(bytes); }
    Allocation(const Allocation& other) : Allocation(other.bytes_) {}
    Allocation(Allocation&& other) noexcept : bytes_(std::exchange(other.bytes_, 0)) {}
    Allocation& operator=(Allocation other) noexcept {
        std::swap(bytes_, other.bytes_);
        return *this;
    }
    ~Allocation();

    void grow(size_t bytes);

private:
    size_t bytes_ = 0;
};

// One level of recursion, and one step.
class Nesting {
public:
    Nesting();
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting();
};

}  // namespace skiff::jinja
