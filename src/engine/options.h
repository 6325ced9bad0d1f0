#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "formats/format.h"
#include "layers/task.h"

namespace skiff {

class ModelFile;

// Drafts and the token before them are few enough for a step of generation.
constexpr int64_t max_draft_tokens = 30;

// A LoRA adapter in GGUF.
struct Adapter {
    std::string path;  // for messages
    std::shared_ptr<const ModelFile> file;
    float scale = 1;
};

struct TensorOverride {
    std::string pattern;  // for messages
    std::function<bool(std::string_view tensor)> matches;
    std::string device;
};

constexpr int64_t all_layers = -1;
constexpr int64_t fitted_layers = -2;   // as many as the devices' memory holds
constexpr int64_t fitted_experts = -1;  // likewise

enum class SplitMode {
    layer,   // each listed device gets some layers
    none,    // only the first is used
    tensor,  // each gets a part of every layer
};

// How a model is divided among the listed devices and the CPU. Its output counts as a layer, after the blocks.
struct PlacementOptions {
    int64_t gpu_layers = all_layers;          // -ngl: how many of the last layers the listed devices get
    SplitMode split_mode = SplitMode::layer;  // -sm
    std::vector<float> shares;                // -ts; by default as their free memory
    std::vector<TensorOverride> overrides;    // -ot; the first that matches counts
    int64_t cpu_expert_layers = 0;            // -ncmoe
    std::vector<int64_t> margins;             // --fit-target, in bytes; a single one holds for all
    // Where a block's experts lie on the CPU, and the rest of it on a GPU:
    int64_t hot_experts = fitted_experts;  // --hot-experts: how many of them the GPU has too
    bool streams_experts = true;           // --no-op-offload: whether long steps may send it the others
};

// How a model is run. The flags are llama.cpp's.
struct ContextOptions {
    std::string device;  // -dev: names, parted by commas; empty picks the fastest
    int threads = 0;     // -t; 0 picks by the cores
    PlacementOptions placement;

    // -c: the longest sequence. 0 is the model's own length, or as much of it as memory can hold.
    int64_t context_tokens = 0;
    // -np: how many sequences one step serves.
    int64_t sequences = 1;
    // The cache that all sequences share. 0 is a full context for each, as far as memory goes. It is taken on demand.
    int64_t cache_tokens = 0;
    // Bounds what a `cache_tokens` of 0 chooses, but not below one context. 0 is no bound.
    int64_t most_cache_tokens = 0;
    // --ctx-checkpoints: the states kept for reuse, in models with windows or recurrent layers. -1 is eight for each
    // sequence, as far as memory goes.
    int64_t snapshots = -1;
    // The most that Chunk::drafts may be. Recurrent layers keep a state for each.
    int64_t draft_tokens = 0;

    // One step takes at most the smaller of these.
    int64_t batch_tokens = 2048;     // -b
    int64_t micro_batch_tokens = 0;  // -ub; 0 is the device's choice

    Format key_format = Format::f16;    // -ctk
    Format value_format = Format::f16;  // -ctv

    Task task;
    // A drafter to attach: the prediction head if the task asks for one, and otherwise a DFlash model.
    std::shared_ptr<const ModelFile> attached_file;

    // --lora, --lora-scaled: their changes to the model add up.
    std::vector<Adapter> adapters;

    // As in DeviceOptions.
    bool reference_attention = false;  // -fa off
    bool reference_kernels = false;
    bool deterministic = false;  // --deterministic
};

}  // namespace skiff
