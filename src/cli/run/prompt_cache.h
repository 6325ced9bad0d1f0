// Keeps the state after a prompt in a file, so that the next run computes only what is new.
#pragma once

#include <string>
#include <vector>

#include "cli/flags.h"
#include "engine/engine.h"

namespace skiff::cli {

class PromptCache {
public:
    void declare(Flags& flags);
    // Finds a path that cannot be written, before the work is done.
    Status check() const;

    // A missing or empty file is a new one. Any other must be this model's.
    Status restore(Engine& engine) const;
    void note(const std::vector<Token>& prompt, const std::vector<Token>& answer);
    // Saves what was noted last.
    Status save(Engine& engine) const;

private:
    std::string path_;
    bool with_answer_ = false;
    bool read_only_ = false;
    std::vector<Token> tokens_;
};

}  // namespace skiff::cli
