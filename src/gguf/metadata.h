// A model's typed keys and values, in the order they were added.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/mapped_file.h"
#include "base/result.h"

namespace skiff {

// The values are GGUF's ids. Its id 9, "array", is MetadataValue::is_array here.
enum class MetadataType : uint32_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, u64 = 10, i64, f64 };

std::string_view name_of(MetadataType type);
size_t element_bytes(MetadataType type);  // 0 for strings

// Kept in GGUF's encoding, so that opening a file copies nothing, however large its vocabulary.
struct MetadataValue {
    MetadataType type;
    bool is_array;
    size_t count;          // 1 for a scalar
    SharedBytes elements;  // little-endian numbers, or strings that each follow their u64 length

    std::string type_name() const;  // "u32", "string[49152]"

    // For display, with strings quoted and escaped. Long strings and arrays end in "...".
    std::string to_string(size_t max_elements = 8, size_t max_string_bytes = 80) const;
};

class Metadata {
public:
    struct Entry {
        std::string key;
        MetadataValue value;
    };

    const std::vector<Entry>& entries() const { return entries_; }
    const MetadataValue* find(std::string_view key) const;
    bool contains(std::string_view key) const { return find(key) != nullptr; }

    // Errors name the key. Integers of any width read as integers and as floats; booleans also read as integers.
    Result<int64_t> get_int(std::string_view key) const;
    Result<float> get_float(std::string_view key) const;
    Result<bool> get_bool(std::string_view key) const;
    Result<std::string> get_string(std::string_view key) const;

    // The fallback stands in for a missing key. A value of the wrong type is still an error.
    Result<int64_t> get_int(std::string_view key, int64_t fallback) const;
    Result<float> get_float(std::string_view key, float fallback) const;
    Result<bool> get_bool(std::string_view key, bool fallback) const;
    Result<std::string> get_string(std::string_view key, std::string_view fallback) const;

    Result<std::vector<int64_t>> get_ints(std::string_view key) const;
    Result<std::vector<float>> get_floats(std::string_view key) const;
    Result<std::vector<std::string>> get_strings(std::string_view key) const;

    // Setting a key again replaces its value in place. A number is stored with its C++ type: set("n", uint32_t{4}).
    void set(std::string_view key, MetadataValue value);
    void set(std::string_view key, std::string_view text);
    void set(std::string_view key, const std::vector<std::string>& texts);

    template <class T>
        requires std::is_arithmetic_v<T>
    void set(std::string_view key, T number) {
        set(key, {type_of<T>(), false, 1, little_endian(&number, 1, sizeof(T))});
    }

    template <class T>
        requires std::is_arithmetic_v<T>
    void set(std::string_view key, const std::vector<T>& numbers) {
        set(key, {type_of<T>(), true, numbers.size(), little_endian(numbers.data(), numbers.size(), sizeof(T))});
    }

private:
    template <class T>
    static constexpr MetadataType type_of() {
        using enum MetadataType;
        if (std::is_same_v<T, bool>) return boolean;
        if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? f32 : f64;
        if (std::is_signed_v<T>) return sizeof(T) == 1 ? i8 : sizeof(T) == 2 ? i16 : sizeof(T) == 4 ? i32 : i64;
        return sizeof(T) == 1 ? u8 : sizeof(T) == 2 ? u16 : sizeof(T) == 4 ? u32 : u64;
    }
    static SharedBytes little_endian(const void* numbers, size_t count, size_t size);

    std::vector<Entry> entries_;
    std::map<std::string, size_t, std::less<>> index_;
};

}  // namespace skiff
