// The compiled part of fmt, from its headers. Leaving it to them in every file would double the time to build.
#define FMT_HEADER_ONLY
#include <fmt/format.h>

// Using its functions puts them into this file's object.
void use_fmt() {
    fmt::print(stderr, "{}", fmt::format("{:L}", 1.0));
    fmt::print("{}", 1);
}
