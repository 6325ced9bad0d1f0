// Helpers for every test program. Tests run from the repository's root.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string>

#include "base/result.h"

namespace skiff::test {

// The value of a Result; an error ends the test with its message.
template <class T>
T must(Result<T> result) {
    if (!result) throw std::runtime_error(result.error().message);
    return *std::move(result);
}

inline void must(const Status& status) {
    if (!status) throw std::runtime_error(status.error().message);
}

// EXPECT_TRUE(fails_with(open(path), "cut short"))
template <class Outcome>
testing::AssertionResult fails_with(const Outcome& outcome, std::string_view part) {
    if (outcome.ok()) return testing::AssertionFailure() << "succeeded";
    if (outcome.error().message.find(part) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "failed with: " << outcome.error().message;
}

// A path in the optional folder of reference data beside the checkout.
inline std::string shared_path(const std::string& relative) { return "../shared/" + relative; }

#define SKIP_WITHOUT_SHARED(relative)                                   \
    if (!std::filesystem::exists(::skiff::test::shared_path(relative))) \
    GTEST_SKIP() << ::skiff::test::shared_path(relative) << " is not there"

class TemporaryFolder {
public:
    TemporaryFolder() : path_(std::filesystem::temp_directory_path() / "skiff-test-XXXXXX") {
        if (!mkdtemp(path_.data())) throw std::runtime_error("cannot create " + path_);
    }
    TemporaryFolder(const TemporaryFolder&) = delete;
    TemporaryFolder& operator=(const TemporaryFolder&) = delete;
    ~TemporaryFolder() { std::filesystem::remove_all(path_); }

    const std::string& path() const { return path_; }
    std::string operator/(const std::string& name) const { return path_ + "/" + name; }

private:
    std::string path_;
};

}  // namespace skiff::test
