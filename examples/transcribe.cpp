// Writes down English speech, with Whisper: transcribe openai/whisper-tiny speech.wav
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "audio.h"

using skiff::Tensor;
using namespace skiff::ops;

class Whisper {
public:
    explicit Whisper(const std::string& source)
        : weights_(source), config_(read_json("config.json")), rules_(read_json("generation_config.json")) {
        const nlohmann::json vocabulary = read_json("tokenizer.json").at("model").at("vocab");
        for (const auto& [piece, token] : vocabulary.items()) pieces_[token.get<int32_t>()] = piece;
    }

    // Of up to 30 seconds. It takes the likeliest token each time.
    std::string transcribe(std::vector<float> samples) {
        samples.resize(window_samples);
        listen(log_mel(Tensor({window_samples}, samples), size("num_mel_bins")));
        const std::vector<int32_t> prompt = {rules_.at("decoder_start_token_id"), rules_.at("lang_to_id").at("<|en|>"),
                                             rules_.at("task_to_id").at("transcribe"),
                                             rules_.at("no_timestamps_token_id")};
        const Tensor always = ban(rules_.at("suppress_tokens")), at_first = ban(rules_.at("begin_suppress_tokens"));
        std::string text;
        int32_t token = 0;
        for (size_t position = 0; position < size("max_target_positions"); position++) {
            const Tensor bans = position + 1 == prompt.size() ? always + at_first : always;
            token =
                next_token(position < prompt.size() ? prompt[position] : token, static_cast<int32_t>(position), bans);
            if (position + 1 < prompt.size()) continue;
            if (token == rules_.at("eos_token_id")) break;
            text += bytes_of(pieces_[token]);
        }
        return text;
    }

    static constexpr int64_t window_samples = 30 * sample_rate;

private:
    nlohmann::json read_json(const std::string& name) const {
        return nlohmann::json::parse(std::ifstream(weights_.path() + "/" + name));
    }
    uint32_t size(const char* name) const { return config_.at(name); }

    Tensor ban(const std::vector<int32_t>& tokens) const {
        std::vector<float> terms(size("vocab_size"));
        for (const int32_t token : tokens) terms.at(token) = -INFINITY;
        return {{size("vocab_size")}, terms};
    }

    // A piece spells each byte as a visible character. The bytes that are none themselves count on from U+0100.
    static std::string bytes_of(const std::string& piece) {
        std::string bytes;
        for (size_t i = 0; i < piece.size(); i++) {
            int code = static_cast<uint8_t>(piece[i]);
            if (code >= 0x80) code = (code & 0x1f) << 6 | (piece[++i] & 0x3f);
            bytes += static_cast<char>(code < 256 ? code : code <= 288 ? code - 256 : code <= 322 ? code - 162 : 173);
        }
        return bytes;
    }

    Tensor norm(const Tensor& x, const std::string& name) const {
        return layer_norm(x, weights_[name + ".weight"], weights_[name + ".bias"]);
    }
    Tensor project(const Tensor& x, const std::string& name) const {
        return linear(x, weights_[name + ".weight"],
                      weights_.contains(name + ".bias") ? weights_[name + ".bias"] : Tensor());
    }
    Tensor heads(const Tensor& x, const std::string& name) const {
        return reshape(project(x, name), {x.shape()[0], size("encoder_attention_heads"), -1});
    }
    Tensor attend(const Tensor& x, const std::string& name, const Tensor& keys, const Tensor& values,
                  const Tensor& mask = {}) const {
        return project(reshape(attention(heads(x, name + ".q_proj"), keys, values, mask), x.shape()),
                       name + ".out_proj");
    }
    Tensor feed_forward(const Tensor& x, const std::string& layer) const {
        return project(gelu(project(norm(x, layer + "final_layer_norm"), layer + "fc1")), layer + "fc2");
    }
    static std::string layer_name(const std::string& half, size_t index) {
        return "model." + half + ".layers." + std::to_string(index) + ".";
    }

    // Runs the encoder, and leaves each decoder layer the keys and values of the sound, and room for its own.
    void listen(Tensor x) {
        for (const int64_t stride : {1, 2}) {
            const std::string name = "model.encoder.conv" + std::to_string(stride);
            x = gelu(conv(x, weights_[name + ".weight"], weights_[name + ".bias"], {stride}, {1}));
        }
        x = reshape(permute(x, {0, 2, 1}), {-1, size("d_model")}) + weights_["model.encoder.embed_positions.weight"];
        for (size_t index = 0; index < size("encoder_layers"); index++) {
            const std::string layer = layer_name("encoder", index), name = layer + "self_attn";
            const Tensor y = norm(x, name + "_layer_norm");
            x = x + attend(y, name, heads(y, name + ".k_proj"), heads(y, name + ".v_proj"));
            x = x + feed_forward(x, layer);
        }
        x = norm(x, "model.encoder.layer_norm");
        sound_.clear();
        for (size_t index = 0; index < size("decoder_layers"); index++)
            for (const char* part : {"encoder_attn.k_proj", "encoder_attn.v_proj"})
                sound_.push_back(heads(x, layer_name("decoder", index) + part));
        sound_ = device_.evaluate_all(sound_);
        const Tensor empty = full({size("max_target_positions"), sound_[0].shape()[1], sound_[0].shape()[2]});
        cache_.assign(sound_.size(), device_.evaluate(empty));
    }

    // The position is a tensor and the cache keeps its size, so that one plan serves every token.
    int32_t next_token(int32_t token, int32_t position, const Tensor& bans) {
        const Tensor place({1}, std::vector{position}), table = weights_["model.decoder.embed_tokens.weight"];
        const Tensor mask = where(less_equal(arange(size("max_target_positions")), place), 0, -INFINITY);
        Tensor x = take(table, Tensor({1}, std::vector{token})) +
                   take(weights_["model.decoder.embed_positions.weight"], place);
        for (size_t index = 0; index < size("decoder_layers"); index++) {
            const std::string layer = layer_name("decoder", index), own = layer + "self_attn",
                              cross = layer + "encoder_attn";
            const Tensor y = norm(x, own + "_layer_norm");
            Tensor &keys = cache_[2 * index], &values = cache_[2 * index + 1];
            keys = set_rows(keys, place, heads(y, own + ".k_proj"));
            values = set_rows(values, place, heads(y, own + ".v_proj"));
            x = x + attend(y, own, keys, values, mask);
            x = x + attend(norm(x, cross + "_layer_norm"), cross, sound_[2 * index], sound_[2 * index + 1]);
            x = x + feed_forward(x, layer);
        }
        cache_.push_back(argmax(linear(norm(x, "model.decoder.layer_norm"), table) + bans));
        cache_ = device_.evaluate_all(cache_);
        const int32_t next = cache_.back().integers()[0];
        cache_.pop_back();
        return next;
    }

    skiff::Device device_;
    skiff::TensorFile weights_;
    nlohmann::json config_, rules_;
    std::map<int32_t, std::string> pieces_;
    std::vector<Tensor> sound_, cache_;  // each layer's keys, and then its values
};

int main(int argc, char** argv) try {
    if (argc != 3) {
        std::cerr << "usage: " << argv[0] << " MODEL SPEECH.wav\n";
        return 2;
    }
    const std::vector<float> samples = read_wav(argv[2]);
    Whisper whisper(argv[1]);
    for (size_t first = 0; first < samples.size(); first += Whisper::window_samples) {
        const size_t end = std::min<size_t>(samples.size(), first + Whisper::window_samples);
        std::cout << whisper.transcribe({samples.begin() + first, samples.begin() + end}) << std::endl;
    }
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
