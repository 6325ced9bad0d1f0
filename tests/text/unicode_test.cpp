#include "text/unicode.h"

#include <gtest/gtest.h>

namespace skiff {
namespace {

TEST(Nfc, ComposesAndOrders) {
    EXPECT_EQ(to_nfc("e\u0301 \u212B \u1100\u1161\u11A8"), "\u00E9 \u00C5 \uAC01");
    EXPECT_EQ(to_nfc("s\u0307\u0323"), "\u1E69");
    EXPECT_EQ(to_nfc("\u0958"), "\u0915\u093C");
    EXPECT_EQ(to_nfc("\uAC00\u11A7"), "\uAC00\u11A7");
    EXPECT_EQ(to_nfc("e\xFF\u0301"), "e\xFF\u0301");
}

}  // namespace
}  // namespace skiff
