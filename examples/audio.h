// From a WAV file to the spectrogram that Whisper takes.
#pragma once

#include <cmath>
#include <fstream>
#include <iterator>
#include <skiff/ops.hpp>

constexpr int64_t sample_rate = 16000;

inline std::vector<float> read_wav(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    const std::string bytes(std::istreambuf_iterator<char>(file), {});
    if (bytes.size() < 12 || bytes.compare(0, 4, "RIFF") != 0)
        throw std::runtime_error("cannot read " + path + " as WAV");
    const auto number = [&](size_t at, int size) {
        uint32_t value = 0;
        while (size-- > 0) value = value << 8 | static_cast<uint8_t>(bytes.at(at + size));
        return value;
    };
    bool is_usable = false;
    for (size_t at = 12, size = 0; at + 8 <= bytes.size(); at += 8 + size + size % 2) {
        size = std::min<size_t>(number(at + 4, 4), bytes.size() - at - 8);
        if (bytes.compare(at, 4, "fmt ") == 0)
            is_usable = number(at + 8, 2) == 1 && number(at + 10, 2) == 1 && number(at + 12, 4) == sample_rate &&
                        number(at + 22, 2) == 16;
        if (bytes.compare(at, 4, "data") != 0 || !is_usable) continue;
        std::vector<float> samples(size / 2);
        for (size_t i = 0; i < samples.size(); i++)
            samples[i] = static_cast<int16_t>(number(at + 8 + 2 * i, 2)) / 32768.0f;
        return samples;
    }
    throw std::runtime_error(path + " is not one channel of 16-bit samples at 16 kHz");
}

// [bands, bins]: triangles of equal area, evenly spaced on Slaney's scale, which is linear up to 1 kHz.
inline skiff::Tensor mel_filters(int64_t bands, int64_t bins) {
    const double growth = std::log(6.4) / 27, nyquist = sample_rate / 2.0, top = 15 + std::log(nyquist / 1000) / growth;
    const auto corner = [&](int64_t index) {
        const double mel = top * index / (bands + 1);
        return mel < 15 ? mel * 1000 / 15 : 1000 * std::exp(growth * (mel - 15));
    };
    std::vector<float> weights;
    for (int64_t band = 0; band < bands; band++) {
        const double low = corner(band), peak = corner(band + 1), high = corner(band + 2);
        for (int64_t bin = 0; bin < bins; bin++) {
            const double hertz = nyquist * bin / (bins - 1);
            const double height = std::min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
            weights.push_back(static_cast<float>(std::max(height, 0.0) * 2 / (high - low)));
        }
    }
    return {{bands, bins}, weights};
}

// [samples] -> [1, bands, frames]. The short-time Fourier transform is a convolution with windowed waves.
inline skiff::Tensor log_mel(const skiff::Tensor& samples, int64_t bands) {
    using namespace skiff::ops;
    constexpr int64_t window = 400, hop = 160, bins = window / 2 + 1;
    constexpr double step = 2 * 3.141592653589793 / window;
    const skiff::Tensor turns = outer(arange(bins), arange(window)), hann = 0.5 - 0.5 * cos(arange(window) * step);
    const skiff::Tensor angles = reshape(turns - floor(turns / window) * window, {bins, 1, window}) * step;
    const skiff::Tensor signal = reshape(pad(samples, {window / 2}, {window / 2 - 1}, "reflect"), {1, 1, -1});
    const skiff::Tensor power =
        square(conv(signal, cos(angles) * hann, {}, {hop})) + square(conv(signal, sin(angles) * hann, {}, {hop}));
    const skiff::Tensor level = log(maximum(matmul(mel_filters(bands, bins), power), 1e-10)) / std::log(10.0);
    return (maximum(level, max(level) - 8) + 4) / 4;
}
