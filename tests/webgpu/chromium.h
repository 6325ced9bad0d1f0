#pragma once

#include <cstdio>
#include <mutex>

#include "support/test_support.h"

namespace skiff::test {

// A page in headless Chromium, driven through the pipes of its debugging protocol.
class Chromium {
public:
    explicit Chromium(const std::string& path);  // of a file to show; throws if it cannot
    Chromium(const Chromium&) = delete;
    ~Chromium();

    // Awaits the expression, whose value must be text that JSON need not escape. Any thread may call it.
    std::string evaluate(const std::string& expression);

private:
    // Gives a text field of the answer.
    std::string ask(std::string_view method, const std::string& parameters, const std::string& field);

    TemporaryFolder profile_;
    pid_t process_ = 0;
    std::FILE *requests_ = nullptr, *answers_ = nullptr;
    std::string session_;
    int id_ = 0;
    std::mutex mutex_;
};

}  // namespace skiff::test
