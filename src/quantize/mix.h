// The mixes of types that files are named for, such as Q4_K_M. They give each tensor the type that llama-quantize does.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gguf/model_file.h"

namespace skiff::quantize {

enum class Role { output, embedding, query, key, value, attention_output, gate, up, down, experts, other };

// What a rule may ask about a tensor and its model.
struct Place {
    int64_t layer = 0;
    int64_t layers = 1;
    int64_t queries_per_key = 1;
    int64_t experts = 0;
    bool has_importance = false;
};

struct MixRule {
    Role role;
    Format format;
    bool (*applies)(const Place&) = nullptr;  // always, if null
};

struct Mix {
    std::string_view name;
    uint32_t file_type;  // GGUF's general.file_type
    Format usual;
    std::vector<MixRule> rules;  // the first that applies counts
    bool needs_importance = false;
};

std::span<const Mix> all_mixes();
// By name in any letter case, or by the number of its file type.
Result<const Mix*> find_mix(std::string_view text);

struct TypeOverride {
    std::string pattern;  // a regular expression to find in a tensor's name
    Format format;
};

struct TypeChoices {
    const Mix* mix = nullptr;  // none keeps the types that the rest does not name
    bool pure = false;         // no rules
    bool leave_output = false;
    std::optional<Format> output;
    std::optional<Format> embedding;
    std::vector<TypeOverride> overrides;  // the first that matches counts
};

struct ChosenType {
    Format format;
    Format wanted;  // differs if its blocks do not divide the tensor's rows
};

// One for each tensor.
Result<std::vector<ChosenType>> choose_types(const Metadata& metadata, std::span<const StoredTensor> tensors,
                                             const TypeChoices& choices, bool has_importance);

// The smallest types are of no use without it. `mix` may be null.
bool needs_importance(Format format, const Mix* mix);

bool is_embedding(std::string_view name);

}  // namespace skiff::quantize
