#include "gguf/hf/config.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "gguf/hf/json_file.h"

namespace skiff::hf {
namespace {

using nlohmann::json;

bool is_flag(const json& value) { return value.is_boolean(); }
bool is_text(const json& value) { return value.is_string(); }
bool is_object(const json& value) { return value.is_object(); }

bool is_positive(const json& value) {
    using Limits = std::numeric_limits<float>;
    return value.is_number() && value.get<double>() >= Limits::min() && value.get<double>() <= Limits::max();
}

bool is_count(const json& value) {
    return is_positive(value) && value.get<double>() <= INT32_MAX && value.get<double>() == value.get<int32_t>();
}

bool is_index(const json& value) { return value == 0 || is_count(value); }

template <bool (*Valid)(const json&)>
bool is_list(const json& value) {
    return value.is_array() && std::all_of(value.begin(), value.end(), Valid);
}

// dump() recurses, so it is kept away from values that a file could nest deeply.
std::string show(const json& value) {
    return value.is_object() ? "{...}" : value.is_array() ? "[...]" : printable(value.dump());
}

}  // namespace

struct Config::Document {
    json root;
    std::string path;
    std::optional<Error> error;
};

Result<Config> Config::read(const std::string& path) {
    SKIFF_ASSIGN(json root, read_json_object(path));
    Config config;
    config.document_ = std::make_shared<Document>(Document{std::move(root), path});
    config.object_ = &config.document_->root;
    return config;
}

Result<std::vector<Config>> Config::read_list(const std::string& path) {
    SKIFF_ASSIGN(json root, read_json_list(path));
    const auto document = std::make_shared<Document>(Document{std::move(root), path});
    std::vector<Config> configs(document->root.size());
    for (size_t i = 0; i < configs.size(); i++) {
        configs[i].document_ = document;
        configs[i].object_ = &document->root[i];
    }
    return configs;
}

const json* Config::find(const char* key) const {
    if (!object_) return nullptr;
    const auto found = object_->find(key);
    return found == object_->end() || found->is_null() ? nullptr : &*found;
}

const json* Config::find(const char* key, bool required, bool (*valid)(const json&), const char* expected) const {
    const json* value = find(key);
    if (value && valid(*value)) return value;
    if (value) report(fail("{}{} is {}, but should be {}", prefix_, key, show(*value), expected));
    if (required) report(fail("{}{} is missing", prefix_, key));
    return nullptr;
}

bool Config::has_list(const char* key) const { return has(key) && find(key)->is_array(); }

bool Config::is_null(const char* key) const { return object_ && object_->contains(key) && !has(key); }

bool Config::equals(const char* key, const char* json_text) const {
    return has(key) && *find(key) == json::parse(json_text);
}

uint32_t Config::count(const char* key, std::optional<uint32_t> fallback) const {
    const json* value = find(key, !fallback, is_count, "a whole number from 1 to 2^31 - 1");
    return value ? value->get<uint32_t>() : fallback.value_or(1);
}

uint32_t Config::index(const char* key, uint32_t fallback) const {
    const json* value = find(key);
    return value && *value == 0 ? 0 : count(key, fallback);
}

double Config::number(const char* key, std::optional<double> fallback) const {
    const json* value = find(key, !fallback, is_positive, "a number above zero");
    return value ? value->get<double>() : fallback.value_or(1);
}

bool Config::flag(const char* key, bool fallback) const {
    const json* value = find(key, false, is_flag, "true or false");
    return value ? value->get<bool>() : fallback;
}

std::string Config::text(const char* key, const std::optional<std::string>& fallback) const {
    const json* value = find(key, !fallback, is_text, "a string");
    return value ? value->get<std::string>() : fallback.value_or("");
}

std::vector<float> Config::numbers(const char* key) const {
    const json* value = find(key, true, is_list<is_positive>, "a list of numbers above zero");
    return value ? value->get<std::vector<float>>() : std::vector<float>();
}

std::vector<uint32_t> Config::indices(const char* key) const {
    const json* value = find(key, true, is_list<is_index>, "a list of whole numbers from 0 to 2^31 - 1");
    return value ? value->get<std::vector<uint32_t>>() : std::vector<uint32_t>();
}

std::vector<std::string> Config::texts(const char* key) const {
    const json* value = find(key, false, is_list<is_text>, "a list of strings");
    return value ? value->get<std::vector<std::string>>() : std::vector<std::string>();
}

Config Config::section(const char* key) const {
    Config inner = *this;
    inner.object_ = find(key, false, is_object, "an object");
    inner.prefix_ += std::string(key) + ".";
    return inner;
}

void Config::refuse(const char* key) const {
    const json* value = find(key);
    report(fail("{}{} = {} is not supported", prefix_, key, value ? show(*value) : "null"));
}

void Config::report(Error error) const {
    if (!document_->error) document_->error = std::move(error);
}

Status Config::status() const {
    if (document_->error) return document_->error->within(document_->path);
    return {};
}

}  // namespace skiff::hf
