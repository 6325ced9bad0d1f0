#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "formats/file_order.h"
#include "gguf/layout.h"
#include "gguf/model_file.h"
#include "support/text_files.h"

namespace skiff::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;

// Its values count up from 0.
struct Weight {
    std::string name;
    std::vector<int64_t> shape;
    std::string type = "F32";
};

std::string with_header(const std::string& header, const std::string& data) {
    std::string out;
    gguf::append_string(out, header);
    return out + data;
}

std::string safetensors(const std::vector<Weight>& weights) {
    std::string header = R"({"__metadata__":{"format":"pt"})", data;
    for (const Weight& weight : weights) {
        const Format format = find_format(weight.type) ? find_format(weight.type)->format : Format::f16;
        const TensorInfo info = {weight.name, format, weight.shape};
        std::vector<float> values(info.elements());
        std::iota(values.begin(), values.end(), 0.0f);
        const size_t start = data.size();
        data.resize(start + info.byte_size());
        const std::span stored = std::as_writable_bytes(std::span(data).subspan(start));
        encode(format, values, stored.data());
        swap_file_order(format, stored);
        std::string shape;
        for (const int64_t length : weight.shape) shape += (shape.empty() ? "" : ",") + std::to_string(length);
        header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", weight.name, weight.type,
                              shape, start, data.size());
    }
    return with_header(header + "}", data);
}

// A key in `extra` overrides an earlier one.
std::string config(const std::string& type, const std::string& extra = "") {
    const char* sizes = type == "gpt2" ? R"("n_embd":4,"n_layer":12,"n_head":2,"n_inner":null)"
                                       : R"("hidden_size":16,"num_attention_heads":2,"num_hidden_layers":12,)"
                                         R"("intermediate_size":5,"tie_word_embeddings":true)";
    return fmt::format(R"({{"model_type":"{}","vocab_size":3,{}{}{}}})", type, sizes, extra.empty() ? "" : ",", extra);
}

std::vector<std::string> names(const ModelFile& file) {
    std::vector<std::string> found;
    for (const StoredTensor& tensor : file.tensors()) found.push_back(tensor.name);
    return found;
}

const StoredTensor& tensor(const ModelFile& file, const std::string& name) {
    if (!file.find(name)) throw std::runtime_error("no tensor " + name);
    return *file.find(name);
}

std::vector<float> values(const ModelFile& file, const std::string& name) {
    return must(tensor(file, name).load_floats());
}

// A value as text, under the architecture's prefix.
std::string setting(const ModelFile& file, const std::string& key) {
    const MetadataValue* value =
        file.metadata().find(must(file.metadata().get_string("general.architecture")) + "." + key);
    return value ? value->to_string() : "absent";
}

class Folder : public testing::Test {
protected:
    Result<ModelFile> open_raw(const std::string& settings, const std::string& weights) const {
        put_file(folder / "config.json", settings);
        put_file(folder / "model.safetensors", weights);
        return ModelFile::open(folder.path());
    }
    Result<ModelFile> open(const std::string& settings, const std::vector<Weight>& weights = {}) const {
        return open_raw(settings, safetensors(weights));
    }

    const TemporaryFolder folder;
};

TEST_F(Folder, SettingsBecomeGgufKeys) {
    ModelFile file = must(open(config("llama", R"("head_dim":null,"rope_scaling":null)")));
    EXPECT_EQ(file.folder(), folder.path());
    std::string listing;
    for (const auto& [key, value] : file.metadata().entries()) {
        if (key.starts_with("llama.")) listing += key.substr(6) + "=" + value.to_string() + " ";
    }
    EXPECT_EQ(listing,
              "vocab_size=3 context_length=2048 embedding_length=16 block_count=12 feed_forward_length=5 "
              "attention.head_count=2 attention.head_count_kv=2 attention.key_length=8 attention.value_length=8 "
              "attention.layer_norm_rms_epsilon=1e-06 rope.dimension_count=8 rope.freq_base=10000 ");

    file = must(open(config("mistral", R"("sliding_window":null,"head_dim":6,"num_key_value_heads":1)")));
    EXPECT_EQ(must(file.metadata().get_int("llama.attention.key_length")), 6);
    EXPECT_EQ(setting(file, "attention.head_count_kv"), "1");
    EXPECT_EQ(setting(must(open(config("qwen3"))), "attention.key_length"), "128");
    EXPECT_EQ(setting(must(open(config("gpt2"))), "feed_forward_length"), "16");
}

TEST_F(Folder, LlamaInterleavesQueryAndKeyRows) {
    for (const char* type : {"F32", "F16", "BF16"}) {
        const ModelFile file =
            must(open(config("llama", R"("head_dim":4)"), {{"model.layers.10.self_attn.q_proj.weight", {8, 2}, type},
                                                           {"model.layers.2.self_attn.k_proj.bias", {4}, type},
                                                           {"model.layers.2.self_attn.v_proj.weight", {4, 1}, type},
                                                           {"model.layers.2.self_attn.rotary_emb.inv_freq", {2}}}));
        EXPECT_THAT(names(file), ElementsAre("blk.2.attn_k.bias", "blk.2.attn_v.weight", "blk.10.attn_q.weight"));
        EXPECT_THAT(values(file, "blk.10.attn_q.weight"),
                    ElementsAre(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15));
        EXPECT_THAT(values(file, "blk.2.attn_k.bias"), ElementsAre(0, 2, 1, 3));
        EXPECT_THAT(values(file, "blk.2.attn_v.weight"), ElementsAre(0, 1, 2, 3));
        EXPECT_EQ(tensor(file, "blk.10.attn_q.weight").format, find_format(type)->format);
        EXPECT_EQ(tensor(file, "blk.2.attn_k.bias").format, Format::f32);
        const bool is_swapped = is_big_endian && std::string_view(type) == "F32";
        EXPECT_EQ(must(tensor(file, "blk.2.attn_v.weight").load()).file == nullptr, is_swapped) << type;
    }
}

TEST_F(Folder, BertKeepsItsClassifierAndDropsPreTrainingHeads) {
    const ModelFile file =
        must(open(config("bert", R"("architectures":["BertForSequenceClassification"],"id2label":{"1":"b","0":"a"})"),
                  {{"bert.embeddings.LayerNorm.gamma", {4}},
                   {"bert.pooler.dense.bias", {4}},
                   {"classifier.bias", {2}},
                   {"cls.predictions.bias", {3}}}));
    EXPECT_THAT(names(file), ElementsAre("token_embd_norm.weight", "cls.bias", "cls.output.bias"));
    EXPECT_EQ(setting(file, "pooling_type"), "4");
    EXPECT_THAT(must(file.metadata().get_strings("bert.classifier.output_labels")), ElementsAre("a", "b"));
    EXPECT_TRUE(fails_with(open(config("bert", R"("position_embedding_type":"relative_key")")), "relative_key"));
    EXPECT_TRUE(fails_with(open(config("bert", R"("architectures":["BertForTokenClassification"])")), "ForToken"));
}

TEST_F(Folder, SentenceTransformersModulesSetThePooling) {
    std::filesystem::create_directory(folder / "1_Pooling");
    const auto with = [&](const std::string& pooling, const std::string& more_modules = "") {
        put_file(folder / "1_Pooling/config.json", pooling);
        put_file(folder / "modules.json", R"([{"path":"1_Pooling","type":"models.Pooling"})" + more_modules + "]");
        return open(config("bert"));
    };
    const std::string mean = R"({"pooling_mode":"mean"})";
    EXPECT_EQ(setting(must(with(R"({"pooling_mode_cls_token":true})")), "pooling_type"), "2");
    EXPECT_EQ(setting(must(with(mean)), "pooling_type"), "1");
    EXPECT_EQ(setting(must(with(mean)), "pooling_normalize"), "false");
    EXPECT_EQ(setting(must(with(mean, R"(,{"path":"","type":"models.Normalize"})")), "pooling_normalize"), "true");

    EXPECT_TRUE(fails_with(with(R"({"pooling_mode_max_tokens":true})"), "max is not supported"));
    EXPECT_TRUE(fails_with(with(R"({"pooling_mode_cls_token":true,"pooling_mode_mean_tokens":true})"), "there are 2"));
    EXPECT_TRUE(fails_with(with(mean, R"(,{"path":"2_Dense","type":"models.Dense"})"), "models.Dense"));
    EXPECT_TRUE(fails_with(with(mean, R"(,{"path":"..","type":"models.Pooling"})"), "path"));
    EXPECT_TRUE(fails_with(with(mean, ",3"), "type is missing"));
}

TEST_F(Folder, QwenKeepsItsRowOrder) {
    const Weight query = {"model.layers.0.self_attn.q_proj.weight", {4, 1}};
    const Weight norm = {"model.layers.0.self_attn.k_norm.weight", {4}};
    const std::string head = R"("head_dim":4)";
    EXPECT_THAT(values(must(open(config("qwen2", head), {query})), "blk.0.attn_q.weight"), ElementsAre(0, 1, 2, 3));
    EXPECT_THAT(values(must(open(config("qwen3", head), {query})), "blk.0.attn_q.weight"), ElementsAre(0, 1, 2, 3));
    EXPECT_THAT(names(must(open(config("qwen3", head), {norm}))), ElementsAre("blk.0.attn_k_norm.weight"));
    EXPECT_TRUE(fails_with(open(config("qwen2", head), {norm}), "k_norm.weight is no part of a qwen2"));
}

// Skiff itself could do without these forms and keys, but llama.cpp refuses a converted file that lacks them.
TEST_F(Folder, HasWhatOtherReadersRequire) {
    const std::string latent = R"("kv_lora_rank":2,"qk_rope_head_dim":2,"qk_nope_head_dim":2,"v_head_dim":1,)"
                               R"("n_routed_experts":2,"num_experts_per_tok":1,"moe_intermediate_size":4,)"
                               R"("routed_scaling_factor":1,"first_k_dense_replace":3)";
    const std::string joined = "model.layers.0.self_attn.kv_b_proj.weight";
    ModelFile file = must(open(config("deepseek_v2", latent), {{joined, {6, 2}}}));
    EXPECT_THAT(values(file, "blk.0.attn_k_b.weight"), ElementsAre(0, 2, 1, 3, 6, 8, 7, 9));
    EXPECT_THAT(values(file, "blk.0.attn_v_b.weight"), ElementsAre(4, 5, 10, 11));
    EXPECT_EQ(setting(file, "attention.value_length"), "2");
    EXPECT_EQ(setting(file, "attention.value_length_mla"), "1");
    EXPECT_EQ(setting(file, "leading_dense_block_count"), "3");
    EXPECT_TRUE(fails_with(open(config("deepseek_v2", latent), {{joined, {4, 2}}}), "no matrix of 2 heads"));

    file = must(open(config("qwen3_5_text")));
    EXPECT_THAT(must(file.metadata().get_ints("qwen35.rope.dimension_sections")), ElementsAre(11, 11, 10, 0));
    EXPECT_EQ(setting(file, "full_attention_interval"), "4");
    file = must(open(config("mamba2"), {{"backbone.layers.0.mixer.D", {3}}}));
    EXPECT_THAT(tensor(file, "blk.0.ssm_d").shape, ElementsAre(3, 1));
}

TEST_F(Folder, APredictionHeadBecomesOneMoreBlock) {
    const std::string settings =
        config("qwen4_exp_text", R"("num_hidden_layers":1,"layer_types":["linear_attention"],"num_experts":2,)"
                                 R"("num_experts_per_tok":1,"indexer_kv_heads":1,"indexer_n_heads":1,)"
                                 R"("indexer_head_dim":8,"indexer_budget":4,"indexer_compress_ratio":2)");
    std::vector<Weight> head = {{"mtp.fc_embedding.weight", {2, 2}},
                                {"mtp.fc_hidden.weight", {2, 2}},
                                {"mtp.pre_fc_norm_hidden.weight", {2}},
                                {"mtp.layers.0.self_attn.o_proj.weight", {2, 2}},
                                {"mtp.layers.1.self_attn.o_proj.weight", {2, 2}}};
    const ModelFile file = must(open(settings, head));
    EXPECT_THAT(names(file),
                ElementsAre("blk.1.nextn.eh_proj.weight", "blk.1.nextn.hnorm.weight", "blk.1.attn_output.weight"));
    EXPECT_THAT(values(file, "blk.1.nextn.eh_proj.weight"), ElementsAre(0, 1, 0, 1, 2, 3, 2, 3));
    EXPECT_THAT(values(file, "blk.1.nextn.hnorm.weight"), ElementsAre(1, 2));
    EXPECT_EQ(setting(file, "block_count"), "2");
    EXPECT_EQ(setting(file, "nextn_predict_layers"), "1");
    EXPECT_THAT(must(file.metadata().get_ints("qwen4exp.attention.recurrent_layers")), ElementsAre(1, 0));

    head.push_back({"mtp.unknown.weight", {2}});
    const ModelFile headless = must(open(settings, head));
    EXPECT_THAT(names(headless), ElementsAre());
    EXPECT_EQ(setting(headless, "block_count"), "1");
}

TEST_F(Folder, Gpt2IsTransposedWithOrWithoutItsPrefix) {
    for (const auto& [prefix, type] : {std::pair<std::string, std::string>("", "F32"), {"transformer.", "F16"}}) {
        const ModelFile file = must(open(config("gpt2"), {{prefix + "h.0.mlp.c_fc.weight", {37, 3}, type},
                                                          {prefix + "h.0.attn.bias", {1, 1, 2, 2}, "BOOL"},
                                                          {prefix + "h.0.attn.masked_bias", {}},
                                                          {prefix + "h.0.attn.c_attn.bias", {3}, type},
                                                          {prefix + "wpe.weight", {2, 2}, type}}));
        EXPECT_THAT(names(file), ElementsAre("position_embd.weight", "blk.0.attn_qkv.bias", "blk.0.ffn_up.weight"));
        EXPECT_EQ(tensor(file, "position_embd.weight").format, Format::f32);
        EXPECT_THAT(tensor(file, "blk.0.ffn_up.weight").shape, ElementsAre(3, 37));
        const std::vector<float> up = values(file, "blk.0.ffn_up.weight");
        for (int i = 0; i < 111; i++) ASSERT_EQ(up[i % 3 * 37 + i / 3], i);
    }
}

TEST_F(Folder, TiedEmbeddingsAreToldFromALostHead) {
    const Weight embedding = {"model.embed_tokens.weight", {3, 16}}, head = {"lm_head.weight", {3, 16}};
    const std::string untied = config("llama", R"("tie_word_embeddings":false)");
    EXPECT_THAT(names(must(open(config("llama"), {embedding}))), ElementsAre("token_embd.weight"));
    EXPECT_THAT(names(must(open(config("llama"), {head}))), ElementsAre("token_embd.weight"));
    EXPECT_THAT(names(must(open(untied, {embedding, head}))), ElementsAre("output.weight", "token_embd.weight"));
    EXPECT_TRUE(fails_with(open(untied, {embedding}), "lm_head.weight is missing"));
}

TEST_F(Folder, RopeScalingInBothSpellings) {
    for (const char* spelling :
         {R"("rope_theta":500,"rope_scaling":{"type":)", R"("rope_parameters":{"rope_theta":500,"rope_type":)"}) {
        const auto with = [&](const std::string& rest) { return must(open(config("llama", spelling + rest + "}"))); };
        ModelFile file = with(R"("default")");
        EXPECT_EQ(setting(file, "rope.freq_base"), "500");
        EXPECT_EQ(setting(file, "rope.scaling.type"), "absent");

        file = with(R"("linear","factor":2.5)");
        EXPECT_EQ(setting(file, "rope.scaling.type"), "\"linear\"");
        EXPECT_EQ(setting(file, "rope.scaling.factor"), "2.5");

        file = with(R"("yarn","original_max_position_embeddings":512,"beta_fast":16)");
        EXPECT_EQ(setting(file, "rope.scaling.type"), "\"yarn\"");
        EXPECT_EQ(setting(file, "rope.scaling.factor"), "4");
        EXPECT_EQ(setting(file, "rope.scaling.original_context_length"), "512");
        EXPECT_EQ(setting(file, "rope.scaling.yarn_beta_fast"), "16");
        EXPECT_EQ(setting(file, "rope.scaling.attn_factor"), "absent");
        file = with(R"("yarn","factor":4,"attention_factor":1)");
        EXPECT_NEAR(std::stod(setting(file, "rope.scaling.attn_factor")), 1 / 1.1386294, 1e-6);

        // The four pairs turn 10.19, 2.154, 0.456 and 0.096 times in 64 positions.
        file = with(
            R"("llama3","factor":8,"low_freq_factor":1,"high_freq_factor":4,"original_max_position_embeddings":64)");
        EXPECT_THAT(values(file, "rope_freqs.weight"),
                    ElementsAre(1, FloatNear(1 / (0.125 + 0.875 * 1.154 / 3), 1e-3), 8, 8));
        EXPECT_EQ(setting(file, "rope.scaling.type"), "absent");

        file = with(
            R"("longrope","long_factor":[1,2,3,4],"short_factor":[1,1,1,2],"original_max_position_embeddings":256)");
        EXPECT_EQ(setting(file, "rope.scaling.type"), "\"longrope\"");
        EXPECT_THAT(values(file, "rope_factors_long.weight"), ElementsAre(1, 2, 3, 4));
        EXPECT_THAT(values(file, "rope_factors_short.weight"), ElementsAre(1, 1, 1, 2));
        EXPECT_NEAR(std::stod(setting(file, "rope.scaling.attn_factor")), std::sqrt(1 + 3.0 / 8), 1e-6);
    }
}

TEST_F(Folder, AnIdleSlidingWindowIsAccepted) {
    must(open(config("mistral", R"("sliding_window":4096,"max_position_embeddings":4096)")));
    must(open(config("qwen2", R"("sliding_window":16,"use_sliding_window":false,"max_window_layers":0)")));
    must(open(config("qwen2", R"("sliding_window":16,"use_sliding_window":true,"max_window_layers":12)")));
    EXPECT_TRUE(
        fails_with(open(config("qwen2", R"("use_sliding_window":true,"max_window_layers":0)")), "sliding_window"));
}

TEST_F(Folder, NamesASettingItCannotHonour) {
    const std::pair<std::string, std::string> cases[] = {
        {config("t5"), "unknown model_type \"t5\""},
        {config("llama", R"("hidden_act":"gelu")"), "hidden_act = \"gelu\" is not supported"},
        {config("gpt2", R"("activation_function":"gelu")"), "activation_function"},
        {config("gpt2", R"("scale_attn_weights":false)"), "scale_attn_weights"},
        {config("gpt2", R"("scale_attn_by_inverse_layer_idx":true)"), "scale_attn_by_inverse_layer_idx"},
        {config("mistral", R"("layer_types":[])"), "layer_types"},
        {config("gemma3_text", R"("layer_types":["sliding_attention"])"), "1 values for 12 layers"},
        {config("phi3", R"("partial_rotary_factor":0.4)"), "of which 3 turn"},
        {config("qwen3", R"("use_sliding_window":true,"layer_types":["sliding_attention"])"), "sliding_window"},
        {config("llama", R"("quantization_config":{"bits":4})"), "quantization_config"},
        {config("llama", R"("rope_scaling":{"type":"dynamic"})"), "rope_scaling.type = \"dynamic\""},
        {config("llama", R"("rope_scaling":{"type":"linear"})"), "rope_scaling.factor is missing"},
        {config("llama", R"("rope_scaling":{"type":"longrope","long_factor":[1]})"), "long_factor has 1 values"},
        {config("llama", R"("rope_parameters":{"full_attention":{}})"), "rope_parameters.full_attention"},
        {config("llama", R"("partial_rotary_factor":0.5)"), "partial_rotary_factor"},
        {config("llama", R"("head_dim":2000000000)"), "head size"},
        {config("llama", R"("num_attention_heads":0)"), "num_attention_heads is 0"},
        {config("llama", R"("hidden_size":1e30)"), "hidden_size is 1e+30"},
        {config("llama", R"("hidden_size":null)"), "hidden_size is missing"},
        {config("llama", R"("rms_norm_eps":"small")"), "rms_norm_eps is \"small\""},
        {config("llama", "\"vocab_size\":" + std::string(20000, '[') + std::string(20000, ']')), "vocab_size is [...]"},
        {"{}", "model_type is missing"},
        {"[]", "should be a JSON object"},
        {"{\"model_type\":", "config.json: invalid JSON"},
        {"<html>", "config.json: this is a web page"},
    };
    for (const auto& [settings, message] : cases) EXPECT_TRUE(fails_with(open(settings), message)) << message;
}

TEST_F(Folder, NamesWhatIsWrongWithTheWeights) {
    const auto norm = [](const std::string& shape, const std::string& offsets, const std::string& more = "") {
        return with_header(R"({"model.norm.weight":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets +
                               "}" + more + "}",
                           std::string(8, 0));
    };
    const std::pair<std::string, std::string> cases[] = {
        {"", "is empty"},
        {"version https://git-lfs.github.com/spec/v1\n", "model.safetensors: this is a Git LFS pointer"},
        {"GGUF and so on", "not a safetensors file"},
        {norm("[3]", "[0,8]"), "its shape needs 12"},
        {norm("[4294967296,4294967296]", "[0,8]"), "impossibly large"},
        {norm("[-2]", "[0,8]"), "malformed"},
        {norm("[2]", "[8,0]"), "malformed"},
        {norm("[1]", "[4,8]"), "leaves a gap"},
        {norm("[1]", "[0,4]"), "4 bytes belong to no tensor"},
        {norm("[2]", "[0,8]", R"(,"x":{"dtype":"F32","shape":[1],"data_offsets":[4,8]})"), "x overlaps"},
        {safetensors({{"model.norm.weight", {2}, "F8_E4M3"}}), "type F8_E4M3"},
        {safetensors({{"model.norm.weight", {0}}}), "not empty"},
        {safetensors({{"model.norm.weight", {2}}, {"norm.weight", {2}}}), "appears twice"},
        {safetensors({{"value_head.weight", {2}}}), "value_head.weight is no part"},
        {safetensors({{"model.layers.12.mlp.up_proj.weight", {2, 2}}}), "beyond the 12 layers"},
        {safetensors({{"model.layers.0.self_attn.q_proj.weight", {6, 2}}}), "whole number of heads of 8"},
    };
    for (const auto& [weights, message] : cases)
        EXPECT_TRUE(fails_with(open_raw(config("llama"), weights), message)) << message;
}

TEST_F(Folder, CutOrCorruptedWeightsAreRefusedOrWhollyReadable) {
    const std::string bytes = safetensors({{"h.0.mlp.c_fc.weight", {4, 3}, "F16"}, {"ln_f.bias", {4}, "BF16"}});
    for (size_t size = 1; size < bytes.size(); size++)
        ASSERT_TRUE(fails_with(open_raw(config("gpt2"), bytes.substr(0, size)), "cut short")) << size;
    std::mt19937 random(3);
    int opened = 0;
    for (int round = 0; round < 1000; round++) {
        std::string damaged = bytes;
        damaged[random() % bytes.size()] = static_cast<char>(round % 2 ? random() : '0' + random() % 10);
        const auto file = open_raw(config("gpt2"), damaged);
        if (!file) continue;
        opened++;
        for (const StoredTensor& each : file->tensors()) ASSERT_EQ(must(each.load()).bytes.size(), each.byte_size());
    }
    EXPECT_GT(opened, 50);
}

TEST_F(Folder, ShardsFollowTheIndex) {
    put_file(folder / "config.json", config("llama"));
    put_file(folder / "a.safetensors", safetensors({{"model.norm.weight", {2}}}));
    put_file(folder / "b.safetensors", safetensors({{"model.embed_tokens.weight", {1, 3}}}));
    const auto with_embedding_in = [&](const std::string& shard) {
        put_file(
            folder / "model.safetensors.index.json",
            R"({"weight_map":{"model.norm.weight":"a.safetensors","model.embed_tokens.weight":")" + shard + "\"}}");
        return ModelFile::open(folder.path());
    };
    const ModelFile file = must(with_embedding_in("b.safetensors"));
    EXPECT_THAT(values(file, "token_embd.weight"), ElementsAre(0, 1, 2));
    EXPECT_THAT(values(file, "output_norm.weight"), ElementsAre(0, 1));
    EXPECT_TRUE(fails_with(with_embedding_in("a.safetensors"), "embed_tokens.weight is not in a.safetensors"));
    EXPECT_TRUE(fails_with(with_embedding_in("c.safetensors"), "c.safetensors: No such file"));
    EXPECT_TRUE(fails_with(with_embedding_in("inner/../b.safetensors"), "should be a file in the folder"));
    put_file(folder / "c.safetensors",
             safetensors({{"model.embed_tokens.weight", {1, 3}}, {"model.norm.weight", {2}}}));
    EXPECT_TRUE(fails_with(with_embedding_in("c.safetensors"), "in two shards"));
}

TEST_F(Folder, SaysWhatAnIncompleteFolderLacks) {
    EXPECT_TRUE(fails_with(ModelFile::open(folder.path()), "without config.json"));
    put_file(folder / "m.gguf", "");
    EXPECT_TRUE(fails_with(ModelFile::open(folder.path()), "such as " + folder / "m.gguf"));
    put_file(folder / "config.json", config("llama"));
    EXPECT_TRUE(fails_with(ModelFile::open(folder.path()), "neither model.safetensors"));
    put_file(folder / "pytorch_model.bin", "");
    EXPECT_TRUE(fails_with(ModelFile::open(folder.path()), "PyTorch pickles"));
}

}  // namespace
}  // namespace skiff::test
