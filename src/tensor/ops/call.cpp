#include "tensor/ops/call.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/strings.h"

namespace skiff::tensor {

Array Call::input(size_t index) const {
    Array given = stored(index);
    if (given.format() == Format::f32) return given;
    Array floats = given.floats();
    if (given.format() == Format::i32)
        forbid(floats.map(less_equal(op::max_indexed_size, abs(in0))), "an integer is too large to be exact in f32");
    return floats;
}

Array Call::indices(size_t index, int64_t size) const {
    if (size > op::max_indexed_size)
        graph().set_error(fail("an indexed axis has {} elements, above the limit of {}", size, op::max_indexed_size));
    const Array given = stored(index).floats();
    const Expression fits = less_equal(0, in0) * less(in0, static_cast<float>(size)) * equal(floor(in0), in0);
    forbid(given.map(1 - fits), fmt::format("an index is not a whole number from 0 to {}", size - 1));
    return given.map(detach(where(fits, in0, 0)));
}

void Call::forbid(const Array& violations, std::string_view message) const {
    tracer_.forbid(violations, fmt::format("{}: {}", context_, message));
}

template <class T>
const T* Call::find(std::string_view name, bool is_needed) {
    const auto found = attributes_.find(name);
    if (found == attributes_.end()) {
        if (is_needed) graph().set_error(fail("the attribute {} is missing", name));
        return nullptr;
    }
    read_.insert(found->first);
    const T* value = std::get_if<T>(&found->second);
    if (!value) graph().set_error(fail("{} must be {}", name, std::is_same_v<T, std::string> ? "a word" : "numbers"));
    return value;
}

float Call::number(std::string_view name, std::optional<float> fallback) {
    const auto* values = find<std::vector<double>>(name, !fallback);
    if (values && values->size() == 1) return static_cast<float>((*values)[0]);
    if (values) graph().set_error(fail("{} must be one number", name));
    return fallback.value_or(1);
}

Sizes Call::integers(std::string_view name, std::optional<Sizes> fallback, int64_t least) {
    const auto* values = find<std::vector<double>>(name, !fallback);
    if (!values) return std::move(fallback).value_or(Sizes());
    Sizes whole;
    for (const double value : *values) {
        const bool fits = value >= least && value <= INT32_MAX && value == std::floor(value);
        if (!fits)
            graph().set_error(fail("{} has {}, not a whole number from {} to {}", name, value, least, INT32_MAX));
        whole.push_back(fits ? static_cast<int64_t>(value) : std::max<int64_t>(least, 0));
    }
    return whole;
}

Sizes Call::for_each_axis(std::string_view name, size_t axes, std::optional<Sizes> fallback, int64_t least) {
    Sizes values = integers(name, std::move(fallback), least);
    if (values.size() != 1 && values.size() != axes)
        graph().set_error(fail("{} has {} values, not {}", name, values.size(), axes));
    values.resize(axes, values.empty() ? std::max<int64_t>(least, 0) : values[0]);
    return values;
}

int64_t Call::integer(std::string_view name, std::optional<int64_t> fallback, int64_t least) {
    return for_each_axis(name, 1, fallback ? std::optional(Sizes{*fallback}) : std::nullopt, least)[0];
}

bool Call::flag(std::string_view name) { return number(name, 0) != 0; }

std::string Call::text(std::string_view name, std::optional<std::string_view> fallback) {
    const auto* word = find<std::string>(name, !fallback);
    return word ? *word : std::string(fallback.value_or(""));
}

size_t Call::choice(std::string_view name, const std::vector<std::string_view>& words) {
    const std::string word = text(name, words[0]);
    if (const auto found = std::ranges::find(words, word); found != words.end()) return found - words.begin();
    graph().set_error(fail("{} is '{}', none of {}", name, printable(word), fmt::join(words, ", ")));
    return 0;
}

int Call::checked_axis(const Array& x, int64_t axis) {
    if (axis >= -x.rank() && axis < x.rank()) return x.index_of(static_cast<int>(axis));
    graph().set_error(fail("there is no axis {}", axis));
    return 0;
}

int Call::axis(const Array& x, int fallback) { return checked_axis(x, integer("axis", fallback)); }

std::vector<int> Call::axes(const Array& x) {
    Sizes all(x.rank());
    std::iota(all.begin(), all.end(), 0);
    std::vector<int> chosen;
    for (const int64_t given : integers("axes", all)) {
        const int axis = checked_axis(x, given);
        if (std::ranges::count(chosen, axis) > 0) graph().set_error(fail("axis {} is named twice", axis));
        if (graph().status()) chosen.push_back(axis);
    }
    return chosen;
}

Status Call::check_all_read() const {
    for (const auto& [name, value] : attributes_)
        if (!read_.contains(name)) return fail("it has no attribute '{}'", printable(name));
    return {};
}

// Near zero, subtracting would leave few digits.
Expression exp_minus_one(const Expression& x) {
    return where(less(abs(x), 1), 2 / (1 - tanh(x / 2)) * tanh(x / 2), exp(x) - 1);
}

// The quotient may have been rounded across a whole number.
Expression remainder_of(const Expression& whole, int64_t divisor) {
    const auto size = static_cast<float>(divisor);
    const Expression rough = whole - size * floor(whole / size);
    return where(less(rough, 0), rough + size, where(less(rough, size), rough, rough - size));
}

}  // namespace skiff::tensor
