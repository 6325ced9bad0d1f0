#include "gguf/metadata.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/byte_order.h"
#include "gguf/layout.h"

namespace skiff {
namespace {

// Calls visitor(number) with the element's own C++ type.
template <class Visitor>
auto visit_number(const MetadataValue& value, size_t index, const Visitor& visitor) {
    const std::byte* at = value.elements.bytes.data() + index * element_bytes(value.type);
    using enum MetadataType;
    switch (value.type) {
        case u8: return visitor(load_little<uint8_t>(at));
        case i8: return visitor(load_little<int8_t>(at));
        case u16: return visitor(load_little<uint16_t>(at));
        case i16: return visitor(load_little<int16_t>(at));
        case u32: return visitor(load_little<uint32_t>(at));
        case i32: return visitor(load_little<int32_t>(at));
        case u64: return visitor(load_little<uint64_t>(at));
        case i64: return visitor(load_little<int64_t>(at));
        case f32: return visitor(load_little<float>(at));
        case f64: return visitor(load_little<double>(at));
        default: return visitor(*at != std::byte{0});
    }
}

bool is_string(MetadataType type) { return type == MetadataType::string; }
bool is_bool(MetadataType type) { return type == MetadataType::boolean; }
bool is_number(MetadataType type) { return !is_string(type) && !is_bool(type); }
bool is_integer(MetadataType type) {
    return !is_string(type) && type != MetadataType::f32 && type != MetadataType::f64;
}

struct Expectation {
    bool (*accepts)(MetadataType);
    bool is_array;
    std::string_view description;
};

Result<const MetadataValue*> look_up(const Metadata& metadata, std::string_view key, const Expectation& expected) {
    const MetadataValue* value = metadata.find(key);
    if (!value) return fail("the metadata key {} is missing", key);
    if (value->is_array != expected.is_array || !expected.accepts(value->type))
        return fail("the metadata key {} should be {}, but its type is {}", key, expected.description,
                    value->type_name());
    return value;
}

Result<int64_t> integer_at(const MetadataValue& value, size_t index, std::string_view key) {
    const int64_t number = visit_number(value, index, [](auto n) { return static_cast<int64_t>(n); });
    if (value.type == MetadataType::u64 && number < 0)
        return fail("the metadata key {} holds {}, which is too large", key, static_cast<uint64_t>(number));
    return number;
}

float float_at(const MetadataValue& value, size_t index) {
    return visit_number(value, index, [](auto n) { return static_cast<float>(n); });
}

std::string_view take_string(const std::byte*& at) {
    const std::string_view text(reinterpret_cast<const char*>(at + sizeof(uint64_t)), load_little<uint64_t>(at));
    at += sizeof(uint64_t) + text.size();
    return text;
}

}  // namespace

std::string_view name_of(MetadataType type) {
    constexpr std::string_view names[] = {"u8",   "i8",     "u16", "i16", "u32", "i32", "f32",
                                          "bool", "string", "",    "u64", "i64", "f64"};
    return names[static_cast<size_t>(type)];
}

size_t element_bytes(MetadataType type) {
    constexpr size_t sizes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    return sizes[static_cast<size_t>(type)];
}

std::string MetadataValue::type_name() const {
    return is_array ? fmt::format("{}[{}]", name_of(type), count) : std::string(name_of(type));
}

std::string MetadataValue::to_string(size_t max_elements, size_t max_string_bytes) const {
    const size_t shown = is_array ? std::min(count, max_elements) : 1;
    const std::byte* at = elements.bytes.data();
    std::string text;
    for (size_t i = 0; i < shown; i++) {
        if (i > 0) text += ", ";
        text += is_string(type) ? '"' + printable(take_string(at), max_string_bytes) + '"'
                                : visit_number(*this, i, [](auto n) { return fmt::format("{}", n); });
    }
    if (shown < count) text += shown > 0 ? ", ..." : "...";
    return is_array ? '[' + text + ']' : text;
}

const MetadataValue* Metadata::find(std::string_view key) const {
    const auto found = index_.find(key);
    return found == index_.end() ? nullptr : &entries_[found->second].value;
}

Result<int64_t> Metadata::get_int(std::string_view key) const {
    SKIFF_ASSIGN(const MetadataValue* value, look_up(*this, key, {is_integer, false, "an integer"}));
    return integer_at(*value, 0, key);
}

Result<float> Metadata::get_float(std::string_view key) const {
    SKIFF_ASSIGN(const MetadataValue* value, look_up(*this, key, {is_number, false, "a number"}));
    return float_at(*value, 0);
}

Result<bool> Metadata::get_bool(std::string_view key) const {
    SKIFF_ASSIGN(const MetadataValue* value, look_up(*this, key, {is_bool, false, "a boolean"}));
    return value->elements.bytes[0] != std::byte{0};
}

Result<std::string> Metadata::get_string(std::string_view key) const {
    SKIFF_ASSIGN(const MetadataValue* value, look_up(*this, key, {is_string, false, "a string"}));
    const std::byte* at = value->elements.bytes.data();
    return std::string(take_string(at));
}

Result<int64_t> Metadata::get_int(std::string_view key, int64_t fallback) const {
    return contains(key) ? get_int(key) : fallback;
}

Result<float> Metadata::get_float(std::string_view key, float fallback) const {
    return contains(key) ? get_float(key) : fallback;
}

Result<bool> Metadata::get_bool(std::string_view key, bool fallback) const {
    return contains(key) ? get_bool(key) : Result<bool>(fallback);
}

Result<std::string> Metadata::get_string(std::string_view key, std::string_view fallback) const {
    return contains(key) ? get_string(key) : std::string(fallback);
}

Result<std::vector<int64_t>> Metadata::get_ints(std::string_view key) const {
    SKIFF_ASSIGN(const MetadataValue* value, look_up(*this, key, {is_integer, true, "an array of integers"}));
    std::vector<int64_t> numbers(value->count);
    for (size_t i = 0; i < numbers.size(); i++) {
        SKIFF_ASSIGN(numbers[i], integer_at(*value, i, key));
    }
    return numbers;
}

Result<std::vector<float>> Metadata::get_floats(std::string_view key) const {
    SKIFF_ASSIGN(const MetadataValue* value, look_up(*this, key, {is_number, true, "an array of numbers"}));
    std::vector<float> numbers(value->count);
    for (size_t i = 0; i < numbers.size(); i++) numbers[i] = float_at(*value, i);
    return numbers;
}

Result<std::vector<std::string>> Metadata::get_strings(std::string_view key) const {
    SKIFF_ASSIGN(const MetadataValue* value, look_up(*this, key, {is_string, true, "an array of strings"}));
    std::vector<std::string> texts(value->count);
    const std::byte* at = value->elements.bytes.data();
    for (std::string& text : texts) text = take_string(at);
    return texts;
}

void Metadata::set(std::string_view key, MetadataValue value) {
    const auto [slot, added] = index_.emplace(key, entries_.size());
    if (added) entries_.push_back({slot->first, {}});
    entries_[slot->second].value = std::move(value);
}

void Metadata::set(std::string_view key, std::string_view text) {
    std::string encoded;
    gguf::append_string(encoded, text);
    set(key, {MetadataType::string, false, 1, SharedBytes::adopt(std::move(encoded))});
}

void Metadata::set(std::string_view key, const std::vector<std::string>& texts) {
    std::string encoded;
    for (const std::string& text : texts) gguf::append_string(encoded, text);
    set(key, {MetadataType::string, true, texts.size(), SharedBytes::adopt(std::move(encoded))});
}

SharedBytes Metadata::little_endian(const void* numbers, size_t count, size_t size) {
    const auto* first = static_cast<const std::byte*>(numbers);
    std::vector<std::byte> bytes(first, first + count * size);
    swap_if_big_endian(bytes, size);
    return SharedBytes::adopt(std::move(bytes));
}

}  // namespace skiff
