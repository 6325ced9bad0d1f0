#include "cli/bench/verify.h"

#include <set>

#include "support/test_support.h"

namespace skiff::cli {
namespace {

using Floats = std::vector<float>;

TEST(BenchVerify, AnOffsetNeitherCountsNorHides) {
    EXPECT_EQ(relative_error(Floats{1, 2, 3}, Floats{101, 102, 103}), 0);
    EXPECT_DOUBLE_EQ(relative_error(Floats{103, 102, 101}, Floats{101, 102, 103}), 2);
    EXPECT_GT(relative_error(Floats{0, 0, 0}, Floats{101, 102, 103}), gross_logit_error);
    EXPECT_EQ(relative_error(Floats{0, 0}, Floats{0, 0}), 0);
}

TEST(BenchVerify, TokensDependOnSequenceAndPositionAlone) {
    const std::vector<Token> whole = bench_tokens(3, 0, 1000, 50);
    EXPECT_EQ(bench_tokens(3, 400, 1000, 50), std::vector(whole.begin() + 400, whole.end()));
    EXPECT_NE(bench_tokens(4, 0, 1000, 50), whole);
    const std::set<Token> used(whole.begin(), whole.end());
    EXPECT_EQ(used.size(), 50);
    EXPECT_EQ(*used.rbegin(), 49);
}

}  // namespace
}  // namespace skiff::cli
