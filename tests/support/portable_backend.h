// What the tests of the back ends that run the portable kernels share.
#pragma once

#include <numeric>
#include <set>

#include "backends/builtin.h"
#include "check/sweep.h"
#include "support/test_support.h"

namespace skiff::test {

// The first case of the quick sweep that has each part in its name.
inline std::vector<checks::Case> cases_named(std::initializer_list<std::string_view> parts) {
    std::vector<checks::Case> cases;
    for (const std::string_view part : parts)
        cases.push_back(filter_cases(sweep_cases(checks::SweepSize::quick), part).at(0));
    return cases;
}

inline std::vector<checks::Case> first_case_of_each_op() {
    std::vector<checks::Case> cases;
    std::set<std::string> ops;
    for (checks::Case& test : sweep_cases(checks::SweepSize::small))
        if (ops.insert(test.name.substr(0, test.name.find('/'))).second) cases.push_back(std::move(test));
    return cases;
}

inline void expect_all_pass(std::string_view backend, const std::vector<checks::Case>& cases) {
    ASSERT_FALSE(cases.empty());
    const auto device = must(open_device(backend));
    for (const checks::Case& test : cases) {
        const checks::Outcome outcome = test.run(*device);
        EXPECT_EQ(outcome.verdict, checks::Outcome::passed) << describe(test, outcome);
    }
}

inline void expect_transfers_in_order(std::string_view backend) {
    const auto device = must(open_device(backend));
    const auto stream = must(device->create_stream());
    constexpr int64_t size = 600'001;  // more than a first staging buffer holds
    const auto buffer = must(device->reserve(8 << 20));
    must(buffer->commit(2 * size + 1));
    const auto pinned = must(device->allocate_host(size));
    std::vector<uint8_t> bytes(size), back(size);
    std::iota(bytes.begin(), bytes.end(), 0);
    const BufferRef first = {buffer.get(), 1}, second = first + size;
    must(stream->write(first, std::as_bytes(std::span(bytes))));
    must(stream->fill(first + 2, std::byte{7}, 14));
    must(stream->copy(second, first, size));
    must(stream->fill(first, {}, size));
    must(stream->read(std::as_writable_bytes(std::span(back)), second));
    must(stream->read(pinned->bytes(), second));
    must(stream->finish());
    std::fill_n(&bytes[2], 14, 7);
    EXPECT_TRUE(back == bytes);
    EXPECT_TRUE(std::ranges::equal(pinned->bytes(), std::as_bytes(std::span(bytes))));
}

}  // namespace skiff::test
