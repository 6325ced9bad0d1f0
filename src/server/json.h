// Reading JSON that nobody vouches for.
#pragma once

#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "text/json.h"
#include "text/vocabulary.h"

namespace skiff::server {

using Json = nlohmann::ordered_json;

// `what` names the text in errors.
Result<Json> parse_object(std::string_view text, std::string_view what);

// A place in a request. Null counts as absent. A getter that finds the wrong thing gives its fallback and notes an
// error that names the place, so a route reads all that it needs and then checks once.
class Field {
public:
    // Both must outlive the fields.
    Field(const Json& root, Status& first_error) : value_(&root), status_(&first_error) {}

    explicit operator bool() const { return !value_->is_null(); }
    const Json& json() const { return *value_; }
    bool is_text() const { return value_->is_string(); }
    bool is_list() const { return value_->is_array(); }
    bool is_object() const { return value_->is_object(); }

    Field operator[](std::string_view key) const;
    // The first of these members that is present.
    Field either(std::initializer_list<std::string_view> keys) const;
    Field required() const;
    std::vector<Field> items() const;
    // The items of a list, or else the value itself.
    std::vector<Field> one_or_more() const;

    std::string text(std::string_view fallback = "") const;
    // One of the names, or the first if it is absent.
    std::string choice(std::initializer_list<std::string_view> names) const;
    bool boolean(bool fallback = false) const;
    float number(float fallback) const;
    int64_t integer(int64_t fallback, int64_t least, int64_t most = std::numeric_limits<int64_t>::max()) const;
    const Json* object() const;  // null if it is absent
    Token token(int64_t vocabulary_size) const;

    // "must be ...": it follows the path in the message.
    void reject(std::string_view why) const;

private:
    Field(const Json& value, const Field& parent, std::string path)
        : value_(&value), status_(parent.status_), path_(std::move(path)) {}
    bool holds(bool right_kind, std::string_view kind) const;

    const Json* value_;
    Status* status_;
    std::string path_;
};

}  // namespace skiff::server
