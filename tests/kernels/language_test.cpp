#include "kernels/language.h"

#include <gmock/gmock.h>

#include <cmath>

#include "kernels/interpret.h"
#include "kernels/tile.h"
#include "support/test_support.h"

namespace skiff::kl {
namespace {

using test::fails_with;
using test::must;
using testing::ElementsAre;

struct Setting {
    int workgroup_size = 8;
    Target target = {4};
    uint32_t workgroups = 1;
    size_t words = 64;
};

// Runs a kernel whose one buffer starts as zeros, and gives that buffer.
template <class T>
Result<std::vector<T>> run(const Setting& setting, const std::function<void(Output<Scalar<T>>)>& kernel) {
    Recording recording("test", setting.workgroup_size, setting.target);
    kernel(Output<Scalar<T>>());
    std::vector<T> words(setting.words);
    const std::array buffers = {std::as_writable_bytes(std::span(words))};
    SKIFF_TRY(interpret(recording.finish(), {setting.workgroups, 1, 1}, buffers));
    return words;
}

template <class T>
std::vector<T> evaluate(const std::function<std::vector<Scalar<T>>()>& expressions) {
    size_t count = 0;
    std::vector<T> words = must(run<T>({1, {1}}, [&](Output<Scalar<T>> out) {
        for (const Scalar<T> value : expressions()) out[count++] = value;
    }));
    words.resize(count);
    return words;
}

Status outcome(const std::function<void(Output<F32>)>& kernel, uint32_t workgroups = 1) {
    SKIFF_TRY(run<float>({.workgroups = workgroups}, kernel));
    return {};
}

TEST(Language, ATableIsDeclaredOnceAndItsBoundsAreChecked) {
    static constexpr std::array<uint32_t, 3> words = {5, 0xffffffff, 7};
    EXPECT_THAT(evaluate<uint32_t>([]() -> std::vector<U32> {
                    const std::vector<U32> entries = {table_entry(words, 2), table_entry(words, invocation() + 1)};
                    EXPECT_EQ(Recording::current().program().memories.size(), 2);
                    return entries;
                }),
                ElementsAre(7, 0xffffffff));
    EXPECT_TRUE(fails_with(outcome([](Output<F32>) { table_entry(words, 3); }), "out of bounds"));
}

TEST(Language, IntegersBehaveAsInCpp) {
    EXPECT_THAT(evaluate<int32_t>([]() -> std::vector<I32> {
                    const I32 a = -7;
                    return {a / 2,           a % 4,
                            a >> 1,          min(a, 3),
                            I32(F32(-2.9f)), choose(a < 0 && !(a == 1), I32(1), 2),
                            a + INT32_MIN,   dot_i8(0x80ff027f, 0x8003fe01, 5)};
                }),
                ElementsAre(-3, -3, -4, -7, -2, 1, INT32_MAX - 6, 5 + 127 - 4 - 3 + 128 * 128));
    EXPECT_THAT(evaluate<uint32_t>([]() -> std::vector<U32> {
                    const U32 a = 0xfffffff9;
                    Var<Index> wide(a);
                    wide *= 3000;
                    return {a / 2, a % 10, a >> 28, min(a, 3), U32(wide >> 32), U32(wide / 3000), pack_f16(1, -2)};
                }),
                ElementsAre(0x7ffffffc, 9, 15, 3, 2999, 0xfffffff9, 0xc0003c00));
}

TEST(Language, OnlyFmaIsFused) {
    EXPECT_THAT(evaluate<float>([]() -> std::vector<F32> {
                    const F32 a = 1 + 0x1p-13f, b = 1 - 0x1p-13f;
                    return {a * b - 1, fma(a, b, -1), round(-2.5f * F32(1)), max(F32(NAN), 2), min(2, F32(NAN))};
                }),
                ElementsAre(0, -0x1p-26f, -3, 2, 2));
}

TEST(Language, InvocationsTakeTheirOwnPaths) {
    const auto words = must(run<uint32_t>({.words = 8}, [](Output<U32> out) {
        const Array<U32> sums(2, 0);
        loop(0, invocation(), 1, [&](U32 i) { when(i < 3, [&] { sums[i % 2] += 1; }, [&] { sums[0] += 10; }); });
        out[invocation()] = sums[0] + 100 * sums[1];
    }));
    EXPECT_THAT(words, ElementsAre(0, 1, 101, 102, 112, 122, 132, 142));
}

TEST(Language, TeamsReduceAtEverySubgroupSize) {
    for (const int width : {1, 4, 8, 16, 32, 64}) {
        for (const int team : {2, 16, 128}) {
            const auto words = must(run<float>({128, {width}, 1, 256}, [&](Output<F32> out) {
                loop(0, 2, 1, [&](U32) {
                    out[invocation()] = team_reduce(Reduction::sum, team, F32(invocation()));
                    out[invocation() + 128] = team_reduce(Reduction::max, team, -F32(invocation()));
                });
            }));
            for (int lane = 0; lane < 128; lane++) {
                const int first = lane - lane % team;
                ASSERT_EQ(words[lane], team * (2 * first + team - 1) * 0.5f) << width << " " << team;
                ASSERT_EQ(words[lane + 128], -first) << width << " " << team;
            }
        }
    }
}

TEST(Language, TilesMultiplyWithAndWithoutMatrixUnits) {
    for (const Target target : {Target{4}, Target{64}, Target{4, false}, Target{64, false}}) {
        const int lanes = target.subgroup_size;
        const auto words = must(run<float>({lanes, target, 1, 256}, [&](Output<F32> out) {
            const Shared<U32> factors(32 * 12);
            const Shared<F32> product(256), scales(20);
            loop(invocation(), 20, lanes, [&](U32 i) { scales[i] = F32(i); });
            loop(invocation(), 32 * 12, lanes, [&](U32 i) { factors[i] = pack_f16(F32(i % 7), F32(i % 5)); });
            barrier();
            const FactorTile left(FactorTile::left, factors, 0, 12), right(FactorTile::right, factors, 16 * 12, 12);
            const SumTile sum;
            loop(0, 2, 1, [&](U32) { sum.multiply_add(left, right); });
            sum.scale_rows(scales, 4);
            sum.store(product, 0, 16);
            barrier();
            loop(invocation(), 256, lanes, [&](U32 i) { out[i] = product[i]; });
        }));
        for (int i = 0; i < 256; i++) {
            int expected = 0;
            for (int word = 0; word < 8; word++) {
                const int a = i / 16 * 12 + word, b = (16 + i % 16) * 12 + word;
                expected += 2 * ((a % 7) * (b % 7) + (a % 5) * (b % 5));
            }
            ASSERT_EQ(words[i], expected * (4 + i / 16)) << lanes << " " << target.matrix_tiles;
        }
    }
}

TEST(LanguageDeathTest, AValueCannotLeaveItsBranch) {
    const auto leak = [](Output<F32> out) {
        F32 value = 0;
        when(invocation() == 0, [&] { value = value + 1; });
        out[0] = value;
    };
    EXPECT_DEATH(must(outcome(leak)), "visible");
}

TEST(Checks, Bounds) {
    EXPECT_TRUE(outcome([](Output<F32> out) { out[invocation() + 56] = 1; }));
    EXPECT_TRUE(
        fails_with(outcome([](Output<F32> out) { out[invocation() + 57] = 1; }),
                   "kernel test, workgroup (0, 0, 0): invocation 7: an access out of bounds at word 64 of buffer 0"));
    EXPECT_TRUE(fails_with(outcome([](Output<F32> out) { out.load4(int64_t{1} << 32); }), "out of bounds"));
    EXPECT_TRUE(fails_with(outcome([](Output<F32> out) { out.store_half(128, 0); }), "out of bounds"));
    EXPECT_TRUE(fails_with(outcome([](Output<F32> out) { out.load4(2); }), "misaligned"));
    EXPECT_TRUE(fails_with(outcome([](Output<F32>) { Shared<F32>(7)[invocation()] = 1; }), "of workgroup array 0"));
    EXPECT_TRUE(fails_with(outcome([](Output<F32>) { Array<F32>(7, 0)[invocation()] = 1; }), "private array"));
}

TEST(Checks, UndefinedWorkgroupMemory) {
    const auto first_workgroup_writes = [](Output<F32>) {
        const Shared<F32> shared(8);
        when(workgroup_id(0) == 0, [&] { shared[invocation()] = 1; });
        barrier();
        shared.load4(4);
    };
    EXPECT_TRUE(outcome(first_workgroup_writes, 1));
    EXPECT_TRUE(fails_with(outcome(first_workgroup_writes, 2), "(1, 0, 0): invocation 0: a read of undefined memory"));
}

TEST(Checks, RacesWithinAWorkgroup) {
    const auto exchange = [](bool after_write, bool after_read) {
        return outcome([&](Output<F32>) {
            const Shared<F32> shared(8);
            shared[invocation()] = 1;
            if (after_write) barrier();
            const F32 value = shared[invocation() ^ 1];
            if (after_read) barrier();
            shared[invocation()] = value;
        });
    };
    EXPECT_TRUE(exchange(true, true));
    EXPECT_TRUE(fails_with(exchange(false, true), "a race between a write and a read"));
    EXPECT_TRUE(fails_with(exchange(true, false), "a race between a read and a write"));
    EXPECT_TRUE(fails_with(outcome([](Output<F32>) { Shared<F32>(1)[0] = 1; }), "a race between two writes"));

    const auto last_reader_writes = [](Output<F32> out) {
        const F32 value = out[0];
        when(invocation() == 7, [&] { out[0] = value; });
    };
    EXPECT_TRUE(fails_with(outcome(last_reader_writes), "a race between a read and a write"));

    const auto tile_without_barrier = [](Output<F32>) {
        const Shared<U32> shared(128);
        loop(invocation(), 128, 8, [&](U32 i) { shared[i] = 0; });
        const FactorTile tile(FactorTile::left, shared, 0, 8);
    };
    EXPECT_TRUE(fails_with(outcome(tile_without_barrier), "a race between a write and a read"));
}

TEST(Checks, RacesBetweenWorkgroups) {
    const auto same_words = [](Output<F32> out) {
        barrier();
        out[invocation()] = 1;
    };
    EXPECT_TRUE(outcome(same_words, 1));
    EXPECT_TRUE(fails_with(outcome(same_words, 2), "a race between two writes"));
    const auto read_from = [](int distance) {
        return [=](Output<F32> out) {
            const U32 own = 8 + workgroup_id(0) * 8 + invocation();
            out[own] = out[U32(I32(own) + distance)];
        };
    };
    EXPECT_TRUE(outcome(read_from(0), 2));
    EXPECT_TRUE(fails_with(outcome(read_from(-8), 2), "a race between a write and a read"));
    EXPECT_TRUE(fails_with(outcome(read_from(8), 2), "a race between a read and a write"));
}

TEST(Checks, HalvesOfAWordMayHaveDifferentWriters) {
    const auto halves = [](Output<U32> out) {
        out.store_half(invocation() * 2 + workgroup_id(0), workgroup_id(0) + 0x70001);
    };
    EXPECT_THAT(must(run<uint32_t>({.workgroups = 2, .words = 8}, halves)), testing::Each(0x00020001));
    EXPECT_TRUE(fails_with(run<uint32_t>({.workgroups = 3}, halves), "a race between two writes"));
}

TEST(Checks, Divergence) {
    const auto below = [](int limit, const std::function<void()>& body) {
        return outcome([&](Output<F32>) { when(invocation() < limit, body); });
    };
    EXPECT_TRUE(below(8, barrier));
    EXPECT_TRUE(fails_with(below(4, barrier), "only 4 of 8 invocations reach a barrier"));
    EXPECT_TRUE(fails_with(below(8, [] { loop(invocation(), 12, 8, [](U32) { barrier(); }); }), "reach a barrier"));
    EXPECT_TRUE(below(4, [] { subgroup_sum(1); }));
    EXPECT_TRUE(fails_with(below(6, [] { subgroup_sum(1); }), "only part of subgroup 1"));
    EXPECT_TRUE(fails_with(below(8, [] { shuffle(1, 4); }), "a shuffle from lane 4 of 4"));
    EXPECT_TRUE(fails_with(below(4, [] { SumTile().store(Shared<F32>(512), invocation() * 4, 16); }), "disagree"));
}

TEST(Checks, UndefinedArithmetic) {
    EXPECT_TRUE(outcome([](Output<F32>) { when(invocation() > 0, [] { 1 / invocation(); }); }));
    EXPECT_TRUE(fails_with(outcome([](Output<F32>) { 1 / invocation(); }), "division by zero"));
    EXPECT_TRUE(fails_with(outcome([](Output<F32>) { 1 << (invocation() + 25); }), "a shift by 32 bits"));
    EXPECT_TRUE(fails_with(outcome([](Output<F32>) { loop(0, 1, 0, [](U32) {}); }), "stalls"));
}

TEST(Checks, Buffers) {
    Recording recording("test", 1, {1});
    const Input<F32> in;
    Output<F32>()[0] = in[0];
    const Program program = recording.finish();
    std::array<std::byte, 16> memory = {};
    const std::span<std::byte> all = memory;
    EXPECT_TRUE(interpret(program, {1, 1, 1}, std::array{all.first(8), all.last(8)}));
    EXPECT_TRUE(fails_with(interpret(program, {1, 1, 1}, std::array{all, all.last(8)}), "overlaps"));
    EXPECT_TRUE(fails_with(interpret(program, {1, 1, 1}, std::array{all}), "1 buffers for 2 parameters"));
}

}  // namespace
}  // namespace skiff::kl
