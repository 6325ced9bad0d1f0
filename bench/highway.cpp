// Times the integer loop of a prompt's products, over Skiff's vector layer and over Highway, on one x86 core.
// The build does not need Highway, so this is compiled by hand; docs/performance.md has the command.
#include <hwy/highway.h>

#include <chrono>
#include <cstdio>
#include <random>

#ifdef __AVX512VNNI__
#define SKIFF_BYTE_DOT
#include "backends/cpu/simd/avx512.h"
#else
#include "backends/cpu/simd/avx2.h"
#endif

namespace skiff::cpu {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Unpacked q4_K: groups of 32 levels with an integer scale, for a tile of tokens and two vectors of rows.
constexpr int tokens = vector_registers / 5, vectors = 2, groups = 64, quads = 8;

struct alignas(64) Operands {
    uint8_t levels[groups][quads][vectors][vector_bytes];
    int32_t scales[groups][vectors][lanes];
    int8_t bytes[groups][quads][tokens][4];
    int16_t widened[groups][quads][tokens][4];  // the even bytes, then the odd ones
};
using Sums = std::array<int32_t, size_t{tokens} * vectors * lanes>;

struct Own {
    using Vector = U32;
    static Vector zero() { return U32{}; }
    static Vector read(const int32_t* source) { return load<U32>(source); }
    static void write(int32_t* destination, Vector sums) { store(destination, sums); }
    static Vector dot(Vector sum, const uint8_t* levels, const int8_t* bytes, const int16_t* /*widened*/) {
#ifdef __AVX512VNNI__
        return pin(dot_bytes(sum, load<U32>(levels), splat_word(bytes)));
#else
        const __m256i pairs = _mm256_maddubs_epi16(load<__m256i>(levels), as<__m256i>(splat_word(bytes)));
        return pin(sum + multiply_pairs(as<U32>(pairs), U32{} + 0x10001));
#endif
    }
};

struct Highway {
    static constexpr hn::ScalableTag<int32_t> words = {};
    using Vector = hn::Vec<hn::ScalableTag<int32_t>>;
    static Vector zero() { return hn::Zero(words); }
    static Vector read(const int32_t* source) { return hn::Load(words, source); }
    static void write(int32_t* destination, Vector sums) { hn::StoreU(sums, words, destination); }
    template <class Element>
    static auto repeat(const Element* word) {
        return hn::BitCast(hn::ScalableTag<Element>(), hn::Set(words, load_unaligned<int32_t>(word)));
    }
    static Vector dot(Vector sum, const uint8_t* levels, [[maybe_unused]] const int8_t* bytes,
                      [[maybe_unused]] const int16_t* widened) {
        const auto codes = hn::Load(hn::ScalableTag<uint8_t>(), levels);
        [[maybe_unused]] const hn::ScalableTag<int16_t> halves;
#if (HWY_MAJOR > 1 || HWY_MINOR > 0) && defined(__AVX512VNNI__)
        return {pin(hn::SumOfMulQuadAccumulate(words, codes, repeat(bytes), sum).raw)};
#elif HWY_MAJOR > 1 || HWY_MINOR > 0
        const auto pairs = hn::SatWidenMulPairwiseAdd(halves, codes, repeat(bytes));
        return {pin((sum + hn::WidenMulPairwiseAdd(words, pairs, hn::Set(halves, 1))).raw)};
#else
        // It has no product of bytes. On x86 it leaves the second sum alone.
        const auto pairs = hn::BitCast(halves, codes);
        Vector unused = zero();
        sum = hn::ReorderWidenMulAccumulate(words, pairs & hn::Set(halves, 255), repeat(widened), sum, unused);
        return {
            pin(hn::ReorderWidenMulAccumulate(words, hn::ShiftRight<8>(pairs), repeat(widened + 2), sum, unused).raw)};
#endif
    }
};

template <class Layer>
[[gnu::noipa, gnu::flatten]] void multiply(const Operands& in, Sums& out) {
    typename Layer::Vector sums[tokens * vectors], dots[tokens * vectors];
    SKIFF_UNROLL
    for (auto& sum : sums) sum = Layer::zero();
    for (int group = 0; group < groups; group++) {
        SKIFF_UNROLL
        for (auto& dot : dots) dot = Layer::zero();
        SKIFF_UNROLL
        for (int quad = 0; quad < quads; quad++) {
            SKIFF_UNROLL
            for (int i = 0; i < tokens * vectors; i++)
                dots[i] = Layer::dot(dots[i], in.levels[group][quad][i % vectors], in.bytes[group][quad][i / vectors],
                                     in.widened[group][quad][i / vectors]);
        }
        SKIFF_UNROLL
        for (int i = 0; i < tokens * vectors; i++) sums[i] += dots[i] * Layer::read(in.scales[group][i % vectors]);
    }
    SKIFF_UNROLL
    for (int i = 0; i < tokens * vectors; i++) Layer::write(&out[i * lanes], sums[i]);
}

// Billions of products a second.
template <class Layer>
double speed(const Operands& in, Sums& out) {
    constexpr int repeats = 500;
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; i++) multiply<Layer>(in, out);
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    return 1.0 * repeats * tokens * sizeof in.levels / time.count();
}

int compare() {
    static Operands in;
    std::mt19937 random;
    for (uint8_t& level : std::span(&in.levels[0][0][0][0], sizeof in.levels)) level = random() % 16;
    for (int32_t& scale : std::span(&in.scales[0][0][0], sizeof in.scales / 4)) scale = random() % 64;
    for (size_t i = 0; i < sizeof in.bytes; i++)
        (&in.widened[0][0][0][0])[i / 4 * 4 + i % 2 * 2 + i / 2 % 2] = (&in.bytes[0][0][0][0])[i] =
            random() % 255 - 127;
    Sums own, other;
    double own_speed = 0, other_speed = 0;
    for (int round = 0; round < 100; round++) {
        own_speed = std::max(own_speed, speed<Own>(in, own));
        other_speed = std::max(other_speed, speed<Highway>(in, other));
    }
    std::printf("G products/s: own layer %.0f, Highway %d.%d.%d %.0f; the sums %s\n", own_speed, HWY_MAJOR, HWY_MINOR,
                HWY_PATCH, other_speed, own == other ? "agree" : "DIFFER");
    return own == other ? 0 : 1;
}

}  // namespace
}  // namespace skiff::cpu

int main() { return skiff::cpu::compare(); }
