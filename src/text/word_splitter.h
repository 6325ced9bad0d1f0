#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "text/vocabulary.h"

namespace skiff {

// A pre-tokenizer's rules, compiled.
class WordSplitter {
public:
    static Result<WordSplitter> create(std::span<const SplitRule> rules);

    // The words of a text. The rules see only valid UTF-8; other bytes stand as words of their own.
    Result<std::vector<std::string_view>> split(std::string_view text) const;

private:
    class Rule;
    std::vector<std::shared_ptr<const Rule>> rules_;
};

}  // namespace skiff
