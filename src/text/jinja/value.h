// Python's values, as far as templates see them. All but Objects are immutable and cheap to copy.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/text.h"

namespace skiff::jinja {

class Value;
using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

// Bounds the recursion of everything that walks or frees a value.
constexpr int max_value_depth = 200;

enum class Kind : uint8_t {
    undefined,
    none,
    boolean,
    integer,
    floating,
    string,
    list,
    tuple,
    range,
    view,       // from dict.keys(), values() or items(): has a length but no indices
    generator,  // from map, select and the like: always true, has no length, and can be read once
    dict,
    object,
};

class Value {
public:
    Value() = default;
    Value(Text text);
    Value(const Value& other);
    Value(Value&& other) noexcept = default;
    Value& operator=(const Value& other);
    Value& operator=(Value&& other) noexcept;
    ~Value();

    // `name`, when it is a string, is what errors call the missing value.
    static Value undefined(const Value& name);
    static Value none();
    static Value boolean(bool value);
    static Value integer(int64_t value);
    // Beyond int64_t this computes as a float, but still prints exactly.
    static Value unsigned_integer(uint64_t value);
    static Value floating(double value);
    static Value literal(std::string_view text) { return Text(text, true); }
    // A string marked safe: adding another string to it escapes that one, even though autoescaping is off.
    static Value markup(Text text);
    static Value sequence(Kind kind, Items items);
    static Value list(Items items) { return sequence(Kind::list, std::move(items)); }
    static Value tuple(Items items) { return sequence(Kind::tuple, std::move(items)); }
    static Value dict(Entries unique_entries);
    static Value object(std::unique_ptr<Object> object);

    Kind kind() const { return kind_; }
    bool is(Kind kind) const { return kind_ == kind; }
    bool is_defined() const { return kind_ != Kind::undefined; }
    bool is_integral() const { return is(Kind::integer) || is(Kind::boolean); }
    bool is_number() const { return is_integral() || is(Kind::floating); }
    bool is_indexable() const { return kind_ >= Kind::list && kind_ <= Kind::range; }
    bool has_items() const { return kind_ >= Kind::list && kind_ <= Kind::generator; }
    bool is_markup() const { return markup_; }
    std::string_view type_name() const;
    bool truthy() const;

    // The trust of what printing adds: a number's digits, a container's punctuation. Strings keep theirs by byte.
    bool trusted() const;
    Value with_trust(bool trusted) const;

    // These reject a value of another kind.
    int64_t as_integer() const;
    double as_float() const;
    const Text& text() const;
    std::string_view bytes() const { return text().bytes(); }
    const Items& items() const;
    const Entries& entries() const;
    Object& as_object() const;
    [[noreturn]] void reject_as_not(std::string_view expected) const;

    const Text* exact_digits() const;
    const Value* find(const Value& key) const;
    const Value* find(std::string_view key) const;
    int64_t length() const;

    // What a for loop visits, up to `limit` items. A generator gives each item only once.
    Items iterate(size_t limit = SIZE_MAX) const;

private:
    explicit Value(Kind kind) : kind_(kind) {}
    void contain(const Value& child);

    Kind kind_ = Kind::undefined;
    bool trusted_ = true;
    bool markup_ = false;
    int depth_ = 0;
    union {
        int64_t integer;
        double floating;
        Object* object;
    } scalar_{};
    std::shared_ptr<const void> shared_;
};

bool equal(const Value& a, const Value& b);

// Replaces the value of an existing key, or adds the key at the end.
void set_entry(Entries& entries, const Value& key, Value value);

struct Arguments {
    Items positional;
    Entries named;
    Allocation allocation;  // a spread list can make these large
};

// What has identity or state: namespaces, loops, macros and functions.
class Object {
public:
    virtual ~Object() = default;
    virtual std::string_view type_name() const = 0;
    virtual std::optional<Value> attribute(std::string_view /*name*/) { return std::nullopt; }
    virtual void set_attribute(const Value& name, const Value& value);
    virtual bool callable() const { return false; }
    virtual Value call(const Arguments& arguments);

private:
    static constexpr size_t typical_bytes = 256;
    Allocation allocation_{typical_bytes};
};

}  // namespace skiff::jinja
