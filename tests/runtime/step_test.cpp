#include "runtime/step.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "device/memory.h"

namespace skiff {
namespace {

using testing::ElementsAre;

TEST(StepBuckets, AFewCoverEveryStep) {
    const StepLimits limits = {.tokens = 100, .sequences = 6, .outputs = 20, .sequence_pages = 7};
    std::set<Bounds> buckets;
    for (int64_t tokens = 1; tokens <= limits.tokens; tokens++) {
        for (int64_t sequences = 1; sequences <= std::min(tokens, limits.sequences); sequences++) {
            for (const int64_t longest : {(tokens + sequences - 1) / sequences, tokens - sequences + 1}) {
                for (const int64_t outputs : {int64_t{0}, sequences, std::min(tokens, limits.outputs)}) {
                    const Bounds bounds = bucket_bounds({tokens, sequences, outputs, longest}, limits);
                    ASSERT_TRUE(tokens <= bounds.tokens && bounds.tokens <= std::min(limits.tokens, 2 * tokens));
                    ASSERT_TRUE(sequences <= bounds.sequences && bounds.sequences <= limits.sequences);
                    ASSERT_TRUE(outputs <= bounds.outputs && bounds.outputs <= limits.outputs);
                    ASSERT_TRUE(longest <= bounds.sequence_tokens && bounds.sequence_tokens <= bounds.tokens);
                    ASSERT_EQ(longest < 32, bounds.sequence_tokens < 32);
                    ASSERT_GE(bounds.page_entries, sequences * limits.sequence_pages);
                    if (sequences == 1 && outputs <= 1) buckets.insert(bounds);
                }
            }
        }
    }
    // For one conversation: 1, 2, 4, 8, 16, 31, 32, 64 and 100 tokens.
    EXPECT_EQ(buckets.size(), 9);
}

struct WrittenStep {
    WrittenStep(const Bounds& bounds, const std::vector<Paging>& groups, const std::vector<StepPart>& parts)
        : layout(bounds, groups), buffer(layout.bytes()) {
        layout.write(parts, buffer.data(), used);
    }

    std::vector<int32_t> at(int64_t offset, size_t count) const {
        EXPECT_EQ(offset % tensor_alignment, 0);
        const std::byte *begin = buffer.data() + offset, *end = begin + count * sizeof(int32_t);
        const auto covers = [&](auto part) { return part.data() <= begin && end <= part.data() + part.size(); };
        EXPECT_TRUE(std::ranges::any_of(used, covers)) << "these bytes are not sent";
        std::vector<int32_t> values(count);
        std::memcpy(values.data(), begin, end - begin);
        return values;
    }
    std::vector<int32_t> read(StepSource source, size_t count) const { return at(layout.offset(source), count); }

    StepLayout layout;
    std::vector<std::byte> buffer;
    std::vector<std::span<const std::byte>> used;
};

using Tables = std::vector<std::span<const int32_t>>;

TEST(StepLayout, DescribesARaggedStep) {
    const std::vector<int32_t> first = {7}, second = {8, 9, 10}, first_pages = {4}, second_pages = {2, 5, 6};
    const std::vector<int32_t> first_writes = {3}, second_writes = {6, 2};
    const Tables first_tables = {first_pages}, second_tables = {second_pages};
    const WrittenStep step(
        {.tokens = 4, .sequences = 2, .outputs = 4, .page_entries = 1000}, {Paging()},
        {{first, 3, first_tables, 1, -1, first_writes}, {second, 62, second_tables, 2, 5, second_writes}});
    EXPECT_THAT(step.at(0, 4), ElementsAre(4, 2, 3, 3));
    EXPECT_THAT(step.read({StepInput::sequences}, 8), ElementsAre(0, 1, 4, 0, 1, 3, 65, 1));
    EXPECT_THAT(step.read({StepInput::tokens}, 4), ElementsAre(7, 8, 9, 10));
    EXPECT_THAT(step.read({StepInput::positions}, 4), ElementsAre(3, 62, 63, 64));
    EXPECT_THAT(step.read({StepInput::slots}, 4), ElementsAre(4 * 64 + 3, 2 * 64 + 62, 2 * 64 + 63, 5 * 64));
    EXPECT_THAT(step.read({StepInput::output_rows}, 3), ElementsAre(0, 2, 3));
    EXPECT_THAT(step.read({StepInput::state_reads}, 2), ElementsAre(-1, 5));
    EXPECT_THAT(step.read({StepInput::state_writes}, 4), ElementsAre(3, -1, 6, 2));
    EXPECT_THAT(step.read({StepInput::page_table}, 3), ElementsAre(4, 2, 5));
    ASSERT_EQ(step.used.size(), 1);
    EXPECT_EQ(step.used[0].size(), step.layout.offset({StepInput::page_table}) + 3 * sizeof(int32_t));
}

TEST(StepLayout, EachGroupHasItsOwnSlotsAndTable) {
    const std::vector<int32_t> tokens(5), all = {4, 5, 6}, pairs = {9, 1};
    const Tables tables = {all, pairs};
    for (const auto& [entries, transfers] : {std::pair{100, 1}, {100'000, 2}}) {
        const WrittenStep step({.tokens = 5, .page_entries = entries}, {Paging(), {.tokens_per_entry = 2}},
                               {{tokens, 126, tables, 1}});
        EXPECT_THAT(step.read({StepInput::slots, 0}, 5), ElementsAre(382, 383, 384, 385, 386));
        EXPECT_THAT(step.read({StepInput::slots, 1}, 5), ElementsAre(-1, 9 * 64 + 63, -1, 64, -1));
        EXPECT_THAT(step.read({StepInput::page_table, 0}, 3), ElementsAre(4, 5, 6));
        EXPECT_THAT(step.read({StepInput::page_table, 1}, 3), ElementsAre(9, 1, 0));
        EXPECT_EQ(step.used.size(), transfers);
    }
}

}  // namespace
}  // namespace skiff
