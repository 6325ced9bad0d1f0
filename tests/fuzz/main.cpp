// libFuzzer's entry. SKIFF_FUZZ names the parser.
#include <algorithm>

#include "base/log.h"
#include "base/strings.h"
#include "fuzz/parsers.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
    using namespace skiff;
    static const auto parser = [] {
        set_log_level(LogLevel::warning);
        const auto all = test::fuzzed_parsers();
        const auto found = std::ranges::find(all, environment("SKIFF_FUZZ").value_or(""), &test::FuzzedParser::name);
        SKIFF_ASSERT(found != all.end());
        return *found;
    }();
    (void)parser.read({data, size});
    return 0;
}
