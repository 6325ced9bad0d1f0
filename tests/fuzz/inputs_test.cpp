#include "base/files.h"
#include "fuzz/parsers.h"
#include "support/test_support.h"

namespace skiff::test {
namespace {

TEST(Fuzzing, KeptInputsAreAcceptedOrRefusedAsTheirNamesSay) {
    for (const FuzzedParser& parser : fuzzed_parsers()) {
        int accepted = 0;
        for (const auto& entry :
             std::filesystem::directory_iterator(fmt::format("tests/fuzz/inputs/{}", parser.name))) {
            const Status read = parser.read(must(read_file(entry.path())));
            EXPECT_EQ(read.ok(), !entry.path().filename().string().starts_with("refused-"))
                << entry.path() << (read ? "" : read.error().message);
            accepted += read.ok();
        }
        EXPECT_GT(accepted, 0) << parser.name;
    }
}

}  // namespace
}  // namespace skiff::test
