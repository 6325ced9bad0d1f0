#include "quantize/recipes.h"

#include <algorithm>
#include <utility>

#include "base/byte_order.h"
#include "base/numeric.h"
#include "formats/codebooks.h"

namespace skiff::quantize {
namespace {

using Block = const SolvedBlock&;

// Stores BITS bits of each of COUNT codes, from bit FROM up. A run of STRIDE bytes takes STRIDE codes in its lowest
// bits, the next STRIDE above those, and so on until it is full.
template <int COUNT, int BITS, int STRIDE, int FROM = 0, class Code>
void put(const Code* __restrict codes, uint8_t* __restrict bytes) {
    constexpr int layers = 8 / BITS;
    for (int run = 0; run < COUNT / layers; run += STRIDE) {
        for (int i = 0; i < STRIDE; i++) {
            uint8_t byte = 0;
            for (int layer = 0; layer < layers; layer++)
                byte |= (codes[run * layers + layer * STRIDE + i] >> FROM & ((1 << BITS) - 1)) << layer * BITS;
            bytes[run + i] = byte;
        }
    }
}

template <int COUNT>
std::array<uint8_t, COUNT> biased_scales(Block block, int bias) {
    std::array<uint8_t, COUNT> codes;
    for (int i = 0; i < COUNT; i++) codes[i] = block.group_scales[i] + bias;
    return codes;
}

template <int COUNT, int BITS>
void pack_in_order(Block block, uint8_t* bytes) {
    store_little(bytes, block.scale);
    put<COUNT, BITS, 1>(block.levels, bytes + 2);
}

template <int BITS, bool MINIMUM>
void pack_nibbles(Block block, uint8_t* bytes) {
    store_little(bytes, block.scale);
    if (MINIMUM) store_little<uint16_t>(bytes + 2, block.minimum ^ 0x8000);  // an offset, to be added
    bytes += MINIMUM ? 4 : 2;
    if (BITS == 5) put<32, 1, 1, 4>(block.levels, bytes);
    put<32, 4, 16>(block.levels, bytes + (BITS == 5 ? 4 : 0));
}

void pack_q8_0(Block block, uint8_t* __restrict bytes) {
    store_little(bytes, block.scale);
    for (int i = 0; i < 32; i++) bytes[2 + i] = block.levels[i] - 127;
}

void pack_q2_k(Block block, uint8_t* bytes) {
    for (int i = 0; i < 16; i++) bytes[i] = block.group_scales[i] | block.group_minimums[i] << 4;
    put<256, 2, 32>(block.levels, bytes + 16);
    store_little(bytes + 80, block.scale);
    store_little(bytes + 82, block.minimum);
}

void pack_q3_k(Block block, uint8_t* bytes) {
    put<256, 1, 32, 2>(block.levels, bytes);
    put<256, 2, 32>(block.levels, bytes + 32);
    const auto scales = biased_scales<16>(block, 32);
    put<16, 4, 8>(scales.data(), bytes + 96);
    put<16, 2, 4, 4>(scales.data(), bytes + 104);
    store_little(bytes + 108, block.scale);
}

template <int BITS>
void pack_q4_k_or_q5_k(Block block, uint8_t* bytes) {
    store_little(bytes, block.scale);
    store_little(bytes + 2, block.minimum);
    for (const int field : {0, 4}) {
        const int32_t* codes = field == 0 ? block.group_scales : block.group_minimums;
        for (int i = 0; i < 4; i++) {
            bytes[4 + field + i] = codes[i] | codes[4 + i] >> 4 << 6;
            bytes[12 + i] |= (codes[4 + i] & 15) << field;
        }
    }
    if (BITS == 5) put<256, 1, 32, 4>(block.levels, bytes + 16);
    put<256, 4, 32>(block.levels, bytes + (BITS == 5 ? 48 : 16));
}

void pack_q6_k(Block block, uint8_t* bytes) {
    put<256, 4, 64>(block.levels, bytes);
    put<256, 2, 32, 4>(block.levels, bytes + 128);
    put<16, 8, 16>(block.group_scales, bytes + 192);
    store_little(bytes + 208, block.scale);
}

void pack_iq4_xs(Block block, uint8_t* bytes) {
    store_little(bytes, block.scale);
    const auto scales = biased_scales<8>(block, 32);
    put<8, 2, 1, 4>(scales.data(), bytes + 2);
    put<8, 4, 1>(scales.data(), bytes + 4);
    put<256, 4, 16>(block.levels, bytes + 8);
}

// A byte is a fraction whose digits in base 3, the highest first, are codes `stride` apart.
void put_trits(const uint8_t* codes, int stride, int digits, uint8_t* bytes) {
    for (int i = 0; i < stride; i++) {
        int number = 0;
        for (int digit = 0; digit < 5; digit++) number = 3 * number + (digit < digits ? codes[digit * stride + i] : 0);
        bytes[i] = ceil_div(number * 256, 243);
    }
}

void pack_tq1_0(Block block, uint8_t* bytes) {
    put_trits(block.levels, 32, 5, bytes);
    put_trits(block.levels + 160, 16, 5, bytes + 32);
    put_trits(block.levels + 240, 4, 4, bytes + 48);
    store_little(bytes + 52, block.scale);
}

void pack_tq2_0(Block block, uint8_t* bytes) {
    put<256, 2, 32>(block.levels, bytes);
    store_little(bytes + 64, block.scale);
}

// The groups' scales, then their E2M1 codes, which are a sign and a magnitude.
template <int GROUPS, int GROUP_ELEMENTS>
void pack_fp4(Block block, uint8_t* bytes) {
    constexpr int count = GROUPS * GROUP_ELEMENTS, zero = 7;
    std::array<uint8_t, count> codes;
    for (int i = 0; i < count; i++)
        codes[i] = block.levels[i] >= zero ? block.levels[i] - zero : 8 + zero - block.levels[i];
    put<GROUPS, 8, 1>(block.group_scales, bytes);
    put<count, 4, GROUP_ELEMENTS / 2>(codes.data(), bytes + GROUPS);
}

// The signs of 32 weights, less the four that evenness implies, and their scale.
uint32_t signs_and_scale(Block block, int group) {
    uint32_t word = static_cast<uint32_t>(block.group_scales[group]) << 28;
    for (int i = 0; i < 4; i++) word |= (block.signs[4 * group + i] & 127) << 7 * i;
    return word;
}

void pack_iq2_xxs(Block block, uint8_t* bytes) {
    store_little(bytes, block.scale);
    for (int group = 0; group < 8; group++) {
        put<4, 8, 1>(block.entries + 4 * group, bytes + 2 + 8 * group);
        store_little(bytes + 6 + 8 * group, signs_and_scale(block, group));
    }
}

void pack_iq2_xs(Block block, uint8_t* bytes) {
    store_little(bytes, block.scale);
    for (int i = 0; i < 32; i++) store_little<uint16_t>(bytes + 2 + 2 * i, block.entries[i] | block.signs[i] << 9);
    put<16, 4, 1>(block.group_scales, bytes + 66);
}

void pack_iq2_s(Block block, uint8_t* bytes) {
    store_little(bytes, block.scale);
    put<32, 8, 32>(block.entries, bytes + 2);
    std::copy_n(block.signs, 32, bytes + 34);
    put<32, 2, 1, 8>(block.entries, bytes + 66);
    put<16, 4, 1>(block.group_scales, bytes + 74);
}

void pack_iq3_xxs(Block block, uint8_t* bytes) {
    store_little(bytes, block.scale);
    put<64, 8, 64>(block.entries, bytes + 2);
    for (int group = 0; group < 8; group++) store_little(bytes + 66 + 4 * group, signs_and_scale(block, group));
}

void pack_iq3_s(Block block, uint8_t* bytes) {
    store_little(bytes, block.scale);
    put<64, 8, 64>(block.entries, bytes + 2);
    put<64, 1, 1, 8>(block.entries, bytes + 66);
    std::copy_n(block.signs, 32, bytes + 74);
    put<8, 4, 1>(block.group_scales, bytes + 106);
}

void pack_iq1_s(Block block, uint8_t* bytes) {
    store_little(bytes, block.scale);
    put<32, 8, 32>(block.entries, bytes + 2);
    for (int group = 0; group < 8; group++) {
        uint16_t word = block.signs[4 * group] << 15 | block.group_scales[group] << 12;
        for (int i = 0; i < 4; i++) word |= block.entries[4 * group + i] >> 8 << 3 * i;
        store_little(bytes + 34 + 2 * group, word);
    }
}

// Each of the last four words holds four groups' scales, and a nibble of the block's.
void pack_iq1_m(Block block, uint8_t* bytes) {
    put<32, 8, 32>(block.entries, bytes);
    for (int i = 0; i < 32; i++) bytes[32 + i / 2] |= (block.entries[i] >> 8 | block.signs[i] << 3) << i % 2 * 4;
    for (int quarter = 0; quarter < 4; quarter++) {
        uint16_t word = block.scale >> 4 * quarter << 12;
        for (int i = 0; i < 4; i++) word |= block.group_scales[4 * quarter + i] << 3 * i;
        store_little(bytes + 48 + 2 * quarter, word);
    }
}

// Blocks of 256 weights.
Search in_groups_of(int elements, Ladder ladder, Search search) {
    search.group_elements = elements;
    search.block_groups = 256 / elements;
    search.ladder = ladder;
    return search;
}

Search in_blocks_of(int elements, Search search) {
    search.group_elements = elements;
    return search;
}

Search with_minimum(int highest, Scan scan, int polishes) {
    return {.levels = {0, highest}, .has_minimum = true, .scans = {scan}, .polishes = polishes};
}

Search on_grid(const Grid& grid, Scan scan) { return {.grid = &grid, .scans = {scan}}; }

template <class Entries>
Grid grid_of(const Entries& entries, Grid::Signs signs, int shift_run = 0) {
    std::vector<float> values;
    for (const auto& entry : entries)
        for (const auto value : entry) values.push_back(static_cast<float>(value));
    return Grid(std::move(values), entries[0].size(), signs, shift_run);
}

std::vector<std::pair<Format, Recipe>> make_recipes() {
    using enum Grid::Signs;
    using namespace codebooks;
    static const Grid iq1_s = grid_of(iq1_grid, shifted, 32), iq1_m = grid_of(iq1_grid, shifted, 8);
    static const Grid iq2_xxs = grid_of(iq2_xxs_grid, even), iq2_xs = grid_of(iq2_xs_grid, even);
    static const Grid iq2_s = grid_of(iq2_s_grid, free);
    static const Grid iq3_xxs = grid_of(iq3_xxs_grid, even), iq3_s = grid_of(iq3_s_grid, free);

    // Every scan of levels includes the plain choice, which puts the extreme value on the last level. So weights that
    // were trained for a format, or came from it, are kept as they are.
    const Search binary = {.levels = {.table = {-1, 1}}, .scans = {{1, 1, 1}}};
    const Search ternary = {.levels = {-1, 1}, .scans = {{1, 7, 7}}, .polishes = 2};
    const Search two_bits = {.levels = {-1, 2}, .scans = {{1, 4, 7}, {-1, -3, 5}}, .polishes = 2};
    const Search three_bits = {.levels = {-4, 3}, .scans = {{-3.2f, -5, 10}, {2.6f, 3.8f, 4}}, .polishes = 1};
    const Search four_bits = {.levels = {-8, 7}, .scans = {{-7, -9, 9}, {6.7f, 7.6f, 4}}};
    const Search five_bits = {.levels = {-16, 15}, .scans = {{-14.5f, -17, 11}, {14.7f, 15.3f, 3}}};
    const Search six_bits = {.levels = {-32, 31}, .scans = {{-29.2f, -32.8f, 10}}};
    const Search eight_bits = {.levels = {-127, 127}, .scans = {{127, 126, 2}}};
    const Search iq4 = {.levels = {.table = std::vector<float>(iq4_values.begin(), iq4_values.end())},
                        .scans = {{-102, -142, 9}, {95, 125, 6}},
                        .polishes = 1};
    const Levels e2m1 = {.table = {-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12}};
    const Ladder six_bits_signed = {-32, 31}, iq2_ladder = {0, 15, 0.5f, 0.25f}, iq1_ladder = {0, 7, 0.5f, 2};

    return {
        {Format::q1_0, {in_blocks_of(128, binary), pack_in_order<128, 1>}},
        {Format::q2_0, {in_blocks_of(64, two_bits), pack_in_order<64, 2>}},
        {Format::tq1_0, {in_blocks_of(256, ternary), pack_tq1_0}},
        {Format::tq2_0, {in_blocks_of(256, ternary), pack_tq2_0}},
        {Format::q4_0, {in_blocks_of(32, four_bits), pack_nibbles<4, false>}},
        {Format::q5_0, {in_blocks_of(32, five_bits), pack_nibbles<5, false>}},
        {Format::q4_1, {in_blocks_of(32, with_minimum(15, {14, 16.5f, 6}, 2)), pack_nibbles<4, true>}},
        {Format::q5_1, {in_blocks_of(32, with_minimum(31, {29.5f, 32, 6}, 2)), pack_nibbles<5, true>}},
        {Format::q8_0, {in_blocks_of(32, eight_bits), pack_q8_0}},
        {Format::q2_k, {in_groups_of(16, {0, 15}, with_minimum(3, {2.5f, 4.5f, 5}, 2)), pack_q2_k}},
        {Format::q3_k, {in_groups_of(16, six_bits_signed, three_bits), pack_q3_k}},
        {Format::q4_k, {in_groups_of(32, {0, 63}, with_minimum(15, {14, 16.5f, 6}, 2)), pack_q4_k_or_q5_k<4>}},
        {Format::q5_k, {in_groups_of(32, {0, 63}, with_minimum(31, {29.5f, 32, 6}, 2)), pack_q4_k_or_q5_k<5>}},
        {Format::q6_k, {in_groups_of(16, {-128, 127}, six_bits), pack_q6_k}},
        {Format::iq4_nl, {in_blocks_of(32, iq4), pack_nibbles<4, false>}},
        {Format::iq4_xs, {in_groups_of(32, six_bits_signed, iq4), pack_iq4_xs}},
        {Format::mxfp4, {in_blocks_of(32, {.levels = e2m1, .scale_type = ScaleType::e8m0}), pack_fp4<1, 32>}},
        {Format::nvfp4, {in_blocks_of(16, {.levels = e2m1, .scale_type = ScaleType::e4m3}), pack_fp4<4, 16>}},
        {Format::iq1_s, {in_groups_of(32, iq1_ladder, on_grid(iq1_s, {1.1f, 1.1f, 1})), pack_iq1_s}},
        {Format::iq1_m, {in_groups_of(16, iq1_ladder, on_grid(iq1_m, {1.1f, 1.1f, 1})), pack_iq1_m}},
        {Format::iq2_xxs, {in_groups_of(32, iq2_ladder, on_grid(iq2_xxs, {0.7f, 1.2f, 4})), pack_iq2_xxs}},
        {Format::iq2_xs, {in_groups_of(16, iq2_ladder, on_grid(iq2_xs, {0.7f, 1.2f, 4})), pack_iq2_xs}},
        {Format::iq2_s, {in_groups_of(16, iq2_ladder, on_grid(iq2_s, {0.7f, 1.2f, 3})), pack_iq2_s}},
        {Format::iq3_xxs, {in_groups_of(32, {0, 15, 0.5f, 0.5f}, on_grid(iq3_xxs, {0.7f, 1.15f, 4})), pack_iq3_xxs}},
        {Format::iq3_s, {in_groups_of(32, {0, 15, 0.5f, 2}, on_grid(iq3_s, {0.7f, 1.15f, 4})), pack_iq3_s}},
    };
}

}  // namespace

const Recipe* find_recipe(Format format) {
    static const auto recipes = make_recipes();
    for (const auto& [known, recipe] : recipes)
        if (known == format) return &recipe;
    return nullptr;
}

}  // namespace skiff::quantize
