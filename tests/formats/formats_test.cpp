#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "formats/cache_rounding.h"
#include "formats/format.h"
#include "formats/half.h"
#include "gguf/model_file.h"
#include "support/test_support.h"

namespace skiff::test {
namespace {

using Bytes = std::vector<uint8_t>;

// A 16-bit float type, by its definition.
struct HalfType {
    int fraction_bits;
    float (*widen)(uint16_t);
    uint16_t (*narrow)(float);

    uint16_t infinity() const { return 0x7fff >> fraction_bits << fraction_bits; }
    double magnitude(int bits) const {
        const int exponent = bits >> fraction_bits, bias = (1 << (14 - fraction_bits)) - 1;
        const int significand = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
        return std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
    }
};

constexpr HalfType half_types[] = {{10, f16_to_float, float_to_f16}, {7, bf16_to_float, float_to_bf16}};

TEST(Half, EveryValueWidensExactlyAndComesBack) {
    for (const HalfType& type : half_types) {
        for (int bits = 0; bits <= 0xffff; bits++) {
            const float value = type.widen(bits);
            const int unsigned_bits = bits & 0x7fff;
            ASSERT_EQ(std::signbit(value), bits > 0x7fff) << bits;
            if (unsigned_bits > type.infinity()) {
                ASSERT_TRUE(std::isnan(value) && std::isnan(type.widen(type.narrow(value)))) << bits;
                continue;
            }
            ASSERT_EQ(std::abs(value), unsigned_bits == type.infinity() ? INFINITY : type.magnitude(unsigned_bits));
            ASSERT_EQ(type.narrow(value), bits);
        }
    }
}

TEST(Half, EveryBoundaryRoundsToNearestEven) {
    for (const HalfType& type : half_types) {
        for (int low = 0; low < type.infinity(); low++) {
            const auto middle = static_cast<float>((type.magnitude(low) + type.magnitude(low + 1)) / 2);
            ASSERT_EQ(type.narrow(std::nextafter(middle, 0.0f)), low);
            ASSERT_EQ(type.narrow(middle), low + low % 2);
            ASSERT_EQ(type.narrow(-middle), 0x8000 + low + low % 2);
            ASSERT_EQ(type.narrow(std::nextafter(middle, INFINITY)), low + 1);
        }
        EXPECT_TRUE(std::isnan(type.widen(type.narrow(std::bit_cast<float>(0x7f800001)))));
    }
}

std::vector<float> decoded(Format format, const Bytes& bytes) {
    std::vector<float> values(bytes.size() / info(format).block_bytes * info(format).block_elements);
    decode(format, reinterpret_cast<const std::byte*>(bytes.data()), values);
    return values;
}

Bytes encoded(Format format, std::span<const float> values) {
    Bytes bytes(stored_bytes(format, std::ssize(values)));
    encode(format, values, reinterpret_cast<std::byte*>(bytes.data()));
    return bytes;
}

Bytes block_with(Format format, std::initializer_list<std::pair<int, uint8_t>> bytes_at) {
    Bytes block(info(format).block_bytes);
    for (const auto& [at, byte] : bytes_at) block[at] = byte;
    return block;
}

TEST(Formats, AreFoundByIdAndName) {
    for (const FormatInfo& format : all_formats()) {
        EXPECT_EQ(find_format(static_cast<uint32_t>(format.format)), &format);
        EXPECT_EQ(find_format(format.name), &format);
        if (const auto traits = block_traits(format.format)) {
            EXPECT_EQ(traits->block_bytes, format.block_bytes);
            EXPECT_EQ(traits->block_elements, format.block_elements);
        }
    }
    EXPECT_EQ(find_format("Q4_k")->format, Format::q4_k);
    EXPECT_EQ(find_format("q4"), nullptr);
    EXPECT_EQ(find_format(4), nullptr);
    EXPECT_EQ(find_format(UINT32_MAX), nullptr);
}

// The high bytes 0x38, 0x3c and 0x40 make the f16 values 0.5, 1 and 2.
TEST(Decode, BlocksWorkedOutFromTheLayouts) {
    auto values = decoded(Format::q4_0, block_with(Format::q4_0, {{1, 0x38}, {3, 0xf3}}));
    EXPECT_EQ(values[0], 0.5f * -8);
    EXPECT_EQ(values[1], 0.5f * (3 - 8));
    EXPECT_EQ(values[17], 0.5f * (15 - 8));

    values = decoded(Format::q8_0, block_with(Format::q8_0, {{1, 0x40}, {2, 0x80}, {33, 0x7f}}));
    EXPECT_EQ(values[0], 2 * -128);
    EXPECT_EQ(values[31], 2 * 127);

    // The exponent 129 is a scale of 4. The codes 7, 9 and 3 are 6, -0.5 and 1.5.
    values = decoded(Format::mxfp4, block_with(Format::mxfp4, {{0, 129}, {1, 0x97}, {16, 0x30}}));
    EXPECT_EQ(values[0], 4 * 6);
    EXPECT_EQ(values[16], 4 * -0.5f);
    EXPECT_EQ(values[31], 4 * 1.5f);
    for (const uint8_t exponent : {0, 1, 2, 254})
        EXPECT_EQ(decoded(Format::mxfp4, block_with(Format::mxfp4, {{0, exponent}, {1, 2}}))[0],
                  std::ldexp(1.0f, exponent - 127));

    // Group 1 has scale 3 and minimum 5. Group 5 has scale 16 + 2 and minimum 32 + 7.
    Bytes block =
        block_with(Format::q4_k, {{1, 0x40}, {3, 0x3c}, {5, 0x43}, {9, 0x85}, {13, 0x72}, {16, 0x90}, {81, 0x60}});
    values = decoded(Format::q4_k, block);
    EXPECT_EQ(values[32], 2 * 3 * 9 - 5);
    EXPECT_EQ(values[161], 2 * 18 * 6 - 39);

    block.insert(block.begin() + 16, 32, 1 << 5);
    values = decoded(Format::q5_k, block);
    EXPECT_EQ(values[32], 2 * 3 * 9 - 5);
    EXPECT_EQ(values[161], 2 * 18 * (16 + 6) - 39);

    values = decoded(Format::q6_k, block_with(Format::q6_k, {{209, 0x38}, {204, 0xfd}, {64, 0x70}, {160, 0x30}}));
    EXPECT_EQ(values[192], 0.5f * -3 * (48 + 7 - 32));
}

TEST(Encode, StaysWithinAStepOfTheSource) {
    std::mt19937 random(1);
    std::vector<float> source(1024);
    for (float& value : source) value = std::uniform_real_distribution<float>(-1, 1)(random);
    // q4_0 clips a value opposite the extreme one by a whole step; 2^-11 is the scale's own rounding.
    for (const auto& [format, bound] :
         {std::pair(Format::f32, 0.0), std::pair(Format::f16, 0x1p-12), std::pair(Format::bf16, 0x1p-9),
          std::pair(Format::q8_0, 0.5 / 127 + 0x1p-11), std::pair(Format::q4_0, 1.0 / 8 + 0x1p-11),
          std::pair(Format::q5_0, 1.0 / 16 + 0x1p-11), std::pair(Format::q4_1, 1.0 / 15 + 0x1p-9),
          std::pair(Format::q5_1, 1.0 / 31 + 0x1p-9), std::pair(Format::iq4_nl, 14.0 / 127 + 0x1p-11)}) {
        const std::vector<float> values = decoded(format, encoded(format, source));
        for (size_t i = 0; i < source.size(); i++) ASSERT_NEAR(values[i], source[i], bound) << info(format).name;
    }
}

TEST(Encode, LeavesDecodedValuesAsTheyAre) {
    for (unsigned seed = 0; seed < 32; seed++) {
        std::mt19937 random(seed);
        const float reach = std::ldexp(1.0f, static_cast<int>(seed % 16) - 4);
        std::vector<float> source(32 * (1 + random() % 8));
        for (float& value : source) value = std::uniform_real_distribution<float>(-reach, reach)(random);
        for (const FormatInfo& format : all_formats()) {
            if (!can_encode(format.format)) continue;
            const std::vector<float> once = decoded(format.format, encoded(format.format, source));
            EXPECT_EQ(decoded(format.format, encoded(format.format, once)), once) << format.name << ", seed " << seed;
        }
    }
}

TEST(Encode, ZerosStayZeroAndInfinitiesSpoilOnlyTheirBlock) {
    for (const Format format : {Format::q4_0, Format::q4_1, Format::q5_0, Format::q5_1, Format::q8_0, Format::iq4_nl}) {
        std::vector<float> source(64);
        source[3] = INFINITY;
        source[4] = NAN;
        const std::vector<float> values = decoded(format, encoded(format, source));
        EXPECT_FALSE(std::isfinite(values[3]));
        EXPECT_EQ(std::count(values.begin() + 32, values.end(), 0.0f), 32);
    }
}

// As in trained models, queries are a direction of their head plus a smaller part of their own. The later ones that
// judge a key are not those that guided it.
TEST(Encode, GuidesLowerTheErrorThatLaterQueriesSee) {
    constexpr size_t width = 64, group = 3, keys = 300;
    std::mt19937 random(1);
    const auto around = [&](std::vector<float> center, float deviation) {
        for (float& value : center) value += std::normal_distribution<float>(0, deviation)(random);
        return center;
    };
    const std::vector<float> directions = around(std::vector<float>(group * width), 1);
    for (const Format format : {Format::q4_0, Format::q4_1, Format::q5_0, Format::q5_1, Format::iq4_nl}) {
        std::array<double, 2> seen = {}, whole = {};  // without guides, and with
        for (size_t trial = 0; trial < keys; trial++) {
            const std::vector<float> key = around(std::vector<float>(width), 1);
            const std::vector<float> own = around(directions, 0.3f), later = around(directions, 0.3f);
            for (const size_t guided : {0, 1}) {
                Bytes bytes(stored_bytes(format, width));
                encode_head(format, key, std::span(own).first(guided * own.size()),
                            reinterpret_cast<std::byte*>(bytes.data()));
                std::vector<float> error = decoded(format, bytes);
                std::ranges::transform(error, key, error.begin(), std::minus());
                whole[guided] += std::inner_product(error.begin(), error.end(), error.begin(), 0.0);
                for (size_t head = 0; head < group; head++)
                    seen[guided] +=
                        std::pow(std::inner_product(error.begin(), error.end(), &later[head * width], 0.0), 2);
            }
        }
        EXPECT_LT(seen[1], 0.5 * seen[0]) << info(format).name;
        EXPECT_LT(whole[1], 1.5 * whole[0]) << info(format).name;
    }
}

// A factor changes only the values' last bits, relative to their block's scale, as another device would.
TEST(Encode, GuidedCodesSeldomHangOnTheLastBit) {
    constexpr size_t keys = 2000;
    std::mt19937 random(1);
    for (const Format format : {Format::q4_0, Format::q4_1, Format::q5_0, Format::q5_1, Format::iq4_nl}) {
        const BlockTraits traits = *block_traits(format);
        int changed = 0;
        for (size_t trial = 0; trial < keys; trial++) {
            std::vector<float> key(32), queries(64);
            for (std::vector<float>* values : {&key, &queries})
                for (float& value : *values) value = std::normal_distribution<float>()(random);
            const auto codes = [&] {
                Bytes bytes(traits.block_bytes);
                encode_head(format, key, queries, reinterpret_cast<std::byte*>(bytes.data()));
                return Bytes(bytes.begin() + CacheBlock::header_bytes(traits), bytes.end());
            };
            const Bytes before = codes();
            for (float& value : key) value *= 1.37f;
            changed += codes() != before;
        }
        EXPECT_LE(changed, 4) << info(format).name;
    }
}

const StoredTensor& tensor_in(const ModelFile& file, const std::string& name) {
    if (!file.find(name)) throw std::runtime_error("no tensor " + name);
    return *file.find(name);
}

TEST(Conformance, DecodingIsExact) {
    SKIP_WITHOUT_SHARED("conformance/quants.gguf");
    const ModelFile file = must(ModelFile::open(shared_path("conformance/quants.gguf")));
    int checked = 0;
    for (const std::string& name : must(file.metadata().get_strings("types"))) {
        const StoredTensor& packed = tensor_in(file, name + ".packed");
        EXPECT_EQ(info(packed.format).name, name);
        EXPECT_TRUE(must(packed.load_floats()) == must(tensor_in(file, name + ".decoded").load_floats())) << name;
        checked++;
    }
    EXPECT_EQ(checked, 27);
}

TEST(Conformance, EncodersReproduceThePackedRows) {
    SKIP_WITHOUT_SHARED("conformance/quants.gguf");
    const ModelFile file = must(ModelFile::open(shared_path("conformance/quants.gguf")));
    const std::vector<float> source = must(tensor_in(file, "source").load_floats());
    for (const Format format :
         {Format::f16, Format::bf16, Format::q4_0, Format::q4_1, Format::q5_0, Format::q5_1, Format::q8_0}) {
        const std::string name(info(format).name);
        const Bytes ours = encoded(format, source);
        const SharedBytes packed = must(tensor_in(file, name + ".packed").load());
        ASSERT_LE(ours.size(), packed.bytes.size());
        EXPECT_EQ(std::memcmp(ours.data(), packed.bytes.data(), ours.size()), 0) << name;
    }
}

}  // namespace
}  // namespace skiff::test
