#include "base/result.h"

#include <cstdio>
#include <cstdlib>

namespace skiff {

Error Error::within(std::string_view context) const { return fail("{}: {}", context, message); }

void broken_invariant(const char* condition, const char* file, int line) {
    std::fprintf(stderr, "skiff: internal error at %s:%d: %s does not hold\n", file, line, condition);
    std::abort();
}

}  // namespace skiff
