#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "base/result.h"

namespace skiff::hf {

// config.json, or an object within it. A getter that fails records the first error and gives a harmless value, so
// that a family's description reads as a plain list. Check status() at the end. A null counts as missing.
class Config {
public:
    static Result<Config> read(const std::string& path);
    // The objects of a file that is a list. They share one status.
    static Result<std::vector<Config>> read_list(const std::string& path);

    bool has(const char* key) const { return find(key) != nullptr; }
    bool has_list(const char* key) const;
    bool is_null(const char* key) const;
    bool equals(const char* key, const char* json_text) const;

    // A key without a fallback is required. Counts and numbers must be above zero.
    uint32_t count(const char* key, std::optional<uint32_t> fallback = {}) const;
    uint32_t index(const char* key, uint32_t fallback) const;  // may be zero
    double number(const char* key, std::optional<double> fallback = {}) const;
    bool flag(const char* key, bool fallback) const;
    std::string text(const char* key, const std::optional<std::string>& fallback = {}) const;
    std::vector<float> numbers(const char* key) const;
    std::vector<uint32_t> indices(const char* key) const;
    std::vector<std::string> texts(const char* key) const;  // empty if missing
    Config section(const char* key) const;                  // empty if missing

    // Records that Skiff cannot compute what the key's value asks for.
    void refuse(const char* key) const;
    void report(Error error) const;
    Status status() const;

private:
    struct Document;

    const nlohmann::json* find(const char* key) const;
    const nlohmann::json* find(const char* key, bool required, bool (*valid)(const nlohmann::json&),
                               const char* expected) const;

    std::shared_ptr<Document> document_;
    const nlohmann::json* object_ = nullptr;
    std::string prefix_;
};

}  // namespace skiff::hf
