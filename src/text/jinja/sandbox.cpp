#include "text/jinja/sandbox.h"

#include "base/strings.h"
#include "text/jinja/value.h"

namespace skiff::jinja {
namespace {

// Null while parsing, when the size of the source is the only limit needed.
thread_local Sandbox* active = nullptr;

constexpr size_t bytes_copied_per_step = 256;

}  // namespace

void throw_error(int line, fmt::string_view format, fmt::format_args args) {
    throw TemplateError{fmt::vformat(format, args), line};
}

Sandbox::Sandbox(const RenderOptions& options) : options_(options) {
    SKIFF_ASSERT(!active);
    active = this;
}

Sandbox::~Sandbox() { active = nullptr; }

void Sandbox::spend(size_t steps) {
    if (!active) return;
    const int64_t limit = active->options_.limits.steps;
    if (std::cmp_greater(steps, limit - active->steps_)) reject("rendering takes more than {} steps", limit);
    active->steps_ += static_cast<int64_t>(steps);
}

void Sandbox::check_string_size(size_t bytes) {
    if (active && std::cmp_greater(bytes, active->options_.limits.string_bytes)) {
        reject("a string or the output is longer than {}", format_bytes(active->options_.limits.string_bytes));
    }
}

std::tm Sandbox::now() {
    if (active->options_.clock) return active->options_.clock();
    const std::time_t seconds = std::time(nullptr);
    std::tm local{};
    localtime_r(&seconds, &local);
    return local;
}

Object* Sandbox::adopt(std::unique_ptr<Object> object) {
    return active->objects_.emplace_back(std::move(object)).get();
}

Allocation::~Allocation() {
    if (active) active->memory_ -= static_cast<int64_t>(bytes_);
}

void Allocation::grow(size_t bytes) {
    if (!active || bytes == 0) return;
    const int64_t limit = active->options_.limits.memory_bytes;
    if (std::cmp_greater(bytes, limit - active->memory_)) {
        reject("rendering needs more than {} of memory", format_bytes(limit));
    }
    Sandbox::spend(1 + bytes / bytes_copied_per_step);
    active->memory_ += static_cast<int64_t>(bytes);
    bytes_ += bytes;
}

Nesting::Nesting() {
    Sandbox::spend(1);
    const int limit = active->options_.limits.nesting;
    if (active->nesting_ >= limit) reject("recursion is deeper than {} levels", limit);
    ++active->nesting_;
}

Nesting::~Nesting() { --active->nesting_; }

}  // namespace skiff::jinja
