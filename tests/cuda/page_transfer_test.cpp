#include "backends/cuda/page_transfer.h"

#include <gtest/gtest.h>

#include <random>

#include "backends/cuda/layouts.h"
#include "base/numeric.h"

namespace skiff::cuda {
namespace {

using Bytes = std::vector<std::byte>;

TensorType page_type(Format format, int64_t width) { return {format, {1, 2, page_tokens, width}, pages_layout}; }

Bytes random_plain(const TensorType& type) {
    std::mt19937 random(1);
    Bytes plain(stored_bytes(type.format, type.inner_elements()));
    for (std::byte& byte : plain) byte = static_cast<std::byte>(random());
    return plain;
}

Bytes stored(const TensorType& type, const Bytes& plain) {
    Bytes page(layout_bytes(type), std::byte{0xff});
    page_from_plain(type, plain.data(), page.data());
    return page;
}

int unit(const Bytes& bytes, int64_t at) { return load_unaligned<uint16_t>(&bytes.at(at)); }
int byte(const Bytes& bytes, int64_t at) { return std::to_integer<int>(bytes.at(at)); }

TEST(PageTransfer, ComesBackBitForBit) {
    for (const Format format : {Format::f16, Format::bf16, Format::q8_0, Format::q4_0}) {
        for (const int64_t width : {32, 72, 96, 100, 576}) {
            if (width % info(format).block_elements != 0) continue;
            const TensorType type = page_type(format, width);
            const Bytes plain = random_plain(type);
            Bytes back(plain.size());
            page_to_plain(type, stored(type, plain).data(), back.data());
            EXPECT_TRUE(back == plain) << to_string(type);
        }
    }
}

// The offsets are worked by hand from cache_pages.cuh, for element 51 of token 27 of the second head. That is row 91:
// group 5, its second run, and the fourth token there. The element is the fourth of octet 6, and of block 1 the 20th.
constexpr int64_t row = 91, in_piece = 3 * 16 + 3 * 2, in_scales = 32 + 8 + 4 + 2;

TEST(PageTransfer, PlacesFloatsAndPadsWithZeros) {
    const TensorType type = page_type(Format::f16, 72);
    const Bytes plain = random_plain(type), page = stored(type, plain);
    constexpr int64_t run = 5 * 2560 + 1280;
    EXPECT_EQ(unit(page, run + 6 * 128 + in_piece), unit(plain, (row * 72 + 51) * 2));
    EXPECT_EQ(unit(page, run + 9 * 128 + in_piece), 0);
}

TEST(PageTransfer, PlacesEightBitCodes) {
    const TensorType type = page_type(Format::q8_0, 64);
    const Bytes plain = random_plain(type), page = stored(type, plain);
    constexpr int64_t group = 5 * 1088, block = (2 * row + 1) * 34;
    EXPECT_EQ(unit(page, group + 512 + 3 * 128 + in_piece) & 255, byte(plain, block + 2 + 19) ^ 128);
    EXPECT_EQ(unit(page, group + 1024 + in_scales), unit(plain, block));
}

TEST(PageTransfer, PlacesFourBitCodes) {
    const TensorType type = page_type(Format::q4_0, 64);
    const Bytes plain = random_plain(type), page = stored(type, plain);
    constexpr int64_t group = 5 * 576, block = (2 * row + 1) * 18;
    EXPECT_EQ(unit(page, group + 256 + 128 + in_piece) >> 8 & 15, byte(plain, block + 2 + 3) >> 4);
    EXPECT_EQ(unit(page, group + 512 + in_scales), unit(plain, block));
}

}  // namespace
}  // namespace skiff::cuda
