#include "text/jinja/value.h"

#include <algorithm>

namespace skiff::jinja {
namespace {

struct SharedText {
    Allocation allocation;
    Text text;
};

struct SharedItems {
    Allocation allocation;
    Items items;
    mutable size_t consumed = 0;  // by readers of a generator
};

struct SharedEntries {
    Allocation allocation;
    Entries entries;
};

constexpr size_t overhead_bytes = 128;

template <class T>
const T& contents(const std::shared_ptr<const void>& shared) {
    return *static_cast<const T*>(shared.get());
}

bool equal_bytes(std::string_view a, std::string_view b) {
    if (a.size() != b.size()) return false;
    Sandbox::spend(a.size() / 64);
    return a == b;
}

bool equal_dicts(const Value& a, const Value& b) {
    if (a.entries().size() != b.entries().size()) return false;
    for (const auto& [key, value] : a.entries()) {
        const Value* other = b.find(key);
        if (!other || !equal(value, *other)) return false;
    }
    return true;
}

void require_hashable(const Value& key) {
    if (key.is(Kind::list) || key.is(Kind::dict)) reject("a {} cannot be a dict key", key.type_name());
}

}  // namespace

// Out of line, because inlining the reference counting everywhere doubles the engine's size and build time.
Value::Value(const Value& other) = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

Value::Value(Text text)
    : kind_(Kind::string),
      shared_(std::make_shared<SharedText>(SharedText{Allocation(overhead_bytes), std::move(text)})) {}

Value Value::undefined(const Value& name) {
    Value result;
    if (name.is(Kind::string)) result.shared_ = name.shared_;
    return result;
}

Value Value::none() { return Value(Kind::none); }

Value Value::boolean(bool value) {
    Value result(Kind::boolean);
    result.scalar_.integer = value;
    return result;
}

Value Value::integer(int64_t value) {
    Value result(Kind::integer);
    result.scalar_.integer = value;
    return result;
}

Value Value::unsigned_integer(uint64_t value) {
    if (value <= INT64_MAX) return integer(static_cast<int64_t>(value));
    Value result = floating(static_cast<double>(value));
    result.shared_ = literal(std::to_string(value)).shared_;
    return result;
}

Value Value::floating(double value) {
    Value result(Kind::floating);
    result.scalar_.floating = value;
    return result;
}

Value Value::markup(Text text) {
    Value result(std::move(text));
    result.markup_ = true;
    return result;
}

void Value::contain(const Value& child) {
    if (child.depth_ >= max_value_depth) reject("data is nested deeper than {} levels", max_value_depth);
    depth_ = std::max(depth_, child.depth_ + 1);
}

Value Value::sequence(Kind kind, Items items) {
    Value result(kind);
    Sandbox::spend(items.size());
    for (const Value& item : items) result.contain(item);
    Allocation allocation(overhead_bytes + items.capacity() * sizeof(Value));
    result.shared_ = std::make_shared<SharedItems>(SharedItems{std::move(allocation), std::move(items)});
    return result;
}

Value Value::dict(Entries unique_entries) {
    Value result(Kind::dict);
    Sandbox::spend(unique_entries.size());
    for (const auto& [key, value] : unique_entries) {
        result.contain(key);
        result.contain(value);
    }
    Allocation allocation(overhead_bytes + unique_entries.capacity() * 2 * sizeof(Value));
    result.shared_ = std::make_shared<SharedEntries>(SharedEntries{std::move(allocation), std::move(unique_entries)});
    return result;
}

Value Value::object(std::unique_ptr<Object> object) {
    Value result(Kind::object);
    result.scalar_.object = Sandbox::adopt(std::move(object));
    return result;
}

std::string_view Value::type_name() const {
    switch (kind_) {
        case Kind::undefined: return "undefined";
        case Kind::none: return "none";
        case Kind::boolean: return "bool";
        case Kind::integer: return "int";
        case Kind::floating: return "float";
        case Kind::string: return "string";
        case Kind::list: return "list";
        case Kind::tuple: return "tuple";
        case Kind::range: return "range";
        case Kind::view: return "dict view";
        case Kind::generator: return "generator";
        case Kind::dict: return "dict";
        case Kind::object: break;
    }
    return scalar_.object->type_name();
}

bool Value::truthy() const {
    if (is_number()) return as_float() != 0;
    if (is(Kind::string)) return !text().empty();
    if (is(Kind::generator) || is(Kind::object)) return true;
    return !is(Kind::none) && length() > 0;
}

bool Value::trusted() const { return is(Kind::string) ? text().all_trusted() : trusted_; }

Value Value::with_trust(bool trusted) const {
    Value result = *this;
    result.trusted_ = trusted;
    return result;
}

void Value::reject_as_not(std::string_view expected) const {
    if (!is_defined() && shared_) reject("'{}' is undefined", contents<SharedText>(shared_).text.bytes());
    reject("expected {}, got {}", expected, type_name());
}

int64_t Value::as_integer() const {
    if (!is_integral()) reject_as_not("an integer");
    return scalar_.integer;
}

double Value::as_float() const {
    if (!is_number()) reject_as_not("a number");
    return is(Kind::floating) ? scalar_.floating : static_cast<double>(scalar_.integer);
}

const Text& Value::text() const {
    if (!is(Kind::string)) reject_as_not("a string");
    return contents<SharedText>(shared_).text;
}

const Items& Value::items() const {
    if (!has_items()) reject_as_not("a list");
    return contents<SharedItems>(shared_).items;
}

const Entries& Value::entries() const {
    if (!is(Kind::dict)) reject_as_not("a dict");
    return contents<SharedEntries>(shared_).entries;
}

Object& Value::as_object() const {
    if (!is(Kind::object)) reject_as_not("a function, macro or namespace");
    return *scalar_.object;
}

const Text* Value::exact_digits() const {
    return is(Kind::floating) && shared_ ? &contents<SharedText>(shared_).text : nullptr;
}

const Value* Value::find(const Value& key) const {
    for (const auto& entry : entries()) {
        if (equal(entry.first, key)) return &entry.second;
    }
    return nullptr;
}

const Value* Value::find(std::string_view key) const {
    Sandbox::spend(entries().size());
    for (const auto& entry : entries()) {
        if (entry.first.is(Kind::string) && equal_bytes(entry.first.bytes(), key)) return &entry.second;
    }
    return nullptr;
}

int64_t Value::length() const {
    if (!is_defined()) return 0;
    if (is(Kind::string)) return count_characters(bytes());
    if (is(Kind::dict)) return std::ssize(entries());
    if (!has_items() || is(Kind::generator)) reject_as_not("a value with a length");
    return std::ssize(items());
}

Items Value::iterate(size_t limit) const {
    Items result;
    if (is(Kind::string)) {
        for (size_t offset = 0; offset < text().size() && result.size() < limit;) {
            const Character character = character_at(bytes(), offset);
            result.emplace_back(text().slice(character.begin, character.end));
            offset = character.end;
        }
    } else if (is(Kind::dict)) {
        for (size_t i = 0; i < std::min(limit, entries().size()); ++i) result.push_back(entries()[i].first);
    } else if (has_items()) {
        const auto& shared = contents<SharedItems>(shared_);
        const size_t count = std::min(limit, shared.items.size() - shared.consumed);
        const Value* first = shared.items.data() + shared.consumed;
        result.assign(first, first + count);
        if (is(Kind::generator)) shared.consumed += count;
    } else if (is_defined()) {
        reject_as_not("a value to iterate over");
    }
    Sandbox::spend(result.size());
    return result;
}

bool equal(const Value& a, const Value& b) {
    Sandbox::spend(1);
    if (a.is_integral() && b.is_integral()) return a.as_integer() == b.as_integer();
    if (a.is_number() && b.is_number()) return a.as_float() == b.as_float();
    if (a.kind() != b.kind()) return false;
    switch (a.kind()) {
        case Kind::undefined:
        case Kind::none: return true;
        case Kind::string: return equal_bytes(a.bytes(), b.bytes());
        case Kind::dict: return equal_dicts(a, b);
        case Kind::object: return &a.as_object() == &b.as_object();
        case Kind::generator: return &a.items() == &b.items();
        default: return std::equal(a.items().begin(), a.items().end(), b.items().begin(), b.items().end(), equal);
    }
}

void set_entry(Entries& entries, const Value& key, Value value) {
    require_hashable(key);
    for (auto& entry : entries) {
        if (equal(entry.first, key)) {
            entry.second = std::move(value);
            return;
        }
    }
    entries.emplace_back(key, std::move(value));
}

void Object::set_attribute(const Value& /*name*/, const Value& /*value*/) {
    reject("only a namespace's attributes can be set, not those of a {}", type_name());
}

Value Object::call(const Arguments& /*arguments*/) { reject("a {} cannot be called", type_name()); }

}  // namespace skiff::jinja
