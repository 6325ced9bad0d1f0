// The models are written by tests/cli/test_library.py, and tests/cli/served_models.py has the agent's scripts.
#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <functional>
#include <skiff.hpp>

namespace skiff::test {

inline std::string model_path(const std::string& name) {
    const char* folder = std::getenv("SKIFF_TEST_MODELS");
    if (!folder) throw std::runtime_error("run this through tests/cli/test_library.py, which writes the models");
    return std::string(folder) + "/" + name + ".gguf";
}

inline Model open_model(const std::string& name, ModelOptions options = {}) {
    options.device = "cpu";
    options.threads = 1;
    if (options.context_tokens == 0) options.context_tokens = 512;
    return Model(model_path(name), options);
}

inline Conversation asking(std::string_view question) {
    Conversation conversation;
    conversation.add("user", question);
    return conversation;
}

inline testing::AssertionResult is_failure(skiff_status got, skiff_status wanted, std::string_view part) {
    if (got == wanted && std::string_view(skiff_last_error()).find(part) != std::string_view::npos)
        return testing::AssertionSuccess();
    return testing::AssertionFailure() << "status " << got << ": " << (got == SKIFF_OK ? "" : skiff_last_error());
}

inline testing::AssertionResult is_refusal(skiff_status got, std::string_view part) {
    return is_failure(got, SKIFF_ERROR_ARGUMENT, part);
}

inline testing::AssertionResult throws(const std::function<void()>& call, skiff_status wanted, std::string_view part) {
    try {
        call();
    } catch (const Error& error) {
        EXPECT_STREQ(error.what(), skiff_last_error());
        return is_failure(error.status(), wanted, part);
    }
    return testing::AssertionFailure() << "succeeded";
}

}  // namespace skiff::test
