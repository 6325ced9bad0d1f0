// How each Hugging Face model type is spelled in GGUF. To add one, write its rules and its describe function in
// families.cpp.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gguf/hf/config.h"
#include "gguf/hf/safetensors.h"
#include "gguf/model_file.h"

namespace skiff::hf {

enum class Transform {
    none,
    drop,          // a buffer that follows from the settings
    widen,         // to f32, which every vector also gets
    plus_one,      // Gemma 3 keeps a norm's weight less one
    indices,       // integers, which become i32
    negative_exp,  // the decay rates of recurrent layers are kept as logarithms
    depthwise,     // a convolution's weight has an axis for the one input of each channel
    transpose,     // GPT-2's Conv1D keeps its input dimension first
    // transformers rotates element i of a head with element i + size / 2, and GGUF's llama rotates neighbours.
    interleave_heads,
    // These rules cover all that lies under the name, and their target is the block's prefix. See experts.h.
    experts,
    interleaved_experts,  // gpt-oss: inputs first or MXFP4, with gate and up taking turns
};

// "#" stands for the layer. A rule covers the name itself, and the name followed by ".weight" or ".bias".
struct TensorRule {
    std::string_view source;
    std::string_view target;
    Transform transform = Transform::none;
};

// Where a folder may keep its prediction head, whose tensors the rules then see as those of one more layer.
struct HeadPlace {
    std::string root;   // of all that serves prediction, after the family's prefix
    std::string block;  // under the root: what stands for "layers.#." in the first head's names
    // Under the root: a tensor of the head, or the two halves of its columns. The rules call it "eh_proj".
    std::vector<std::string> projection;
    uint32_t compress_ratio = 0;  // its value in that setting
};

// What config.json says, in GGUF's terms.
struct Description {
    std::string_view architecture;
    Metadata metadata;
    std::vector<StoredTensor> tensors;         // those computed from settings
    std::vector<std::string> unused_prefixes;  // of source tensors that do not affect the logits
    std::optional<HeadPlace> head;
    uint32_t layers = 0;
    uint32_t head_size = 0;
    bool tied_embeddings = false;
    bool may_lack_output = false;  // it is for embeddings or scores
    // Comes before the rules, and removes the source tensors that it has dealt with.
    std::function<Status(RawTensors&, Description&)> take_special;
    // A last step for each tensor but the experts', under its GGUF name, where the settings decide its form.
    std::function<Result<StoredTensor>(const StoredTensor&)> rearrange;
    // Gives the tensors that GGUF keeps in place of one, or none if it stays whole.
    std::function<Result<std::vector<StoredTensor>>(const StoredTensor&)> divide;

    template <class T>
    void set(std::string_view key, const T& value) {
        metadata.set(fmt::format("{}.{}", architecture, key), value);
    }
};

struct Family {
    std::string_view model_type;
    std::string_view architecture;
    std::string_view prefix;  // source names may start with it
    void (*describe)(const Config&, Description&);
    std::span<const TensorRule> rules;
    std::span<const TensorRule> extra_rules;
};

std::vector<Family> families();

inline bool is_for_experts(Transform transform) {
    return transform == Transform::experts || transform == Transform::interleaved_experts;
}

struct RopeOptions {
    double base = 10000;            // if the settings give none
    bool partial = false;           // partial_rotary_factor says how much of a head turns
    const char* section = nullptr;  // the one to read, if kinds of layer have ropes of their own
    bool latent = false;            // the head size is that of the turned part, and YaRN also raises whole scores
    double share = 1;               // of a head that turns, if the settings give none
};

// rope_scaling, or rope_parameters, which transformers 5 writes in place of it and of rope_theta.
Config rope_section(const Config& config);
void describe_rope(const Config& config, uint32_t context_length, Description& model, const RopeOptions& options = {});

}  // namespace skiff::hf
