// The interpreter runs each program with its 64-bit integers and without.
#include "kernels/narrow.h"

#include <algorithm>

#include "kernels/interpret.h"
#include "kernels/language.h"
#include "support/test_support.h"

namespace skiff::kl {
namespace {

constexpr std::array<uint64_t, 12> edges = {
    0, 1, 7, 0xffff, 0x10000, 0x7fffffff, 0xffffffff, 0x100000000, 0x100000001, 0xfedcba9876543210, 1ul << 63, ~0ul};

// Each invocation takes one pair of the edges.
Program on_edges(const std::function<Index(Index, Index)>& function) {
    Recording recording("test", edges.size() * edges.size(), {1});
    const Input<U32> in;
    const Output<U32> out;
    const auto edge = [&](U32 i) { return Index(in[i * 2 + 1]) << 32 | in[i * 2]; };
    const Index result = function(edge(invocation() / edges.size()), edge(invocation() % edges.size()));
    out[invocation() * 2] = U32(result);
    out[invocation() * 2 + 1] = U32(result >> 32);
    return recording.finish();
}

std::vector<uint64_t> results_of(const Program& program) {
    std::vector<uint64_t> in(edges.begin(), edges.end()), out(edges.size() * edges.size());
    const std::array buffers = {std::as_writable_bytes(std::span(in)), std::as_writable_bytes(std::span(out))};
    test::must(interpret(program, {1, 1, 1}, buffers));
    return out;
}

int count_of(const Program& program, const std::vector<Instruction>& block,
             const std::function<bool(const Instruction&)>& counts) {
    int count = 0;
    for (const Instruction& instruction : block)
        count += counts(instruction) + count_of(program, instruction.body, counts) +
                 count_of(program, instruction.otherwise, counts);
    return count;
}

void expect_same(const char* name, const std::function<Index(Index, Index)>& function) {
    const Program program = on_edges(function), narrowed = narrow(program, {1, 1, 1});
    EXPECT_EQ(results_of(narrowed), results_of(program)) << name;
    const auto has_index = [&](const Instruction& instruction) {
        return std::ranges::any_of(instruction.operands,
                                   [&](int id) { return narrowed.registers[id].type == Type::index; });
    };
    EXPECT_EQ(count_of(narrowed, narrowed.body, has_index), 0) << name;
}

#define EXPECT_SAME(expression) \
    expect_same(#expression, []([[maybe_unused]] Index a, [[maybe_unused]] Index b) -> Index { return expression; })

TEST(Narrow, KeepsEveryOperationExact) {
    EXPECT_SAME(a + b);
    EXPECT_SAME(a - b);
    EXPECT_SAME(a * b);
    EXPECT_SAME(a / max(b, 1));
    EXPECT_SAME(a % max(b, 1));
    EXPECT_SAME(min(a, b));
    EXPECT_SAME((a & b) + (a | b) * 3 + (a ^ b) * 5);
    EXPECT_SAME(a << b % 64);
    EXPECT_SAME(a >> b % 64);
    EXPECT_SAME((a << 33) + (b >> 31) + (a >> 40));
    EXPECT_SAME(a / 4096 + b % 4096 + a / 1000 + b % 0x123456789 + a / (1ul << 40));
    EXPECT_SAME(choose(a < b, a, 1) + choose(a <= b, b, 2) + choose(a == b, Index(4), 8) + choose(a != b, a, 16));
    EXPECT_SAME(Index(I32(a)) + b);
}

TEST(Narrow, KnowsWhichValuesAreSmall) {
    EXPECT_SAME(Index(U32(a)) * U32(b));
    EXPECT_SAME(Index(U32(a)) + U32(b));
    EXPECT_SAME(Index(U32(a)) - U32(b));
    EXPECT_SAME(Index(U32(a) % 0x10001) * (U32(b) % 0x10001) + min(a, 0x100000000));
    EXPECT_SAME(Index(U32(a) + U32(b)) * 2 + (Index(U32(a)) >> b % 64) + (a >> 31) + a / 0x80000000);
    EXPECT_SAME(Index(invocation()) * 0x2000000 + U32(I32(a)));

    const auto loops = [](uint32_t height) {
        const Program program =
            narrow(on_edges([](Index, Index) {
                       return (Index(workgroup_id(1) * workgroup_count(0)) * 256 + invocation()) / 7;
                   }),
                   {65535, height, 1});
        return count_of(program, program.body, [](const Instruction& it) { return it.opcode == Opcode::loop; });
    };
    EXPECT_EQ(loops(1), 0);
    EXPECT_EQ(loops(65535), 1);
}

TEST(Narrow, AVariableKeepsBothWords) {
    expect_same("variable", [](Index a, Index b) -> Index {
        const Array<Index> values(2, a);
        loop(0, 3, 1, [&](U32 i) { values[i % 2] = values[(i + 1) % 2].get() * 3 + b; });
        return values[0];
    });
}

}  // namespace
}  // namespace skiff::kl
