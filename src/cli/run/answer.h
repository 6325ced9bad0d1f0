#pragma once

#include <string>

#include "engine/engine.h"

namespace skiff::cli {

struct Answer {
    std::string text;
    std::vector<Token> tokens;
    Completion completion;
};

// Prints the answer to a submitted request as it comes, and ends its line. A signal cancels it and stays pending.
Result<Answer> stream_answer(Engine& engine, RequestId request);

// "[prompt: 37 tokens, 512.3 tokens/s | generation: 20 tokens, 80.1 tokens/s]"
std::string describe_speed(const Completion& completion);

}  // namespace skiff::cli
