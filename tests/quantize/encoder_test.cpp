#include "quantize/encoder.h"

#include <cmath>
#include <random>

#include "support/test_support.h"

namespace skiff::quantize {
namespace {

constexpr int64_t columns = 256;

std::vector<float> gaussian(int64_t rows, float deviation = 0.02f) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> values(rows * columns);
    for (float& value : values) value = normal(random);
    return values;
}

std::vector<std::byte> encoded(Format format, std::span<const float> values, std::span<const float> importance = {}) {
    std::vector<std::byte> stored(stored_bytes(format, std::ssize(values)), std::byte{0xff});
    encode_rows(format, values, columns, importance, stored.data());
    return stored;
}

std::vector<float> restored(Format format, std::span<const float> values, std::span<const float> importance = {}) {
    std::vector<float> result(values.size());
    decode(format, encoded(format, values, importance).data(), result);
    return result;
}

// Over every `stride`th value.
double relative_error(std::span<const float> got, std::span<const float> wanted, size_t stride = 1) {
    double errors = 0, squares = 0;
    for (size_t i = 0; i < got.size(); i += stride) {
        errors += std::pow(got[i] - wanted[i], 2);
        squares += std::pow(wanted[i], 2);
    }
    return std::sqrt(errors / squares);
}

std::vector<std::string> block_formats() {
    std::vector<std::string> names;
    for (const FormatInfo& format : all_formats())
        if (format.block_elements > 1) names.emplace_back(format.name);
    return names;
}

class Encoder : public testing::TestWithParam<std::string> {
protected:
    const FormatInfo& sizes = *find_format(GetParam());
    const Format format = sizes.format;
    // No code of b bits a value gets under 2^-b on Gaussian values. These formats stay within a few times that.
    const double bound = std::exp2(-8.0 * sizes.block_bytes / sizes.block_elements);
    const double usual_error = 2.4 * bound;
};

TEST_P(Encoder, ComesNearTheBoundForItsBits) {
    const std::vector<float> values = gaussian(4);
    const double error = relative_error(restored(format, values), values);
    EXPECT_GT(error, bound);
    EXPECT_LT(error, usual_error);
}

TEST_P(Encoder, StaysNearTheBoundAtRandomShapesAndSizes) {
    for (unsigned seed = 0; seed < 4; seed++) {
        std::mt19937 random(seed);
        const int64_t width = sizes.block_elements * static_cast<int64_t>(1 + random() % 3);
        const int64_t rows = 1024 / width + static_cast<int64_t>(1 + random() % 3);
        std::normal_distribution<float> normal(0, std::ldexp(0.02f, static_cast<int>(random() % 7)));
        std::vector<float> values(rows * width), result(values.size());
        for (float& value : values) value = normal(random);
        std::vector<std::byte> stored(stored_bytes(format, std::ssize(values)));
        encode_rows(format, values, width, {}, stored.data());
        decode(format, stored.data(), result);
        EXPECT_LT(relative_error(result, values), 1.25 * usual_error) << "seed " << seed;
    }
}

TEST_P(Encoder, FavoursImportantColumns) {
    const std::vector<float> values = gaussian(4);
    std::vector<float> importance(columns, 1e-6f);
    for (int64_t i = 0; i < columns; i += 16) importance[i] = 1e-3f;
    EXPECT_LT(relative_error(restored(format, values, importance), values, 16),
              relative_error(restored(format, values), values, 16));
}

TEST_P(Encoder, GivesARowTheSameBytesInAnyCompany) {
    const std::vector<float> values = gaussian(9);
    const std::vector<std::byte> all = encoded(format, values), last = encoded(format, std::span(values).last(columns));
    EXPECT_TRUE(std::equal(last.rbegin(), last.rend(), all.rbegin()));
}

TEST_P(Encoder, StaysFiniteOnZerosAndExtremes) {
    std::vector<float> values = gaussian(5);
    std::fill_n(values.begin(), 2 * columns, 0.0f);
    values[columns + 7] = -65504;
    std::fill_n(values.begin() + 2 * columns, columns, 0.25f);
    for (int64_t i = 0; i < columns; i++) values[3 * columns + i] *= 1e-37f;
    const std::vector<float> result = restored(format, values, std::vector<float>(columns));
    for (const float value : result) ASSERT_TRUE(std::isfinite(value));
    for (int64_t i = 0; i < columns; i++) {
        ASSERT_EQ(result[i], 0);
        ASSERT_NEAR(result[2 * columns + i], 0.25f, 0.01f);
        ASSERT_NEAR(result[3 * columns + i], 0, 1e-5f);
    }
    EXPECT_LT(result[columns + 7], -100);
}

INSTANTIATE_TEST_SUITE_P(Formats, Encoder, testing::ValuesIn(block_formats()),
                         [](const auto& entry) { return entry.param; });

TEST(Encoders, KeepWeightsThatWereTrainedForTheFormat) {
    for (const Format format :
         {Format::q1_0, Format::q2_0, Format::tq1_0, Format::tq2_0, Format::mxfp4, Format::nvfp4}) {
        const std::vector<float> exact = restored(format, gaussian(2));
        EXPECT_EQ(restored(format, exact), exact) << info(format).name;
    }
    std::vector<float> plain = gaussian(2);
    std::vector<std::byte> stored(stored_bytes(Format::q4_0, std::ssize(plain)));
    encode(Format::q4_0, plain, stored.data());
    decode(Format::q4_0, stored.data(), plain);
    EXPECT_EQ(restored(Format::q4_0, plain), plain);
}

}  // namespace
}  // namespace skiff::quantize
