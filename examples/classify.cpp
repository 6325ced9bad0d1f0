// Names what a picture shows, with ResNet-50: classify microsoft/resnet-50 cat.jpg [LOGITS.gguf]
#define STB_IMAGE_IMPLEMENTATION
#include <stb/stb_image.h>

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <skiff/ops.hpp>

using skiff::Tensor;
using namespace skiff::ops;

// [1, 3, 224, 224]: the middle of the picture, in the range that the model was trained on.
Tensor read_picture(const char* path) {
    constexpr int64_t shorter_side = 256, side = 224;
    int width = 0, height = 0, channels = 0;
    const std::unique_ptr<stbi_uc, void (*)(void*)> bytes(stbi_load(path, &width, &height, &channels, 3),
                                                          stbi_image_free);
    if (!bytes) throw std::runtime_error(std::string("cannot read ") + path + ": " + stbi_failure_reason());
    const Tensor pixels({1, height, width, 3},
                        std::vector<float>(bytes.get(), bytes.get() + int64_t{3} * width * height));

    const int64_t rows = shorter_side * height / std::min(width, height),
                  columns = shorter_side * width / std::min(width, height);
    Tensor x = resize(permute(pixels, {0, 3, 1, 2}), {rows, columns}, "cubic", false, true);
    x = slice(x, 2, (rows - side) / 2, (rows - side) / 2 + side);
    x = slice(x, 3, (columns - side) / 2, (columns - side) / 2 + side);
    const Tensor mean({3, 1, 1}, std::vector{0.485f, 0.456f, 0.406f}),
        deviation({3, 1, 1}, std::vector{0.229f, 0.224f, 0.225f});
    return (clamp(x / 255, 0, 1) - mean) / deviation;
}

class ResNet {
public:
    explicit ResNet(const skiff::TensorFile& weights) : weights_(weights) {}

    Tensor logits(Tensor x) const {
        x = max_pool(relu(layer(x, "resnet.embedder.embedder", 2)), {3}, skiff::Ints{2}, {1});
        for (int stage = 0; has_block(stage, 0); stage++)
            for (int index = 0; has_block(stage, index); index++)
                x = block(x, block_name(stage, index), stage > 0 && index == 0 ? 2 : 1);
        return linear(mean(x, skiff::Ints{2, 3}), weights_["classifier.1.weight"], weights_["classifier.1.bias"]);
    }

private:
    static std::string block_name(int stage, int index) {
        return "resnet.encoder.stages." + std::to_string(stage) + ".layers." + std::to_string(index);
    }
    bool has_layer(const std::string& name) const { return weights_.contains(name + ".convolution.weight"); }
    bool has_block(int stage, int index) const { return has_layer(block_name(stage, index) + ".layer.0"); }

    // A convolution, and a batch norm with the statistics from training.
    Tensor layer(const Tensor& x, const std::string& name, int64_t stride) const {
        const auto norm = [&](const char* part) {
            return reshape(weights_[name + ".normalization." + part], {-1, 1, 1});
        };
        const Tensor filters = weights_[name + ".convolution.weight"];
        const Tensor y = conv(x, filters, {}, {stride}, {filters.shape()[2] / 2});
        return (y - norm("running_mean")) * (norm("weight") / sqrt(norm("running_var") + 1e-5)) + norm("bias");
    }

    Tensor block(const Tensor& x, const std::string& name, int64_t stride) const {
        const Tensor narrow = relu(layer(relu(layer(x, name + ".layer.0", 1)), name + ".layer.1", stride));
        const Tensor shortcut = has_layer(name + ".shortcut") ? layer(x, name + ".shortcut", stride) : x;
        return relu(layer(narrow, name + ".layer.2", 1) + shortcut);
    }

    const skiff::TensorFile& weights_;
};

int main(int argc, char** argv) try {
    if (argc != 3 && argc != 4) {
        std::cerr << "usage: " << argv[0] << " MODEL PICTURE [LOGITS.gguf]\n";
        return 2;
    }
    const skiff::TensorFile weights(argv[1]);
    const auto labels = nlohmann::json::parse(std::ifstream(weights.path() + "/config.json")).at("id2label");
    skiff::Device device;
    const Tensor logits = device.evaluate(ResNet(weights).logits(read_picture(argv[2])));
    if (argc == 4) skiff::TensorFile::save(argv[3], {{"logits", logits}});

    constexpr int shown = 5;
    const auto [shares, classes] = top_k(softmax(logits), shown);
    const std::vector<Tensor> best = device.evaluate_all({shares, classes});
    for (int i = 0; i < shown; i++)
        std::cout << std::fixed << std::setprecision(1) << std::setw(5) << 100 * best[0].floats()[i] << "% "
                  << labels.at(std::to_string(best[1].integers()[i])).get<std::string>() << '\n';
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
