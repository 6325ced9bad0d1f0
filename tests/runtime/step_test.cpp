#include "runtime/step.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <set>

#include "device/memory.h"

namespace skiff {
namespace {

using testing::ElementsAre;

TEST(StepBuckets, AFewCoverEveryStep) {
    const StepLimits limits = {.tokens = 100, .sequences = 6, .outputs = 20, .sequence_pages = 7, .pages = 30};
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

TEST(StepLayout, DescribesARaggedStep) {
    const std::vector<int32_t> first = {7}, second = {8, 9, 10}, first_pages = {4}, second_pages = {2, 5, 6};
    const std::vector<StepPart> parts = {{first, 3, first_pages, 1}, {second, 62, second_pages, 2}};
    const StepLayout layout({.tokens = 4, .sequences = 2, .outputs = 4, .page_entries = 1000});
    std::vector<std::byte> buffer(layout.bytes());
    const std::span<const std::byte> used = layout.write(parts, buffer.data());

    const auto read = [&](int64_t offset, size_t count) {
        EXPECT_EQ(offset % tensor_alignment, 0);
        std::vector<int32_t> values(count);
        std::memcpy(values.data(), buffer.data() + offset, count * sizeof(int32_t));
        return values;
    };
    EXPECT_THAT(read(0, 4), ElementsAre(4, 2, 3, 3));
    EXPECT_THAT(read(layout.offset(StepInput::sequences), 8), ElementsAre(0, 1, 4, 0, 1, 3, 65, 1));
    EXPECT_THAT(read(layout.offset(StepInput::tokens), 4), ElementsAre(7, 8, 9, 10));
    EXPECT_THAT(read(layout.offset(StepInput::positions), 4), ElementsAre(3, 62, 63, 64));
    EXPECT_THAT(read(layout.offset(StepInput::slots), 4), ElementsAre(4 * 64 + 3, 2 * 64 + 62, 2 * 64 + 63, 5 * 64));
    EXPECT_THAT(read(layout.offset(StepInput::output_rows), 3), ElementsAre(0, 2, 3));
    EXPECT_THAT(read(layout.offset(StepInput::page_table), 3), ElementsAre(4, 2, 5));
    EXPECT_EQ(used.size(), layout.offset(StepInput::page_table) + 3 * sizeof(int32_t));
}

}  // namespace
}  // namespace skiff
