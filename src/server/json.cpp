#include "server/json.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/strings.h"

namespace skiff::server {

Result<Json> parse_object(std::string_view text, std::string_view what) {
    SKIFF_ASSIGN(Json json, parse_bounded_json(text, what));
    if (!json.is_object()) return fail("{} is not a JSON object", what);
    return json;
}

void Field::reject(std::string_view why) const {
    if (*status_) *status_ = fail("'{}' {}", path_, why);
}

bool Field::holds(bool right_kind, std::string_view kind) const {
    if (*this && !right_kind) reject(fmt::format("must be {}", kind));
    return right_kind;
}

Field Field::operator[](std::string_view key) const {
    static const Json absent;
    const auto found = object() ? value_->find(std::string(key)) : value_->end();
    return {found == value_->end() ? absent : *found, *this,
            fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", printable(key))};
}

Field Field::either(std::initializer_list<std::string_view> keys) const {
    for (const std::string_view key : keys)
        if (Field member = (*this)[key]) return member;
    return (*this)[*keys.begin()];
}

Field Field::required() const {
    if (!*this) reject("is required");
    return *this;
}

std::vector<Field> Field::items() const {
    std::vector<Field> fields;
    if (!holds(is_list(), "an array")) return fields;
    fields.reserve(value_->size());
    for (const Json& item : *value_) fields.push_back({item, *this, fmt::format("{}[{}]", path_, fields.size())});
    return fields;
}

std::vector<Field> Field::one_or_more() const { return *this && !is_list() ? std::vector{*this} : items(); }

std::string Field::text(std::string_view fallback) const {
    return holds(is_text(), "a string") ? value_->get<std::string>() : std::string(fallback);
}

std::string Field::choice(std::initializer_list<std::string_view> names) const {
    std::string name = text(*names.begin());
    if (std::ranges::find(names, name) != names.end()) return name;
    reject(fmt::format("is '{}', but only these are supported: {}", printable(name), fmt::join(names, ", ")));
    return std::string(*names.begin());
}

bool Field::boolean(bool fallback) const {
    return holds(value_->is_boolean(), "true or false") ? value_->get<bool>() : fallback;
}

float Field::number(float fallback) const {
    constexpr double largest = std::numeric_limits<float>::max();
    if (!holds(value_->is_number(), "a number")) return fallback;
    return static_cast<float>(std::clamp(value_->get<double>(), -largest, largest));
}

int64_t Field::integer(int64_t fallback, int64_t least, int64_t most) const {
    if (!*this) return fallback;
    // Some clients write every number with a point.
    const double value = value_->is_number() ? value_->get<double>() : 0.5;
    const bool whole = value_->is_number_unsigned()
                           ? value_->get<uint64_t>() >> 63 == 0
                           : value_->is_number_integer() || (value == std::trunc(value) && std::abs(value) < 0x1p62);
    if (whole && value_->get<int64_t>() >= least && value_->get<int64_t>() <= most) return value_->get<int64_t>();
    reject(most == std::numeric_limits<int64_t>::max()
               ? fmt::format("must be a whole number from {} up", least)
               : fmt::format("must be a whole number from {} to {}", least, most));
    return fallback;
}

const Json* Field::object() const { return holds(is_object(), "an object") ? value_ : nullptr; }

Token Field::token(int64_t vocabulary_size) const {
    if (value_->is_number_unsigned() && value_->get<uint64_t>() < static_cast<uint64_t>(vocabulary_size))
        return value_->get<Token>();
    reject(fmt::format("is {}, which is not a token id from 0 to {}", printable(compact_json(*value_), 20),
                       vocabulary_size - 1));
    return 0;
}

}  // namespace skiff::server
