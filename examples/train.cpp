// Trains a small network to tell three spirals apart, and tests it on points that it has not seen.
#include <cmath>
#include <iostream>
#include <random>
#include <skiff/ops.hpp>

using skiff::Tensor;
using namespace skiff::ops;

constexpr int64_t classes = 3, hidden = 64;
std::mt19937 generator(1);
std::normal_distribution<float> bell;

// points[count, 2] and their classes[count]
std::pair<Tensor, Tensor> draw_spirals(int64_t count) {
    std::vector<float> points;
    std::vector<int32_t> labels;
    for (int64_t i = 0; i < count; i++) {
        const float radius = std::uniform_real_distribution<float>(0.1f, 1)(generator);
        const float angle = 6.283f * (radius + static_cast<float>(i % classes) / classes) + 0.15f * bell(generator);
        points.insert(points.end(), {radius * std::cos(angle), radius * std::sin(angle)});
        labels.push_back(static_cast<int32_t>(i % classes));
    }
    return {Tensor({count, 2}, points), Tensor({count}, labels)};
}

Tensor random_matrix(int64_t rows, int64_t columns) {
    std::vector<float> values(rows * columns);
    for (float& value : values) value = bell(generator) / std::sqrt(static_cast<float>(columns));
    return {{rows, columns}, values};
}

Tensor logits_of(const std::vector<Tensor>& p, const Tensor& points) {
    return linear(gelu(linear(gelu(linear(points, p[0], p[1])), p[2], p[3])), p[4], p[5]);
}

int main() try {
    skiff::Device device;
    std::vector<Tensor> parameters = {random_matrix(hidden, 2),       full({hidden}),
                                      random_matrix(hidden, hidden),  full({hidden}),
                                      random_matrix(classes, hidden), full({classes})};
    std::vector<Tensor> means;
    for (const Tensor& parameter : parameters) means.push_back(full(parameter.shape()));
    std::vector<Tensor> squares = means;

    for (int step = 1; step <= 300; step++) {
        const auto [points, labels] = draw_spirals(128);
        const Tensor loss = mean(cross_entropy(logits_of(parameters, points), labels));
        const std::vector<Tensor> slopes = skiff::gradients(loss, parameters);
        std::vector<Tensor> due = {loss};
        for (size_t i = 0; i < parameters.size(); i++)
            for (const Tensor& next : adamw_step(parameters[i], slopes[i], means[i], squares[i], 0.02, step))
                due.push_back(next);

        // One evaluation does the whole step. Its results have no history, so the next step starts afresh.
        const std::vector<Tensor> done = device.evaluate_all(due);
        for (size_t i = 0; i < parameters.size(); i++) {
            parameters[i] = done[3 * i + 1];
            means[i] = done[3 * i + 2];
            squares[i] = done[3 * i + 3];
        }
        if (step % 50 == 0) std::cout << "step " << step << ": loss " << done[0].floats()[0] << '\n';
    }
    const auto [points, labels] = draw_spirals(1000);
    std::cout << "accuracy " << device.evaluate(mean(equal(argmax(logits_of(parameters, points)), labels))).floats()[0]
              << '\n';
} catch (const skiff::Error& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
