#include "gguf/hf/ngrams.h"

#include "gguf/hf/convert.h"

namespace skiff::hf {
namespace {

Result<StoredTensor> take_table(RawTensors& tensors, const std::string& stem) {
    const std::string target = "per_layer_token_embd.weight";
    std::vector<SharedBytes> shards;
    TensorInfo table;
    auto node = tensors.extract(stem + ".weight");
    if (node) return convert_tensor(node.key(), node.mapped(), target, Transform::none, 0);
    while ((node = tensors.extract(fmt::format("{}.shard_{}.weight", stem, shards.size())))) {
        SKIFF_ASSIGN(const StoredTensor shard, convert_tensor(node.key(), node.mapped(), target, Transform::none, 0));
        if (shards.empty()) table = {target, shard.format, {0, shard.shape.back()}};
        if (shard.shape.size() != 2 || shard.format != table.format || shard.shape[1] != table.shape[1])
            return fail("tensor {} is no matrix of the first shard's type and width", node.key());
        table.shape[0] += shard.shape[0];
        shards.push_back(node.mapped().bytes);
    }
    if (shards.empty()) return fail("tensor {}.weight is missing", stem);
    return concatenated(table, shards);
}

Status take_ngrams(uint32_t layer, RawTensors& tensors, Description& model) {
    std::string stem = fmt::format("layers.{}.ple.ple_embedding.", layer);
    if (!tensors.contains(stem + "layer_multipliers")) stem.insert(0, "model.");
    for (const auto& [name, key] : {std::pair("layer_multipliers", "ple.layer_multipliers"),
                                    {"ngram_heads_offsets", "ple.head_offsets"},
                                    {"ngram_heads_vocab_sizes", "ple.head_vocab_sizes"}}) {
        const auto node = tensors.extract(stem + name);
        if (!node) return fail("tensor {}{} is missing", stem, name);
        SKIFF_ASSIGN(const std::vector<int64_t> values, read_integers(node.key(), node.mapped()));
        model.set(key, std::vector<uint64_t>(values.begin(), values.end()));
    }
    SKIFF_ASSIGN(StoredTensor table, take_table(tensors, stem + "ngram_embedding"));
    model.set<uint32_t>("embedding_length_per_layer_input", table.shape.back());
    model.tensors.push_back(std::move(table));
    return {};
}

}  // namespace

void describe_ngrams(const Config& config, Description& model) {
    const std::vector<uint32_t> numbers =
        config.has("ple_layer_ids") ? config.indices("ple_layer_ids") : std::vector<uint32_t>();
    if (numbers.empty()) return;
    if (numbers.size() > 1 || numbers[0] == 0) return config.refuse("ple_layer_ids");
    const uint32_t layer = numbers[0] - 1;
    model.set("ple.layers", std::vector{layer});
    model.set("ple.ngram_size", config.count("ngram_size", 3));
    model.set("ple.heads_per_ngram", config.count("heads_per_ngram", 8));
    model.set("ple.conv_kernel", config.count("ple_conv_kernel_size", 4));
    constexpr const char* end_key = "eos_token_id";
    const std::vector<uint32_t> ends =
        config.has_list(end_key) ? config.indices(end_key) : std::vector{config.index(end_key, 0)};
    if (!config.has(end_key) || ends.empty()) return config.refuse(end_key);
    model.set("ple.eos_token_id", ends[0]);
    model.take_special = [layer](RawTensors& tensors, Description& target) {
        return take_ngrams(layer, tensors, target);
    };
}

}  // namespace skiff::hf
