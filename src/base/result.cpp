#include "base/result.h"

#include <cstdio>
#include <cstdlib>

namespace skiff {

Error Error::within(std::string_view context) const { return fail("{}: {}", context, message); }

void broken_invariant(const char* condition, const char* file, int line) {
    std::fprintf(stderr, "skiff: internal error at %s:%d: %s does not hold\n", file, line, condition);
    std::abort();
}

Status check_range(std::string_view what, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return {};
    return fail("{} is {}, which is not from {} to {}", what, value, least, most);
}

}  // namespace skiff
